"""A run of a sequence's blocks within one chunk, as the tiers' queues know it.

The queues may get to it long after the sequence has ended. So it does not refer to the sequence, whose tokens take
memory, and it does not hold the blocks, which the pool may need. It finds them again by their digests.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from asyncllm.connectors.objects import ObjectKey, ObjectKeys
from asyncllm.connectors.tiers.copier import ChunkCopy
from asyncllm.connectors.tiers.refresh_queue import Refresh
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.offload.block_copier import BlockCopier
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.kvcache.spans import SpanGrid


@dataclass
class Lease:
    """Whether a sequence still has its blocks. Until then they need no digest, so this works with no prefix cache."""

    is_held: bool = True


class Extent:
    def __init__(
        self, span: range, sequence: Sequence, lease: Lease, keys: ObjectKeys, grid: SpanGrid, copier: BlockCopier
    ) -> None:
        self._span, self._lease, self._grid, self._copier = span, lease, grid, copier
        self._is_chunk = len(span) == grid.chunk_size
        # Every object that a store may hold a part of it in.
        self._keys = {each: keys.of(each) for each in ([span] if self._is_chunk else grid.tails(span.start, span.stop))}
        # A damaged tail that has to be written again may begin before the span does.
        indexes = range(grid.chunk_start(span.start) // grid.block_size, span.stop // grid.block_size)
        self._blocks = sequence.blocks[indexes.start : indexes.stop].tolist()
        self._digests = [sequence.digests[index] for index in indexes]

    def write(self, tier: Tier) -> None:
        """Queue the parts that the tier is not known to have."""
        if not (self._is_chunk or tier.keeps_tails):
            return
        if self._is_chunk:
            spans = [] if tier.has(self._keys[self._span]) else [self._span]
        else:
            # A tail that is queued is added again, in case the blocks that it was queued with have been reused.
            # A damaged one must be replaced under its own key, or every load would go on choosing it.
            again = [span for span, key in self._keys.items() if tier.is_queued(key) or tier.distrusts(key)]
            held = [span for span, key in self._keys.items() if tier.has(key)]
            spans = again + self._grid.fill_gaps(self._span.start, self._span.stop, again + held)
        for span in spans:
            tier.write(_CachedObject(self._keys[span], span, self))

    def refresh(self, tier: Tier, *, restore: bool) -> None:
        if self._is_chunk or tier.keeps_tails:
            tier.refresh(Refresh([*self._keys.values()], partial(self.write, tier) if restore else lambda: None))

    def find_blocks(self, span: range) -> list[int] | None:
        first = span.start % self._grid.chunk_size // self._grid.block_size
        part = slice(first, first + len(span) // self._grid.block_size)
        return self._blocks[part] if self._lease.is_held else self._copier.find(self._digests[part])

    def copy(self, span: range) -> ChunkCopy | None:
        return self._copier.copy(self._keys[span], partial(self.find_blocks, span))


class _CachedObject(NamedTuple):
    key: ObjectKey
    span: range
    extent: Extent

    @property
    def is_lost(self) -> bool:
        return self.extent.find_blocks(self.span) is None

    def copy(self) -> ChunkCopy | None:
        return self.extent.copy(self.span)
