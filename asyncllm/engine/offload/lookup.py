"""Finds the objects in which one tier holds a stretch of a prompt, with at most two lookups."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import compress

from asyncllm.connectors.objects import ObjectKeys
from asyncllm.kvcache.groups.parts import Part
from asyncllm.kvcache.spans import SpanGrid, outermost

LookUp = Callable[[Sequence[bytes]], Awaitable[list[bool] | None]]  # gives None if it has failed


async def find_objects(
    wanted: range, keys: ObjectKeys, grid: SpanGrid, look_up: LookUp, parts: Mapping[Part, bool]
) -> dict[Part, list[range]]:
    """The spans of each part's objects, in order. `parts` says of each whether it may have tails.

    Every request that misses pays for the first lookup, so it has few keys: the whole chunks, and the tails that have
    the first wanted block. Only if that finds something does a second ask for all the tails that could follow it.
    """

    def candidates(chunks: list[range], tails: list[range]) -> list[tuple[range, Part]]:
        return [(span, part) for part, has_tails in parts.items() for span in chunks + tails * has_tails]

    async def held(asked: list[tuple[range, Part]]) -> list[tuple[range, Part]]:
        # A lookup counts as a use. The first chunk, which the most prompts share, should be the last to be evicted.
        asked.sort(key=lambda each: -each[0].start)
        return [*compress(asked, await look_up([keys.of(*each) for each in asked]) or ())] if asked else []

    start, stop = wanted.start, wanted.stop
    first_tails = [tail for tail in grid.tails(start, stop) if tail.start <= start]
    found, following = await held(candidates(grid.chunks(start, stop), first_tails)), []
    # An engine with no draft model may have stored more of the target's KV, so each model has its own end.
    for is_draft in (False, True):
        # Any of its parts may reach furthest: a short window may be stored in tails alone.
        if reached := max((span.stop for span, part in found if part.is_draft == is_draft), default=0):
            tails = [tail for tail in grid.tails(reached, stop) if tail.start >= reached]
            following += [(span, part) for span, part in candidates([], tails) if part.is_draft == is_draft]
    found += await held(following)
    return {part: outermost(span for span, own in found if own is part) for part in parts}
