"""Snapshots in the prefix cache. Each of a snapshot's blocks is cached under a digest of its own."""

from array import array
from collections.abc import Iterator

from asyncllm.kvcache.blocks import BlockPool
from asyncllm.ops.state_plan import StateTable


def page_digests(digest: bytes, pages: range) -> Iterator[bytes]:
    """`digest` is that of the last block before the snapshot. These are longer than any digest of KV."""
    return (digest + page.to_bytes(4) for page in pages)


class SnapshotCache:
    """A snapshot that has lost a block is never found again, and its other blocks are the next to be evicted."""

    def __init__(self, pool: BlockPool, state_blocks: int) -> None:
        self.pool, self.pages = pool, range(state_blocks)

    def find(self, digest: bytes) -> "StateTable | None":
        blocks = self.pool.find(page_digests(digest, self.pages))
        return array("i", blocks) if len(blocks) == len(self.pages) else None

    def publish(self, table: StateTable, digest: bytes, cache_salt: str | None) -> None:
        for block, own in zip(table, page_digests(digest, self.pages), strict=True):
            self.pool.publish(block, own, cache_salt)

    def touch(self, digest: bytes) -> None:
        """Make it the last to be evicted."""
        if table := self.find(digest):
            self.pool.hold(table)
            self.pool.release(table)

    def drop(self, digest: bytes) -> None:
        self.pool.drop(page_digests(digest, self.pages))
