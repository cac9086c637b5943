"""The chunks that wait to be written to one store. Each tier has its own queue, so a slow store delays no other.

The queue has no task or connection. Whoever calls `write_next` brings the store, and a chunk stays queued until it has
been written or dropped. So a writer may be cancelled at any point, and another can go on from there, even on another
event loop.
"""

import asyncio
import logging
from collections import OrderedDict

from asyncllm.connectors.store import PartialOutageError, Store, StoreError
from asyncllm.connectors.tiers.call_guard import CallGuard
from asyncllm.connectors.tiers.copier import ChunkCopy
from asyncllm.connectors.tiers.presence import PresenceCache

logger = logging.getLogger(__name__)

GIVE_UP_FAILURES = 6  # After this many failed writes in a row, the whole queue is dropped to free its memory.


class WriteQueue:
    def __init__(self, guard: CallGuard, presence: PresenceCache, max_bytes: int, budget: float) -> None:
        """`max_bytes` is the most that may wait at once, and `budget` the most bytes that are ever written."""
        self._guard, self._stats, self._chunk_bytes = guard, guard.stats, guard.chunk_bytes
        self._presence, self._max_bytes, self._budget = presence, max_bytes, budget
        self.pending: OrderedDict[bytes, ChunkCopy] = OrderedDict()
        self._failed_once: set[bytes] = set()

    @property
    def has_room(self) -> bool:
        budget_left = self._budget - self._stats.moved["write"]
        return self._stats.queued_bytes + self._chunk_bytes <= min(self._max_bytes, budget_left)

    def add(self, copy: ChunkCopy) -> None:
        self.pending[copy.key] = copy.retain()
        self._stats.queued_bytes += self._chunk_bytes

    async def write_next(self, store: Store) -> None:
        """Write the first chunk, unless the store has it. If that fails, it gets one more try from the queue's end."""
        key, copy = next(iter(self.pending.items()))
        call, breaker = self._guard.call, self._stats.writes
        try:
            if key in self._presence.unreadable or not (await call("lookup", breaker, store.contains([key])))[0]:
                await call("put", breaker, store.put(key, await copy.value()))
                self._count_put()
        except PartialOutageError:
            self._stats.chunks["dropped"] += 1
        except StoreError:
            if breaker.failures >= GIVE_UP_FAILURES:
                self.drop_all()
                return
            if key not in self._failed_once:
                self._failed_once.add(key)
                self.pending.move_to_end(key)
                return
            self._stats.chunks["dropped"] += 1
        except Exception:
            logger.exception("A KV chunk could not be copied")
            self._stats.chunks["dropped"] += 1
        else:
            self._presence.unreadable.discard(key)
            self._presence.present.add(key)
        self._remove(key)

    async def write_all(self, store: Store, timeout: float) -> None:
        """For a shutdown: it does not wait for an open breaker. What is not written in time stays queued."""
        try:
            async with asyncio.timeout(timeout):
                while self.pending:
                    await self.write_next(store)
        except TimeoutError:
            name = self._stats.name
            logger.warning("%d KV chunks had not reached %s at the shutdown deadline", len(self.pending), name)

    def drop_all(self) -> None:
        self._stats.chunks["dropped"] += len(self.pending)
        for key in list(self.pending):
            self._remove(key)

    def _count_put(self) -> None:
        stats = self._stats
        stats.chunks["stored"] += 1
        stats.moved["write"] += self._chunk_bytes
        if stats.moved["write"] + self._chunk_bytes > self._budget:
            logger.warning("%s has had its write budget of %d bytes, so it is only read now", stats.name, self._budget)

    def _remove(self, key: bytes) -> None:
        self.pending.pop(key).release()
        self._failed_once.discard(key)
        self._stats.queued_bytes -= self._chunk_bytes
