"""Fetches one sequence's chunks from the tiers, for as long as its race wants them.

It goes from the last chunk to the first. So it meets the steps half way and wastes nothing if it is slow, and an LRU
store is left with the first chunk as the newest. A call that the steps overtake still runs to its end, into a buffer
of its own: that keeps its connection, and shows the breaker a stall.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from asyncllm.connectors.chunk import ChunkKeys
from asyncllm.connectors.tiers.offloader import Offloader
from asyncllm.connectors.tiers.tier import PARALLEL_CALLS, Tier
from asyncllm.engine.offload.race import Race
from asyncllm.kvcache.blocks import BlockPool
from asyncllm.kvcache.paged import ChunkBuffer

logger = logging.getLogger(__name__)

# A tier joins in when the nearer ones have done all they can, or have been silent for this share of the patience.
HEDGE_SHARE = 0.5


class LoadHost(NamedTuple):
    offloader: Offloader
    pool: BlockPool
    post: Callable[[Callable[[], None]], None]  # from any thread: run this on the loop, then plan
    wake: Callable[[], None]  # plan again
    change: Callable[..., Any]  # `EngineCore.change`
    landed: Callable[[Race, int], None]  # told how many tokens a chunk has supplied


class Load:
    def __init__(self, race: Race, keys: ChunkKeys, tiers: list[Tier], host: LoadHost) -> None:
        self.race = race
        self.tasks: list[asyncio.Task[None]] = []
        self._keys, self._host = keys, host
        self._offers = {tier: set(race.chunks) for tier in tiers}  # the chunks that each may still supply
        self._trusted: list[set[int]] = []  # the offers of those that are not on trial
        self._supplied: dict[int, tuple[str, int]] = {}  # the store and tokens of each chunk landed, and not skipped
        self._landed_at = time.monotonic()
        nearer: list[asyncio.Task[None]] = []
        for tier in tiers:
            task = asyncio.create_task(self._read(tier, nearer.copy()), name="asyncllm-load")
            task.add_done_callback(self._read_ended)
            self.tasks.append(task)
            if not tier.stats.reads.is_tripped:
                nearer.append(task)
                self._trusted.append(self._offers[tier])

    def steer(self, now: float) -> None:
        for offers, task in zip(self._offers.values(), self.tasks, strict=True):
            if task.done():  # seen here and not in its callback, which an interrupt can cut short
                offers.clear()
        self.race.steer(
            lambda index: any(index in offers for offers in self._offers.values()),
            lambda index: any(index in offers for offers in self._trusted),
            now,
        )
        self._credit_stores()

    def _credit_stores(self) -> None:
        """A chunk counts once the sequence has skipped it, which it does in order, and not after a preemption."""
        sequence = self.race.sequence
        counts = sequence.tokens_by_store
        while sum(counts.values()) < sequence.remote_tokens:
            store, tokens = self._supplied.pop(min(self._supplied))
            counts[store] = counts.get(store, 0) + tokens

    async def _read(self, tier: Tier, nearer: list[asyncio.Task[None]]) -> None:
        chunks, offers = self.race.chunks, self._offers[tier]
        found = await tier.look_up([self._keys[index] for index in chunks], is_stale=lambda: self.race.is_over)
        if not found or not any(found):
            return
        offers.difference_update(index for index, present in zip(chunks, found, strict=True) if not present)
        self._host.wake()
        while not all(task.done() for task in nearer):
            if (seconds := self._landed_at + HEDGE_SHARE * self.race.patience - time.monotonic()) <= 0:
                break
            await asyncio.wait(nearer, timeout=seconds)
        indexes = iter(sorted(offers, reverse=True))
        # Not a task group, which would raise a Ctrl-C that lands in one of its tasks a second time.
        count = min(PARALLEL_CALLS, len(offers))
        fetches = [self._fetch_each(tier, indexes) for _ in range(count)]
        for result in await asyncio.gather(*fetches, return_exceptions=True):
            if isinstance(result, Exception):
                raise result

    def _read_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and isinstance(task.exception(), Exception):
            logger.error("A KV load has failed", exc_info=task.exception())
        self._host.wake()

    async def _fetch_each(self, tier: Tier, indexes: Iterator[int]) -> None:
        for index in indexes:
            if self._is_worth_a_get(tier, index):
                async with tier.turn_to_get():
                    if self._is_worth_a_get(tier, index) and not tier.stats.reads.wait_seconds:
                        await self._fetch(tier, index)
                self._host.wake()
            self._offers[tier].discard(index)

    def _is_worth_a_get(self, tier: Tier, index: int) -> bool:
        """Only a get can end the trial of a tier whose gets have failed, and the steps don't wait for one."""
        return self.race.wants(index) or tier.stats.reads.is_tripped

    async def _fetch(self, tier: Tier, index: int) -> None:
        if (buffer := await fetch_chunk(tier, self._keys[index], self._host.offloader)) is None:
            return
        if self.race.wants(index):
            await self._host.change(self._scatter, tier, index, buffer).wait()
        else:
            tier.stats.chunks["late"] += 1
            buffer.release()

    def _scatter(self, tier: Tier, index: int, buffer: ChunkBuffer) -> asyncio.Event:
        """The scatter holds its blocks itself, and outlives this task: the sequence may end at any moment."""
        blocks, settled = self.race.claim(index), asyncio.Event()
        held = [block for block in blocks if block >= 0]
        self._host.pool.hold(held)

        def settle(scatter: Future[bool]) -> None:
            self._host.pool.release(held)
            self._settle(tier, index, scatter)
            if not loop.is_closed():
                settled.set()

        loop, post = asyncio.get_running_loop(), self._host.post
        scatter = self._host.offloader.scatter(self._keys[index], blocks, buffer)
        scatter.add_done_callback(lambda done: post(partial(settle, done)))
        return settled

    def _settle(self, tier: Tier, index: int, scatter: Future[bool]) -> None:
        if scatter.exception() is not None:
            logger.error("A KV chunk could not be copied", exc_info=scatter.exception())
            self.race.settle(index, landed=False)
        elif not scatter.result():
            tier.stats.chunks["corrupt"] += 1
            tier.distrust(self._keys[index])
            self.race.settle(index, landed=False)
        elif tokens := self.race.settle(index, landed=True):
            tier.stats.chunks["loaded"] += 1
            tier.stats.hit_tokens += tokens
            self._supplied[index] = tier.name, tokens
            self._landed_at = time.monotonic()
            self._host.landed(self.race, tokens)


async def fetch_chunk(tier: Tier, key: bytes, offloader: Offloader) -> ChunkBuffer | None:
    """A chunk that is not verified yet, in a buffer that the caller must release.

    After an interrupt the buffer is left to the garbage collector, because the store may still be writing to it.
    """
    if (buffer := await offloader.take_buffer()) is None:
        return None
    try:
        if await tier.get(key, buffer.view):
            return buffer
    except asyncio.CancelledError:
        buffer.release()
        raise
    buffer.release()
    return None
