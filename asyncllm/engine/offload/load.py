"""Fetches one sequence's chunks and tails from the tiers, for as long as its race wants them.

It goes from the last chunk to the first. A slow load then meets the steps half way, with nothing fetched in vain. It
also leaves the first chunk, which the most prompts share, as the newest in a store that evicts the oldest.

A get that the steps have overtaken still runs to its end, into a buffer of its own. Cancelling it would cost the
connection, and would hide a stalled store from the circuit breaker.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import groupby, takewhile
from typing import Any, Generic, NamedTuple

from asyncllm.connectors.objects import ObjectKey, ObjectKeys
from asyncllm.connectors.tiers.copier import ChunkCopier
from asyncllm.connectors.tiers.tier import Tier
from asyncllm.engine.loop import EngineLoop
from asyncllm.engine.offload.lookup import find_objects
from asyncllm.engine.offload.race import BaseRace, Object, Offer, Race
from asyncllm.engine.offload.stored_parts import StoredParts
from asyncllm.kvcache.blocks import BlockPool
from asyncllm.kvcache.groups.layout import PoolLayout
from asyncllm.kvcache.paged import ChunkBuffer
from asyncllm.kvcache.spans import SpanGrid

logger = logging.getLogger(__name__)


class LoadContext(NamedTuple):
    """What all loads of an engine share."""

    grid: SpanGrid
    layout: PoolLayout
    parts: StoredParts
    copier: ChunkCopier
    pool: BlockPool
    loop: EngineLoop
    hedge_share: float
    on_loaded: Callable[[BaseRace[Any], int], None]  # told how many tokens an object has supplied
    tasks: set[asyncio.Task[None]]  # those that have not ended, which may outlive their races


class Load(ABC, Generic[Object]):
    """How objects get from the tiers into their blocks. A subclass finds them, and keeps its race up to date."""

    def __init__(self, race: BaseRace[Object], tiers: list[Tier], context: LoadContext) -> None:
        self.race, self._context = race, context
        self._tasks: dict[Tier, asyncio.Task[None]] = {}  # each tier's latest, nearest first
        self._healthy = {tier for tier in tiers if not tier.stats.reads.is_tripped}
        self._progressed_at = time.monotonic()

    @abstractmethod
    def update_race(self, now: float) -> None: ...

    @abstractmethod
    def _key(self, stored: Object, /) -> ObjectKey: ...

    @abstractmethod
    def _done_with(self, tier: Tier, stored: Object, has_failed: bool, /) -> None:
        """The object has had its turn. Unless it has failed, it was loaded or not wanted."""

    @abstractmethod
    def _count_hit(self, tier: Tier, tokens: int, /) -> None: ...

    def _start(self, tier: Tier, read: Coroutine[None, None, None]) -> None:
        self._tasks[tier] = task = asyncio.create_task(read, name="asyncllm-load")
        self._context.tasks.add(task)
        task.add_done_callback(self._context.tasks.discard)
        task.add_done_callback(self._read_ended)

    async def _wait_for_nearer(self, tier: Tier) -> None:
        """All tiers look up at once. A farther one fetches only when the nearer ones are done, or have gone quiet."""
        nearer = [one for one in takewhile(lambda one: one is not tier, self._tasks) if one in self._healthy]
        while busy := [task for one in nearer if not (task := self._tasks[one]).done()]:
            hedge_at = self._progressed_at + self._context.hedge_share * self.race.initial_wait_seconds
            if (seconds := hedge_at - time.monotonic()) <= 0:
                break
            await asyncio.wait(busy, timeout=seconds)

    async def _fetch_all(self, tier: Tier, objects: list[Object]) -> None:
        in_turn = iter(objects)
        await run_side_by_side(self._fetch_each(tier, in_turn) for _ in objects[: tier.limits.parallel_calls])

    def _read_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and isinstance(task.exception(), Exception):
            logger.error("A KV load has failed", exc_info=task.exception())
        self._context.loop.wake()

    async def _fetch_each(self, tier: Tier, objects: Iterator[Object]) -> None:
        for stored in objects:
            has_failed = False
            if self._is_worth_a_get(tier, stored):
                async with tier.get_permit():
                    if self._is_worth_a_get(tier, stored):
                        has_failed = bool(tier.stats.reads.wait_seconds) or not await self._fetch(tier, stored)
                self._context.loop.wake()
            self._done_with(tier, stored, has_failed)

    def _is_worth_a_get(self, tier: Tier, stored: Object) -> bool:
        """A half-open tier is asked even for what the race does not want: only a get can close its breaker."""
        return self.race.wants(stored) or tier.stats.reads.is_tripped

    async def _fetch(self, tier: Tier, stored: Object) -> bool:
        """False if the object was missing or corrupt."""
        if (buffer := await fetch_object(tier, self._key(stored), self._context.copier)) is None:
            return False
        if not self.race.wants(stored):
            tier.stats.objects["late"] += 1
            buffer.release()
            return True
        scatter, settled = self._context.loop.change(self._scatter, tier, stored, buffer)
        await settled.wait()
        return scatter.exception() is None and scatter.result()

    def _scatter(self, tier: Tier, stored: Object, buffer: ChunkBuffer) -> tuple[Future[bool], asyncio.Event]:
        """Start copying an object into its blocks. The copy holds them, because the sequence may end at any moment."""
        blocks, settled = self.race.claim(stored), asyncio.Event()
        held = [block for block in blocks if block >= 0]
        self._context.pool.hold(held)

        def settle(scatter: Future[bool]) -> None:
            self._context.pool.release(held)
            self._settle(tier, stored, scatter)
            if not event_loop.is_closed():
                settled.set()

        event_loop, post = asyncio.get_running_loop(), self._context.loop.post
        scatter = self._context.copier.scatter(self._key(stored), blocks, buffer)
        scatter.add_done_callback(lambda done: post(partial(settle, done)))
        return scatter, settled

    def _settle(self, tier: Tier, stored: Object, scatter: Future[bool]) -> None:
        if scatter.exception() is not None:
            logger.error("A KV chunk could not be copied", exc_info=scatter.exception())
            self.race.settle(stored, None)
        elif not scatter.result():
            tier.stats.objects["corrupt"] += 1
            tier.distrust(self._key(stored))
            self.race.settle(stored, None)
        elif tokens := self.race.settle(stored, tier.name):
            tier.stats.objects["loaded"] += 1
            self._count_hit(tier, tokens)
            self._progressed_at = time.monotonic()
            self._context.on_loaded(self.race, tokens)


class ChunkLoad(Load[range]):
    """For a model with one cache group, which keeps every token."""

    race: Race

    def __init__(self, race: Race, keys: ObjectKeys, tiers: list[Tier], context: LoadContext) -> None:
        super().__init__(race, tiers, context)
        self._keys = keys
        # For each tier, by chunk: the objects that it may still supply. Until its lookup is answered, that is anything.
        size = context.grid.chunk_size
        anything = context.grid.chunks(race.span.start, race.span.stop + size - 1)
        self._candidates = {tier: {span.start // size: [span] for span in anything} for tier in tiers}
        for tier in tiers:
            self._start(tier, self._read(tier))

    def update_race(self, now: float) -> None:
        for tier, task in self._tasks.items():
            if task.done():  # checked here and not in the task's callback, which Ctrl-C can cut short
                self._candidates[tier].clear()
        self.race.update(self._offers_in, now)

    def _offers_in(self, chunk: int) -> Iterator[Offer]:
        for tier, candidates in self._candidates.items():
            yield from (Offer(span, tier in self._healthy) for span in candidates.get(chunk, ()))

    async def _read(self, tier: Tier) -> None:
        grid, look_up = self._context.grid, partial(tier.look_up, is_stale=lambda: self.race.is_over)
        parts = {self._context.layout.whole: tier.keeps_tails}
        (found,) = (await find_objects(self.race.span, self._keys, grid, look_up, parts)).values()
        if not found:
            return
        self._candidates[tier] = {
            chunk: list(spans) for chunk, spans in groupby(found, lambda span: span.start // grid.chunk_size)
        }
        self._context.loop.wake()
        await self._wait_for_nearer(tier)
        await self._fetch_all(tier, found[::-1])

    def _key(self, span: range) -> ObjectKey:
        return self._keys.of(span)

    def _done_with(self, tier: Tier, span: range, has_failed: bool) -> None:
        self._candidates[tier][span.start // self._context.grid.chunk_size].remove(span)

    def _count_hit(self, tier: Tier, tokens: int) -> None:
        tier.stats.hit_tokens += tokens


async def run_side_by_side(works: Iterable[Coroutine[None, None, None]]) -> None:
    """If Ctrl-C interrupts one of them, a task group or a plain `gather` would raise it a second time."""
    for result in await asyncio.gather(*works, return_exceptions=True):
        if isinstance(result, Exception):
            raise result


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
