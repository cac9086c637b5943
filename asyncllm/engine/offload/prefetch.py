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
from asyncllm.engine.offload.lookup import stored_parts
from asyncllm.kvcache.groups.parts import Part
from asyncllm.kvcache.spans import outermost
from asyncllm.types.inputs import Prompt


class Prefetched(NamedTuple):
    chunks: int  # how many whole chunks every tier has
    tokens: int  # the fewest tokens that any tier has
    is_complete: bool  # whether every tier has all that it can keep


class _Share(NamedTuple):
    """What one tier should hold of one part."""

    tier: Tier
    part: Part
    start: int  # a hit on the whole prompt needs nothing of it before this position
    spans: list[range]

    def tokens(self, held: list[range]) -> int:
        return self.start + sum(map(len, outermost(held)))


async def prefetch(offload: KVOffload, prompt: Prompt, prefill: Callable[[int, bool], Awaitable[None]]) -> Prefetched:
    """`prefill` runs that many of the prompt's tokens as a request, and is told whether to compute them all."""
    keys = offload.format.keys(prompt.token_ids, prompt.cache_salt, prompt.adapter_digest)
    shares = _shares(offload, len(prompt.token_ids))
    # A hit brings only the last window, which is too little for a store that keeps all layers of every chunk.
    may_recompute = len(offload.layout.parts) > 1 and any(share.part.is_whole for share in shares)
    last_count, has_lost_a_tier = -1, False
    while True:
        answers = await asyncio.gather(*(_held(share, keys, offload.copier, read=last_count < 0) for share in shares))
        down = {share.tier for share, held in zip(shares, answers, strict=True) if held is None}
        found = [(share, held or []) for share, held in zip(shares, answers, strict=True) if share.tier not in down]
        shares, tokens = [share for share, _ in found], [share.tokens(held) for share, held in found]
        wanted, has_lost_a_tier = [share.tokens(share.spans) for share in shares], has_lost_a_tier or bool(down)
        # Blocks may be reused before a slow tier has taken them, and then it takes another round.
        is_stuck = sum(tokens) <= last_count
        if tokens == wanted or (is_stuck and not may_recompute):
            if has_lost_a_tier:
                return Prefetched(0, 0, False)
            chunks = offload.grid.chunks(0, len(prompt.token_ids))
            count = sum(all(chunk.stop <= share.start or chunk in held for share, held in found) for chunk in chunks)
            return Prefetched(count, min(tokens), tokens == wanted)
        last_count, may_recompute = sum(tokens), may_recompute and not is_stuck
        await prefill(max(wanted), is_stuck)
        for share in shares:
            await share.tier.until_written([keys.of(span, share.part) for span in share.spans])


def _shares(offload: KVOffload, length: int) -> list[_Share]:
    grid, retentions, shares = offload.grid, offload.layout.retentions(offload.grid.chunk_size), []
    for tier in offload.tiers:
        tails = grid.tails(grid.chunk_start(length), length) if tier.keeps_tails else []
        end = (grid.block_start if tier.keeps_tails else grid.chunk_start)(length)
        for part in stored_parts(offload.layout, tier):
            start = min(retentions[group].first_to_resume(end - 1) for group in part.groups) * grid.block_size
            shares.append(_Share(tier, part, start, grid.chunks(start, length) + tails))
    return shares


async def _held(share: _Share, keys: ObjectKeys, copier: ChunkCopier, read: bool) -> list[range] | None:
    """Which objects a load would get, or None if the tier is down. With `read`, each is fetched, to find damage."""
    tier, key_of = share.tier, partial(keys.of, part=share.part)
    spans = share.spans[::-1]  # as a load uses them
    if (found := await tier.look_up([*map(key_of, spans)], insist=True)) is None:
        return None
    listed = outermost(span for span, is_listed in zip(spans, found, strict=True) if is_listed)
    if read:
        for span in reversed(listed):
            await _check(tier, key_of(span), copier)
    return [span for span in listed if not tier.distrusts(key_of(span))]


async def _check(tier: Tier, key: ObjectKey, copier: ChunkCopier) -> None:
    """Read the object and verify it. If that fails in any way, the tier is told to write it again."""
    if tier.is_closed or tier.stats.reads.wait_seconds or (buffer := await fetch_object(tier, key, copier)) is None:
        tier.distrust(key)
    elif tier.is_closed:
        buffer.release()
    elif not await asyncio.shield(asyncio.wrap_future(copier.verify(key, buffer))):
        tier.stats.objects["corrupt"] += 1
        tier.distrust(key)
