"""Fetches one sequence's chunks and tails from the tiers, for as long as its race wants them.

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
from itertools import groupby
from typing import NamedTuple

from asyncllm.connectors.objects import ObjectKey, ObjectKeys
from asyncllm.connectors.tiers.copier import ChunkCopier
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.loop import EngineLoop
from asyncllm.engine.offload.lookup import find_objects
from asyncllm.engine.offload.race import Offer, Race
from asyncllm.kvcache.blocks import BlockPool
from asyncllm.kvcache.paged import ChunkBuffer
from asyncllm.kvcache.spans import SpanGrid

logger = logging.getLogger(__name__)


class LoadContext(NamedTuple):
    """What all loads of an engine share."""

    grid: SpanGrid
    copier: ChunkCopier
    pool: BlockPool
    loop: EngineLoop
    hedge_share: float
    on_loaded: Callable[[Race, int], None]  # told how many tokens an object has supplied


class ChunkLoad:
    def __init__(self, race: Race, keys: ObjectKeys, tiers: list[Tier], context: LoadContext) -> None:
        self.race = race
        self.tasks: list[asyncio.Task[None]] = []
        self._keys, self._context = keys, context
        # For each tier, by chunk: the objects that it may still supply. Until its lookup is answered, that is anything.
        size = context.grid.chunk_size
        anything = context.grid.chunks(race.span.start, race.span.stop + size - 1)
        self._candidates = {tier: {span.start // size: [span] for span in anything} for tier in tiers}
        self._healthy = {tier for tier in tiers if not tier.stats.reads.is_tripped}
        self._progressed_at = time.monotonic()
        nearer: list[asyncio.Task[None]] = []
        for tier in tiers:
            task = asyncio.create_task(self._read(tier, nearer.copy()), name="asyncllm-load")
            task.add_done_callback(self._read_ended)
            self.tasks.append(task)
            if tier in self._healthy:
                nearer.append(task)

    def update_race(self, now: float) -> None:
        for candidates, task in zip(self._candidates.values(), self.tasks, strict=True):
            if task.done():  # checked here and not in the task's callback, which Ctrl-C can cut short
                candidates.clear()
        self.race.update(self._offers_in, now)

    def _offers_in(self, chunk: int) -> Iterator[Offer]:
        for tier, candidates in self._candidates.items():
            yield from (Offer(span, tier in self._healthy) for span in candidates.get(chunk, ()))

    async def _read(self, tier: Tier, nearer: list[asyncio.Task[None]]) -> None:
        """All tiers look up at once. A farther one fetches only when the nearer ones are done, or have gone quiet."""
        grid, look_up = self._context.grid, partial(tier.look_up, is_stale=lambda: self.race.is_over)
        if not (found := await find_objects(self.race.span, self._keys, grid, look_up, tails=tier.keeps_tails)):
            return
        self._candidates[tier] = {
            chunk: list(spans) for chunk, spans in groupby(found, lambda span: span.start // grid.chunk_size)
        }
        self._context.loop.wake()
        while not all(task.done() for task in nearer):
            hedge_at = self._progressed_at + self._context.hedge_share * self.race.initial_wait_seconds
            if (seconds := hedge_at - time.monotonic()) <= 0:
                break
            await asyncio.wait(nearer, timeout=seconds)
        spans = reversed(found)
        fetches = [self._fetch_each(tier, spans) for _ in range(min(tier.limits.parallel_calls, len(found)))]
        # Not a task group: if Ctrl-C interrupts one of its tasks, the group raises it a second time.
        for result in await asyncio.gather(*fetches, return_exceptions=True):
            if isinstance(result, Exception):
                raise result

    def _read_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and isinstance(task.exception(), Exception):
            logger.error("A KV load has failed", exc_info=task.exception())
        self._context.loop.wake()

    async def _fetch_each(self, tier: Tier, spans: Iterator[range]) -> None:
        for span in spans:
            if self._is_worth_a_get(tier, span):
                async with tier.get_permit():
                    if self._is_worth_a_get(tier, span) and not tier.stats.reads.wait_seconds:
                        await self._fetch(tier, span)
                self._context.loop.wake()
            self._candidates[tier][span.start // self._context.grid.chunk_size].remove(span)

    def _is_worth_a_get(self, tier: Tier, span: range) -> bool:
        """A half-open tier is asked even for what the race does not want: only a get can close its breaker."""
        return self.race.wants(span) or tier.stats.reads.is_tripped

    async def _fetch(self, tier: Tier, span: range) -> None:
        if (buffer := await fetch_object(tier, self._keys.of(span), self._context.copier)) is None:
            return
        if self.race.wants(span):
            await self._context.loop.change(self._scatter, tier, span, buffer).wait()
        else:
            tier.stats.objects["late"] += 1
            buffer.release()

    def _scatter(self, tier: Tier, span: range, buffer: ChunkBuffer) -> asyncio.Event:
        """Start copying an object into its blocks. The copy holds them, because the sequence may end at any moment."""
        blocks, settled = self.race.claim(span), asyncio.Event()
        held = [block for block in blocks if block >= 0]
        self._context.pool.hold(held)

        def settle(scatter: Future[bool]) -> None:
            self._context.pool.release(held)
            self._settle(tier, span, scatter)
            if not event_loop.is_closed():
                settled.set()

        event_loop, post = asyncio.get_running_loop(), self._context.loop.post
        scatter = self._context.copier.scatter(self._keys.of(span), blocks, buffer)
        scatter.add_done_callback(lambda done: post(partial(settle, done)))
        return settled

    def _settle(self, tier: Tier, span: range, scatter: Future[bool]) -> None:
        if scatter.exception() is not None:
            logger.error("A KV chunk could not be copied", exc_info=scatter.exception())
            self.race.settle(span, None)
        elif not scatter.result():
            tier.stats.objects["corrupt"] += 1
            tier.distrust(self._keys.of(span))
            self.race.settle(span, None)
        elif tokens := self.race.settle(span, tier.name):
            tier.stats.objects["loaded"] += 1
            tier.stats.hit_tokens += tokens
            self._progressed_at = time.monotonic()
            self._context.on_loaded(self.race, tokens)


async def fetch_object(tier: Tier, key: ObjectKey, copier: ChunkCopier) -> ChunkBuffer | None:
    """An object that is not verified yet, in a buffer that the caller must release.

    After an interrupt the buffer is left to the garbage collector, because the store may still be writing to it.
    """
    if (buffer := await copier.take_buffer(key)) is None:
        return None
    try:
        if await tier.get(key, buffer.view):
            return buffer
    except asyncio.CancelledError:
        buffer.release()
        raise
    buffer.release()
    return None
