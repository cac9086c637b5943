"""Decides what the tiers are offered of one running sequence, and when.

- Each chunk, as soon as it is full.
- The prompt's tails, as soon as the prompt is computed: the next request may bring that prompt with another answer.
- The answer's tails, when the sequence ends or is preempted. Until then they might still become a whole chunk.

Tails are written only for blocks that no stored tail has. So a growing chat writes a token at most twice: in a tail,
and in its chunk.

What came from the local cache is not written but refreshed, which writes only what a tier turns out to lack. That also
gives a shared prefix, such as a system prompt, tails of its own, which end where the prompts begin to differ.

Every part of a model with windows is written, all along the sequence, since a later prompt may resume anywhere. But a
hit brings only its last window, so only that is refreshed, or passed on to the other tiers.
"""

from collections.abc import Callable
from typing import NamedTuple

from asyncllm.connectors.objects import ObjectKeys
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.offload.block_copier import BlockCopier
from asyncllm.engine.offload.cached_span import CachedSpan, Lease
from asyncllm.engine.offload.stored_parts import StoredParts
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.kvcache.groups.layout import PoolLayout
from asyncllm.kvcache.groups.parts import Part
from asyncllm.kvcache.spans import SpanGrid


class SaveContext(NamedTuple):
    """What all saves of an engine share."""

    grid: SpanGrid
    layout: PoolLayout
    parts: StoredParts
    tiers: list[Tier]
    copier: BlockCopier
    block_mark: Callable[[bytes], int]
    writes: bool  # An engine that only reads still refreshes.


class Save:
    def __init__(self, sequence: Sequence, keys: ObjectKeys, local_hit: int, context: SaveContext) -> None:
        """`local_hit` is the number of its tokens that the local cache has supplied."""
        self.keys = keys
        self._sequence, self._context, self._grid, self._lease = sequence, context, context.grid, Lease(sequence.tables)
        # A hit leaves out the block with the last token. If it has all the others, this is most likely the same prompt
        # again, whose stored tails or chunk include that block.
        if local_hit and local_hit == self._grid.block_start(len(sequence.tokens) - 1):
            local_hit = self._grid.block_start(len(sequence.tokens))
        # Token positions: how far its local hit goes, how far the tiers have been offered it, and how far it is full.
        self._refresh_until = local_hit
        self._offered_until = 0
        self._full_until = 0

    def advance(self) -> None:
        """More of its blocks are full. Loaded ones count too, which is how a hit in one tier fills the others."""
        self._full_until = self._grid.block_start(self._sequence.computed)
        if self._refresh_until:
            self._refresh(min(self._refresh_until, self._full_until))
        if (prompt_end := self._grid.block_start(self._sequence.prompt_length)) <= self._full_until:
            self._write(prompt_end)
        self._write(self._grid.chunk_start(self._full_until))

    def end(self) -> None:
        """It is about to give up its blocks."""
        if self._sequence.cacheable:
            self._write(self._full_until)
        self._lease.tables = None

    def _refresh(self, stop: int) -> None:
        # Last to first, so that the first chunk, which the most prompts share, is the last to be evicted.
        for cached, tiers in reversed(self._spans_until(stop)):
            for tier in tiers:
                cached.refresh(tier, restore=self._context.writes)
        self._offered_until, self._refresh_until = stop, 0

    def _write(self, stop: int) -> None:
        if stop > self._offered_until and self._context.writes:
            for cached, tiers in self._spans_until(stop):
                for tier in tiers:
                    cached.offer(tier)
            self._offered_until = stop

    def _spans_until(self, stop: int) -> list[tuple[CachedSpan, list[Tier]]]:
        """From what has been offered up to `stop`: the whole chunks, and the blocks behind the last.

        Each comes once for every part that the sequence has blocks of, with the tiers that take that part.
        """
        spans = self._grid.chunks(self._offered_until, stop)
        if rest := range(max(self._offered_until, self._grid.chunk_start(stop)), stop):
            spans.append(rest)
        tiers_of: dict[Part, list[Tier]] = {}
        for tier in self._context.tiers:
            for part in self._context.parts.of(tier):
                tiers_of.setdefault(part, []).append(tier)
        firsts, copier, mark = self._sequence.tables.firsts, self._context.copier, self._context.block_mark
        return [
            (CachedSpan(span, part, self._sequence, self._lease, self.keys, self._grid, copier, mark), tiers)
            for span in spans
            for part, tiers in tiers_of.items()
            if any(firsts[group] * self._grid.block_size < span.stop for group in part.groups)
        ]
