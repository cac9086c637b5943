"""The save for a hybrid model. It offers the tiers each snapshot, after KV objects that end exactly there.

A chunk that reaches beyond a snapshot is of no use to a prompt that parts from this one in between. So the blocks from
the chunk's start to the snapshot also get tails.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from asyncllm.connectors.objects import ObjectKey, ObjectKeys
from asyncllm.connectors.tiers.copier import ChunkCopy
from asyncllm.connectors.tiers.refresh_queue import Refresh
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.offload.block_copier import BlockCopier
from asyncllm.engine.offload.save import Save, SaveContext
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.kvcache.groups.recurrent.snapshots import page_digests
from asyncllm.kvcache.groups.recurrent.tables import HybridTables


class CachedPiece(NamedTuple):
    """As the tiers' queues know it. Like a `CachedSpan`, it holds no blocks, and finds them again by their digests."""

    key: ObjectKey
    digest: bytes  # of the block before its snapshot
    pages: range
    copier: BlockCopier

    @property
    def is_lost(self) -> bool:
        return self._find_blocks() is None

    def copy(self) -> ChunkCopy | None:
        return self.copier.copy(self.key, self._find_blocks)

    def _find_blocks(self) -> list[int] | None:
        return self.copier.find([*page_digests(self.digest, self.pages)])


class SnapshotSave(Save):
    def __init__(self, sequence: Sequence, keys: ObjectKeys, local_hit: int, context: SaveContext) -> None:
        super().__init__(sequence, keys, local_hit, context)
        assert isinstance(sequence.tables, HybridTables)
        self._tables, self._saved_snapshots = sequence.tables, 0
        self._refresh_until = local_hit  # and no further, so that the KV that is restored ends at the hit's snapshot
        if context.writes and not all(tier.keeps_tails for tier in context.tiers):
            near_end = self._tables.policy.near_end(sequence.prompt_length)
            self._tables.expect_fork(self._grid.chunk_start(near_end))  # such a tier can resume only behind a chunk

    def _save_snapshots(self, is_ending: bool) -> None:
        """The answer's snapshot moves on with every block, so it is saved only when the sequence ends."""
        tables = self._tables
        positions, self._saved_snapshots = tables.snapshots[self._saved_snapshots :], len(tables.snapshots)
        if is_ending and tables.answer_snapshot > max(tables.snapshots, default=0):
            positions.append(tables.answer_snapshot)
        for position in positions:
            self._write(position)
            for tier, pieces in self._pieces_at(position):
                write = partial(_write_missing, tier, pieces if self._context.writes else [])
                # One that it has started from is most likely stored, and a lookup is cheaper than a copy.
                if is_new := position != tables.resumed_at:
                    write()
                if not is_new or any(tier.is_known_stored(piece.key) for piece in pieces):
                    tier.refresh(Refresh([piece.key for piece in pieces], write))

    def _pieces_at(self, position: int) -> Iterator[tuple[Tier, list[CachedPiece]]]:
        grid, layout, tiers, copier, _ = self._context
        span, digest = (
            range(position - grid.block_size, position),
            self._sequence.digests[position // grid.block_size - 1],
        )
        for tier in tiers:
            if tier.keeps_tails or position == grid.chunk_start(position):
                pieces = layout.pieces(grid, tier.keeps_tails)
                yield tier, [CachedPiece(self.keys.of(span, one), digest, one.pages, copier) for one in pieces]


def _write_missing(tier: Tier, pieces: list[CachedPiece]) -> None:
    for piece in pieces:
        if not tier.is_known_stored(piece.key):
            tier.write(piece)
