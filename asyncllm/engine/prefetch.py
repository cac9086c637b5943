"""Puts a prompt's chunks in every tier ahead of time."""

import asyncio
from collections.abc import Awaitable, Callable

from asyncllm.engine.remote import RemoteKV
from asyncllm.inputs import Prompt


async def prefetch(remote: RemoteKV, prompt: Prompt, prefill: Callable[[int], Awaitable[None]]) -> int:
    """Returns how many chunks every tier has. `prefill` runs that many of the prompt's tokens as a request."""
    chain = remote.format.keys(prompt.token_ids, prompt.kv_salt)
    keys = [chain[index] for index in range(len(prompt.token_ids) // remote.chunk_size)]
    tiers, last_count = remote.tiers, -1
    while keys:
        answers = await asyncio.gather(*(tier.look_up(keys, insist=True) for tier in tiers))
        found = {tier: answer for tier, answer in zip(tiers, answers, strict=True) if answer is not None}
        tiers, count = list(found), sum(map(sum, found.values()))
        # Queues take only so much at once, so a long prompt needs more rounds. Those find its KV in the local cache.
        if count == len(keys) * len(tiers) or count <= last_count:
            return sum(map(all, zip(*found.values(), strict=True))) if tiers == remote.tiers else 0
        last_count = count
        await prefill(len(keys) * remote.chunk_size)
        for tier in tiers:
            await tier.until_written(keys)
    return 0
