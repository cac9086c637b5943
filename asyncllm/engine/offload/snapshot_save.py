"""The save for a hybrid model. It offers the tiers each snapshot, after KV objects that end exactly there.

A chunk that reaches beyond a snapshot is of no use to a prompt that parts from this one in between. So the blocks from
the chunk's start to the snapshot also get tails.

A long prompt may be a document and a question. Its last blocks get a tail each, so that the next question finds the
very block where the two part, and leaves a snapshot there for all later ones. That takes far less than a snapshot at
each of those blocks would.
"""

from functools import partial
from typing import NamedTuple

from asyncllm.connectors.objects import ObjectKey, ObjectKeys
from asyncllm.connectors.tiers.copier import ChunkCopy
from asyncllm.connectors.tiers.refresh_queue import Refresh
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.offload.block_copier import BlockCopier
from asyncllm.engine.offload.save import Save, SaveContext
from asyncllm.engine.offload.snapshot_objects import SnapshotObjects
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.kvcache.groups.manager import QUESTION_TOKENS
from asyncllm.kvcache.groups.recurrent.snapshots import page_digests
from asyncllm.kvcache.groups.recurrent.tables import HybridTables

LEAST_DOCUMENT_TOKENS = 1024  # A prompt is taken for a document only if this much of it is new.


class CachedPiece(NamedTuple):
    """As the tiers' queues know it. Like a `CachedSpan`, it holds no blocks, and finds them again by their digests."""

    key: ObjectKey
    digest: bytes  # of the block before its snapshot
    pages: range  # all of the snapshot's, as `KVPool.gather` needs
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
        self._tables = sequence.tables
        self._objects = {tier: SnapshotObjects.of(tier, context.layout, context.grid) for tier in context.tiers}
        self._offered_snapshots = 0  # how many of the tables' list
        self._refresh_until = local_hit  # and no further, so that the KV that is restored ends at the hit's snapshot
        near_end = self._tables.policy.near_end(sequence.prompt_length)
        for objects in self._objects.values():
            if context.writes and not objects.can_keep(near_end):
                self._tables.expect_fork(objects.round_down(near_end))

    def end(self) -> None:
        """The answer's snapshot moves on with every block, so it is offered only now."""
        position = self._tables.answer_snapshot
        if self._sequence.cacheable and position > max(self._tables.snapshots, default=0):
            self._write(position)
            self._offer_snapshot(position)
        super().end()

    def _write(self, stop: int) -> None:
        snapshots = self._tables.snapshots[self._offered_snapshots :]
        self._offered_snapshots += len(snapshots)
        for position in sorted({*snapshots, *self._question_blocks()}):
            super()._write(position)
            if position in snapshots:
                self._offer_snapshot(position)
        super()._write(stop)

    def _question_blocks(self) -> range:
        """The block boundaries where a question might begin, as far as they are full and not yet offered."""
        length = self._sequence.prompt_length
        if length - self._tables.resumed_at < LEAST_DOCUMENT_TOKENS:
            return range(0)
        first = max(self._grid.block_start(length - QUESTION_TOKENS), self._offered_until)
        return range(first, min(length, self._full_until) + 1, self._grid.block_size)

    def _offer_snapshot(self, position: int) -> None:
        """The one that it has started from is most likely stored, so that is looked up before anything is copied."""
        is_new = position != self._tables.resumed_at
        for tier, objects in self._objects.items():
            if objects.can_keep(position):
                pieces = self._pieces(objects, position)
                write = partial(_write_missing, tier, pieces if self._context.writes else [])
                if is_new:
                    write()
                if not is_new or any(tier.is_known_stored(piece.key) for piece in pieces):
                    tier.refresh(Refresh([piece.key for piece in pieces], write))

    def _pieces(self, objects: SnapshotObjects, position: int) -> list[CachedPiece]:
        digest, copier = self._sequence.digests[position // self._grid.block_size - 1], self._context.copier
        pages = range(self._context.layout.state_blocks)
        return [CachedPiece(objects.key(self.keys, position, one), digest, pages, copier) for one in objects.pieces]


def _write_missing(tier: Tier, pieces: list[CachedPiece]) -> None:
    for piece in pieces:
        if not tier.is_known_stored(piece.key):
            tier.write(piece)
