"""Fetches one sequence's chunks from the tiers, for as long as its race wants them.

It goes from the last chunk to the first. A slow load then meets the steps half way, with nothing fetched in vain. It
also leaves the first chunk, which the most prompts share, as the newest in a store that evicts the oldest.

A get that the steps have overtaken still runs to its end, into a buffer of its own. Cancelling it would cost the
connection, and would hide a stalled store from the circuit breaker.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from asyncllm.connectors.chunk import ChunkKeys
from asyncllm.connectors.tiers.copier import ChunkCopier
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.loop import EngineLoop
from asyncllm.engine.offload.race import Race
from asyncllm.kvcache.blocks import BlockPool
from asyncllm.kvcache.paged import ChunkBuffer

logger = logging.getLogger(__name__)


class LoadContext(NamedTuple):
    """What all loads of an engine share."""

    copier: ChunkCopier
    pool: BlockPool
    loop: EngineLoop
    hedge_share: float
    on_loaded: Callable[[Race, int], None]  # told how many tokens a chunk has supplied


class ChunkLoad:
    def __init__(self, race: Race, keys: ChunkKeys, tiers: list[Tier], context: LoadContext) -> None:
        self.race = race
        self.tasks: list[asyncio.Task[None]] = []
        self._keys, self._context = keys, context
        self._candidates = {tier: set(race.chunks) for tier in tiers}  # the chunks that each may still supply
        self._healthy_candidates: list[set[int]] = []  # the same sets, for the tiers whose breaker is closed
        self._progressed_at = time.monotonic()
        nearer: list[asyncio.Task[None]] = []
        for tier in tiers:
            task = asyncio.create_task(self._read(tier, nearer.copy()), name="asyncllm-load")
            task.add_done_callback(self._read_ended)
            self.tasks.append(task)
            if not tier.stats.reads.is_tripped:
                nearer.append(task)
                self._healthy_candidates.append(self._candidates[tier])

    def update_race(self, now: float) -> None:
        for candidates, task in zip(self._candidates.values(), self.tasks, strict=True):
            if task.done():  # checked here and not in the task's callback, which Ctrl-C can cut short
                candidates.clear()
        self.race.update(
            lambda index: any(index in candidates for candidates in self._candidates.values()),
            lambda index: any(index in candidates for candidates in self._healthy_candidates),
            now,
        )

    async def _read(self, tier: Tier, nearer: list[asyncio.Task[None]]) -> None:
        """All tiers look up at once. A farther one fetches only when the nearer ones are done, or have gone quiet."""
        chunks, candidates = self.race.chunks, self._candidates[tier]
        found = await tier.look_up([self._keys[index] for index in chunks], is_stale=lambda: self.race.is_over)
        if not found or not any(found):
            return
        candidates.difference_update(index for index, present in zip(chunks, found, strict=True) if not present)
        self._context.loop.wake()
        while not all(task.done() for task in nearer):
            hedge_at = self._progressed_at + self._context.hedge_share * self.race.initial_wait_seconds
            if (seconds := hedge_at - time.monotonic()) <= 0:
                break
            await asyncio.wait(nearer, timeout=seconds)
        indexes = iter(sorted(candidates, reverse=True))
        fetches = [self._fetch_each(tier, indexes) for _ in range(min(tier.limits.parallel_calls, len(candidates)))]
        # Not a task group: if Ctrl-C interrupts one of its tasks, the group raises it a second time.
        for result in await asyncio.gather(*fetches, return_exceptions=True):
            if isinstance(result, Exception):
                raise result

    def _read_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and isinstance(task.exception(), Exception):
            logger.error("A KV load has failed", exc_info=task.exception())
        self._context.loop.wake()

    async def _fetch_each(self, tier: Tier, indexes: Iterator[int]) -> None:
        for index in indexes:
            if self._is_worth_a_get(tier, index):
                async with tier.get_permit():
                    if self._is_worth_a_get(tier, index) and not tier.stats.reads.wait_seconds:
                        await self._fetch(tier, index)
                self._context.loop.wake()
            self._candidates[tier].discard(index)

    def _is_worth_a_get(self, tier: Tier, index: int) -> bool:
        """A half-open tier is asked even for a chunk that the race does not want: only a get can close its breaker."""
        return self.race.wants(index) or tier.stats.reads.is_tripped

    async def _fetch(self, tier: Tier, index: int) -> None:
        if (buffer := await fetch_chunk(tier, self._keys[index], self._context.copier)) is None:
            return
        if self.race.wants(index):
            await self._context.loop.change(self._scatter, tier, index, buffer).wait()
        else:
            tier.stats.chunks["late"] += 1
            buffer.release()

    def _scatter(self, tier: Tier, index: int, buffer: ChunkBuffer) -> asyncio.Event:
        """Start copying a chunk into its blocks. The copy holds them, because the sequence may end at any moment."""
        blocks, settled = self.race.claim(index), asyncio.Event()
        held = [block for block in blocks if block >= 0]
        self._context.pool.hold(held)

        def settle(scatter: Future[bool]) -> None:
            self._context.pool.release(held)
            self._settle(tier, index, scatter)
            if not event_loop.is_closed():
                settled.set()

        event_loop, post = asyncio.get_running_loop(), self._context.loop.post
        scatter = self._context.copier.scatter(self._keys[index], blocks, buffer)
        scatter.add_done_callback(lambda done: post(partial(settle, done)))
        return settled

    def _settle(self, tier: Tier, index: int, scatter: Future[bool]) -> None:
        if scatter.exception() is not None:
            logger.error("A KV chunk could not be copied", exc_info=scatter.exception())
            self.race.settle(index, None)
        elif not scatter.result():
            tier.stats.chunks["corrupt"] += 1
            tier.distrust(self._keys[index])
            self.race.settle(index, None)
        elif tokens := self.race.settle(index, tier.name):
            tier.stats.chunks["loaded"] += 1
            tier.stats.hit_tokens += tokens
            self._progressed_at = time.monotonic()
            self._context.on_loaded(self.race, tokens)


async def fetch_chunk(tier: Tier, key: bytes, copier: ChunkCopier) -> ChunkBuffer | None:
    """A chunk that is not verified yet, in a buffer that the caller must release.

    After an interrupt the buffer is left to the garbage collector, because the store may still be writing to it.
    """
    if (buffer := await copier.take_buffer()) is None:
        return None
    try:
        if await tier.get(key, buffer.view):
            return buffer
    except asyncio.CancelledError:
        buffer.release()
        raise
    buffer.release()
    return None
