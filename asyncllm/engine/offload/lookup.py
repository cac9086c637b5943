"""Finds the objects in which one tier holds a stretch of a prompt, with at most two lookups."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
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
    wanted: range, keys: ObjectKeys, grid: SpanGrid, look_up: LookUp, parts: Mapping[Part, bool]
) -> dict[Part, list[range]]:
    """The spans of each part's objects, in order. `parts` says of each whether it may have tails.

    Every request that misses pays for the first lookup, so it has few keys: the whole chunks, and the tails that have
    the first wanted block. Only if that finds something does a second ask for all the tails that could follow it.
    """

    async def held(chunks: list[range], tails: list[range]) -> list[tuple[range, Part]]:
        asked = [(span, part) for part, has_tails in parts.items() for span in chunks + tails * has_tails]
        # A lookup counts as a use. The first chunk, which the most prompts share, should be the last to be evicted.
        asked.sort(key=lambda each: -each[0].start)
        return [*compress(asked, await look_up([keys.of(*each) for each in asked]) or ())] if asked else []

    start, stop = wanted.start, wanted.stop
    found = await held(grid.chunks(start, stop), [tail for tail in grid.tails(start, stop) if tail.start <= start])
    if found:
        reached = max(span.stop for span, _ in found)  # by any part: a short window may be stored in tails alone
        found += await held([], [tail for tail in grid.tails(reached, stop) if tail.start >= reached])
    return {part: outermost(span for span, own in found if own is part) for part in parts}
