"""Puts a prompt's chunks and tails in every tier ahead of time."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from asyncllm.connectors.objects import ObjectKey, ObjectKeys
from asyncllm.connectors.tiers.copier import ChunkCopier
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.offload.kv_offload import KVOffload
from asyncllm.engine.offload.load import fetch_object
from asyncllm.kvcache.spans import outermost
from asyncllm.types.inputs import Prompt


class Prefetched(NamedTuple):
    chunks: int  # how many whole chunks every tier has
    tokens: int  # the fewest tokens that any tier has
    is_complete: bool  # whether every tier has all that it can keep


async def prefetch(offload: KVOffload, prompt: Prompt, prefill: Callable[[int], Awaitable[None]]) -> Prefetched:
    """`prefill` runs that many of the prompt's tokens as a request."""
    grid, length = offload.grid, len(prompt.token_ids)
    keys = offload.format.keys(prompt.token_ids, prompt.cache_salt, prompt.adapter_digest)
    chunks, tails = grid.chunks(0, length), grid.tails(grid.chunk_start(length), length)
    wanted = {tier: chunks + tails if tier.keeps_tails else chunks for tier in offload.tiers}
    last_count = -1
    while True:
        held_by = partial(_held, keys=keys, copier=offload.copier, read=last_count < 0)
        answers = await asyncio.gather(*(held_by(tier, spans) for tier, spans in wanted.items()))
        found = {tier: answer for tier, answer in zip(wanted, answers, strict=True) if answer is not None}
        wanted, count = {tier: wanted[tier] for tier in found}, sum(map(_tokens, found.values()))
        # Blocks may be reused before a slow tier has taken them, and then it takes another round.
        if (is_complete := count == sum(map(_tokens, wanted.values()))) or count <= last_count:
            if len(found) < len(offload.tiers):
                return Prefetched(0, 0, False)
            everywhere = set(chunks).intersection(*found.values())
            return Prefetched(len(everywhere), min(map(_tokens, found.values())), is_complete)
        last_count = count
        await prefill(max(map(_tokens, wanted.values())))
        for tier, spans in wanted.items():
            await tier.until_written([keys.of(span) for span in spans])


def _tokens(spans: list[range]) -> int:
    return sum(map(len, outermost(spans)))


async def _held(
    tier: Tier, spans: list[range], keys: ObjectKeys, copier: ChunkCopier, read: bool
) -> list[range] | None:
    """Which objects a load would get, or None if the tier is down. With `read`, each is fetched, to find damage."""
    spans = spans[::-1]  # as a load uses them
    if (found := await tier.look_up([keys.of(span) for span in spans], insist=True)) is None:
        return None
    listed = outermost(span for span, is_listed in zip(spans, found, strict=True) if is_listed)
    if read:
        for span in reversed(listed):
            await _check(tier, keys.of(span), copier)
    return [span for span in listed if not tier.distrusts(keys.of(span))]


async def _check(tier: Tier, key: ObjectKey, copier: ChunkCopier) -> None:
    """Read the object and verify it. If that fails in any way, the tier is told to write it again."""
    if tier.is_closed or tier.stats.reads.wait_seconds or (buffer := await fetch_object(tier, key, copier)) is None:
        tier.distrust(key)
    elif tier.is_closed:
        buffer.release()
    elif not await asyncio.shield(asyncio.wrap_future(copier.verify(key, buffer))):
        tier.stats.objects["corrupt"] += 1
        tier.distrust(key)
