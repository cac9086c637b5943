"""Allocates KV blocks and counts their references. It is also the prefix cache, which finds a block by its digest."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """Each block is in one of three states, and moves between them in constant time.

    - A held block is in use, either by one writer or by any number of readers.
    - A cached block is not in use, but still has the KV of a known prefix. It is evicted only when none is free.
    - A free block has nothing of value.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.touched = 0  # the blocks from here on were never handed out, so their memory need not exist yet
        self._free: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders: dict[int, int] = {}  # the reference count of each held block
        self._digests: dict[int, bytes] = {}  # the digest of each published block
        self._index: dict[bytes, int] = {}  # for each digest, the one block that `find` returns
        self._salts: dict[int, str | None] = {}  # the cache salt under which each block was last published
        self._expendable: set[int] = set()  # once cached, these are evicted before all others

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.num_blocks - len(self._holders)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The block of each digest in turn, up to the first digest that has none."""
        found = []
        for digest in digests:
            block = self._index.get(digest)
            if block is None:
                break
            found.append(block)
        return found

    def has(self, digest: bytes) -> bool:
        return digest in self._index

    def take(self, count: int, shared: Sequence[int] = (), spare: int = 0) -> list[int] | None:
        """Hold `shared` and `count` new blocks, and return them in that order. Hold none unless `spare` are left."""
        if count + spare + sum(block in self._cached for block in shared) > self.available:
            return None
        self.hold(shared)
        return [*shared, *(self._take_one() for _ in range(count))]

    def hold(self, blocks: Iterable[int]) -> None:
        """Add a reference to each block, which must be held or cached."""
        for block in blocks:
            if block in self._holders:
                self._holders[block] += 1
            else:
                del self._cached[block]
                self._holders[block] = 1

    def publish(self, block: int, digest: bytes, cache_salt: str | None = None, is_expendable: bool = False) -> None:
        """Offer a held block for sharing. It must be full, and nothing may write to it again.

        If it `is_expendable`, it is the first to be evicted, whoever is the last to release it.
        """
        # A cached copy could be evicted while this one is still held, and then neither would be found.
        if (copy := self._index.get(digest)) is not None and copy in self._cached:
            is_expendable = is_expendable and copy in self._expendable
            del self._cached[copy], self._digests[copy], self._index[digest]
            self._free.append(copy)
        self._digests[block], self._salts[block] = digest, cache_salt
        self._index.setdefault(digest, block)
        if is_expendable:
            self._expendable.add(block)
        else:
            self._expendable.discard(block)

    def keep(self, blocks: Iterable[int]) -> None:
        """These held blocks are no longer expendable."""
        self._expendable.difference_update(blocks)

    def release(self, blocks: Sequence[int]) -> None:
        # The last block is released first, and so evicted first, since it is useless without those before it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._cache_or_free(block)

    def drop(self, digests: Iterable[bytes]) -> None:
        """Take these digests' blocks out of the cache. Those that are held become free when they are released."""
        for block in [self._index[digest] for digest in digests if digest in self._index]:
            self._unpublish(block)

    def clear_cache(self) -> None:
        self._free.extend(self._cached)
        self._cached.clear()
        self._digests.clear()
        self._index.clear()

    def erase(self, cache_salt: str) -> None:
        """Take one salt's blocks out of the cache. Those that are held become free when they are released."""
        for block in [block for block in self._digests if self._salts[block] == cache_salt]:
            self._unpublish(block)

    def _unpublish(self, block: int) -> None:
        self._index.pop(self._digests.pop(block), None)
        if block in self._cached:
            del self._cached[block]
            self._free.append(block)

    def _take_one(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self.touched < self.num_blocks:
            block = self.touched
            self.touched += 1
        else:
            block, _ = self._cached.popitem(last=False)
            del self._index[self._digests.pop(block)]
        self._holders[block] = 1
        return block

    def _cache_or_free(self, block: int) -> None:
        digest = self._digests.get(block)
        if digest is not None:
            indexed = self._index.setdefault(digest, block)
            if indexed == block:
                self._cached[block] = None
                if block in self._expendable:
                    self._cached.move_to_end(block, last=False)
                return
            # Two sequences computed this prefix at the same time. Keep only the other copy, and mark it as just used.
            del self._digests[block]
            if block not in self._expendable:
                self._expendable.discard(indexed)
                if indexed in self._cached:
                    self._cached.move_to_end(indexed)
        self._free.append(block)
