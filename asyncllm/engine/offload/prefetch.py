"""Puts a prompt's chunks in every tier ahead of time."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import compress

from asyncllm.connectors.tiers.copier import ChunkCopier
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.offload.kv_offload import KVOffload
from asyncllm.engine.offload.load import fetch_chunk
from asyncllm.types.inputs import Prompt


async def prefetch(offload: KVOffload, prompt: Prompt, prefill: Callable[[int], Awaitable[None]]) -> int:
    """Returns how many chunks every tier has. `prefill` runs that many of the prompt's tokens as a request."""
    chain = offload.format.keys(prompt.token_ids, prompt.kv_salt)
    keys = [chain[index] for index in range(len(prompt.token_ids) // offload.chunk_size)]
    tiers, last_count = offload.tiers, -1
    while keys:
        answers = await asyncio.gather(*(_held(tier, keys, offload.copier, read=last_count < 0) for tier in tiers))
        found = {tier: answer for tier, answer in zip(tiers, answers, strict=True) if answer is not None}
        tiers, count = list(found), sum(map(sum, found.values()))
        # A long prompt overflows the write queues, and needs more rounds. Those find its KV in the local cache.
        if count == len(keys) * len(tiers) or count <= last_count:
            return sum(map(all, zip(*found.values(), strict=True))) if tiers == offload.tiers else 0
        last_count = count
        await prefill(len(keys) * offload.chunk_size)
        for tier in tiers:
            await tier.until_written(keys)
    return 0


async def _held(tier: Tier, keys: list[bytes], copier: ChunkCopier, *, read: bool) -> list[bool] | None:
    """Which chunks the tier has, or None if it is down. With `read`, each is also fetched, to find damaged ones."""
    if (found := await tier.look_up(keys, insist=True)) is None:
        return None
    if read:
        for key in reversed(list(compress(keys, found))):  # last to first, as a load reads them
            await _check(tier, key, copier)
    return [listed and not tier.distrusts(key) for key, listed in zip(keys, found, strict=True)]


async def _check(tier: Tier, key: bytes, copier: ChunkCopier) -> None:
    """Read the chunk and verify it. If that fails in any way, the tier is told to write it again."""
    if tier.is_closed or tier.stats.reads.wait_seconds or (buffer := await fetch_chunk(tier, key, copier)) is None:
        tier.distrust(key)
    elif tier.is_closed:
        buffer.release()
    elif not await asyncio.shield(asyncio.wrap_future(copier.verify(key, buffer))):
        tier.stats.chunks["corrupt"] += 1
        tier.distrust(key)
