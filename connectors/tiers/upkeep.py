"""A tier's work in the background, one call at a time: it refreshes, writes, and measures the store's size."""

import asyncio
import logging
import time
from contextlib import suppress

from asyncllm.connectors.objects import ObjectStore
from asyncllm.connectors.tiers.call_guard import CallGuard
from asyncllm.connectors.tiers.refresh_queue import RefreshQueue
from asyncllm.connectors.tiers.write_queue import WriteQueue

logger = logging.getLogger(__name__)

MEASURE_SECONDS = 10.0  # between two measurements of the store's size, which other processes change too
MEASURE_SOON_SECONDS = 0.25  # the same, when we have changed it


class Upkeep:
    def __init__(self, guard: CallGuard, writes: WriteQueue, refreshes: RefreshQueue) -> None:
        self._guard, self._stats, self._writes, self._refreshes = guard, guard.stats, writes, refreshes
        self._measured_at = time.monotonic()
        self._measure_after = MEASURE_SECONDS

    @property
    def has_work(self) -> bool:
        return bool(self._writes or self._refreshes)

    async def run(self, store: ObjectStore, has_work: asyncio.Event, progressed: asyncio.Event) -> None:
        """It never returns. Set `has_work` after adding to a queue. It sets `progressed` when it has taken from one."""
        while True:
            has_work.clear()
            now, measure_at = time.monotonic(), self._measured_at + self._measure_after
            if now >= measure_at:
                await self.measure(store)
            elif self._writes or now >= self._refreshes.due_at:
                await asyncio.sleep(self._stats.writes.wait_seconds)
                if time.monotonic() >= self._refreshes.due_at:
                    await self._refreshes.refresh_next(store)
                await self._write_next(store)
                progressed.set()
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(measure_at, self._refreshes.due_at) - now):
                        await has_work.wait()

    async def finish(self, store: ObjectStore, timeout: float) -> None:
        """For a shutdown: it waits for no pause or open breaker. What is not written in time stays queued."""
        try:
            async with asyncio.timeout(timeout):
                while self.has_work:
                    await (self._write_next(store) if self._writes else self._refreshes.refresh_next(store))
        except TimeoutError:
            if count := len(self._writes):
                logger.warning("%d KV objects had not reached %s at the shutdown deadline", count, self._stats.name)

    async def measure(self, store: ObjectStore) -> None:
        """It only feeds a gauge, so a failure is not counted against the store."""
        self._measured_at, self._measure_after, used = time.monotonic(), MEASURE_SECONDS, None
        with suppress(Exception):
            async with asyncio.timeout(self._guard.call_seconds):
                used = await store.used_bytes()
        self._stats.used_bytes = used

    async def _write_next(self, store: ObjectStore) -> None:
        if self._writes:
            await self._writes.write_next(store)
            self._measure_after = MEASURE_SOON_SECONDS
