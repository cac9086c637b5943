"""Finds the objects in which one tier holds a part of a prompt, with at most two lookups."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import compress

from asyncllm.connectors.objects import ObjectKeys
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.kvcache.groups.layout import PoolLayout
from asyncllm.kvcache.groups.parts import Part
from asyncllm.kvcache.spans import SpanGrid, outermost

LookUp = Callable[[Sequence[bytes]], Awaitable[list[bool] | None]]  # gives None if it has failed


def stored_parts(layout: PoolLayout, tier: Tier) -> Sequence[Part]:
    """A store that keeps no tails takes objects of only one size, so it gets all layers together."""
    return layout.parts if tier.keeps_tails else [layout.whole]


async def find_objects(
    wanted: range, keys: ObjectKeys, grid: SpanGrid, look_up: LookUp, *, tails: bool, part: Part | None = None
) -> list[range]:
    """The spans of the objects, in order.

    Every request that misses pays for the first lookup, so it has few keys: the whole chunks, and the tails that have
    the first wanted block. Only if that finds something does a second ask for all the tails that could follow it.
    """

    async def held(spans: list[range]) -> list[range]:
        # A lookup counts as a use. The first chunk, which the most prompts share, should be the last to be evicted.
        spans.sort(key=lambda span: -span.start)
        return [*compress(spans, await look_up([keys.of(span, part) for span in spans]) or ())] if spans else []

    start, stop = wanted.start, wanted.stop
    first_tails = [tail for tail in grid.tails(start, stop) if tail.start <= start] if tails else []
    found = await held(grid.chunks(start, stop) + first_tails)
    if found and tails:
        reached = max(span.stop for span in found)
        found += await held([tail for tail in grid.tails(reached, stop) if tail.start >= reached])
    return outermost(found)
