"""A run of a sequence's blocks within one chunk, for one part of its layers, as the tiers' queues know it.

The queues may get to it long after the sequence has ended. So it does not refer to the sequence, whose tokens take
memory, and it does not hold the blocks, which the pool may need. It finds them again by their digests.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from asyncllm.connectors.objects import ObjectKey, ObjectKeys
from asyncllm.connectors.tiers.copier import ChunkCopy
from asyncllm.connectors.tiers.refresh_queue import Refresh
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.offload.block_copier import BlockCopier
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.kvcache.groups.parts import Part
from asyncllm.kvcache.groups.tables import BlockTables, group_digest
from asyncllm.kvcache.spans import SpanGrid


@dataclass
class Lease:
    """While a sequence has its blocks, they are found with no digest. So this works without a prefix cache too."""

    tables: BlockTables | None


class CachedSpan:
    def __init__(
        self,
        span: range,
        part: Part,
        sequence: Sequence,
        lease: Lease,
        keys: ObjectKeys,
        grid: SpanGrid,
        copier: BlockCopier,
        block_mark: Callable[[bytes], int],
    ) -> None:
        self._span, self._part, self._lease, self._grid, self._copier = span, part, lease, grid, copier
        self._block_mark = block_mark
        self._is_chunk = len(span) == grid.chunk_size
        # Every object that a store may hold a part of it in.
        spans = [span] if self._is_chunk else grid.tails(span.start, span.stop)
        self._keys = {each: keys.of(each, part) for each in spans}
        # A damaged tail that has to be written again may begin before the span does.
        indexes = range(grid.chunk_start(span.start) // grid.block_size, span.stop // grid.block_size)
        self._digests = {index: sequence.digests[index] for index in indexes}

    def offer(self, tier: Tier) -> None:
        """Queue what the tier lacks. Whatever it only seems to have is refreshed, as it may have been evicted since."""
        self._write_missing(tier)
        if any(map(tier.is_known_stored, self._keys.values())):
            self.refresh(tier, restore=True)

    def refresh(self, tier: Tier, *, restore: bool) -> None:
        if self._is_chunk or tier.keeps_tails:
            write = partial(self._write_missing, tier) if restore else lambda: None
            tier.refresh(Refresh([*self._keys.values()], write))

    def find_blocks(self, span: range) -> list[int] | None:
        """Those that have left a window are not waited for: they are found in the prefix cache, or lost."""
        groups, indexes = self._part.groups, self._indexes(span)
        if self._lease.tables and (blocks := self._lease.tables.find(groups, indexes)):
            return blocks
        return self._copier.find([group_digest(self._digests[index], group) for group in groups for index in indexes])

    def copy(self, span: range) -> ChunkCopy | None:
        return self._copier.copy(self._keys[span], partial(self.find_blocks, span))

    def _write_missing(self, tier: Tier) -> None:
        if not (self._is_chunk or tier.keeps_tails):
            return
        held = [span for span, key in self._keys.items() if tier.is_known_stored(key)]
        if self._is_chunk:
            spans = [] if held else [self._span]
        else:
            # A tail that is queued is added again, in case the blocks that it was queued with have been reused.
            # A damaged one must be replaced under its own key, or every load would go on choosing it.
            to_rewrite = [span for span, key in self._keys.items() if tier.is_queued(key) or tier.distrusts(key)]
            spans = to_rewrite + self._grid.fill_gaps(self._span.start, self._span.stop, to_rewrite + held)
        for span in spans:
            if (key := self._keys[span]).kind.has_own_tokens and not key.block_marks:
                key.block_marks = [self._block_mark(self._digests[index]) for index in self._indexes(span)]
            tier.write(_CachedObject(key, span, self))

    def _indexes(self, span: range) -> range:
        return range(span.start // self._grid.block_size, span.stop // self._grid.block_size)


class _CachedObject(NamedTuple):
    key: ObjectKey
    span: range
    whole: CachedSpan

    @property
    def is_lost(self) -> bool:
        return self.whole.find_blocks(self.span) is None

    def copy(self) -> ChunkCopy | None:
        return self.whole.copy(self.span)
