"""The objects that wait to be written to one store. Each tier has its own queue, so a slow store delays no other.

An object is copied out of its KV blocks as it joins the queue, so that the blocks can be reused. Copies take memory,
so the queue has a limit. What does not fit waits in the backlog, uncopied, and is lost only if its blocks are reused
before there is room.

The queue has no task or connection. Whoever calls `write_next` brings the store, and an object stays queued until it
has been written or dropped. So a writer may be cancelled at any point, and another can go on from there, even on
another event loop.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from itertools import accumulate, islice
from typing import Protocol

from asyncllm.connectors.objects import ObjectKey, ObjectStore
from asyncllm.connectors.store import PartialOutageError, StoreError
from asyncllm.connectors.tiers.call_guard import CallGuard
from asyncllm.connectors.tiers.copier import ChunkCopy
from asyncllm.connectors.tiers.presence import PresenceCache

logger = logging.getLogger(__name__)

GIVE_UP_FAILURES = 6  # After this many failed writes in a row, the whole queue is dropped to free its memory.
LOOKUP_BATCH = 64  # One lookup asks whether the store already has this many of the queued objects.
PARALLEL_PUTS = 4  # Tails are written this many at a time, as a small put is mostly a wait for the store's reply.
FIRST_SWEEP = 1024  # The backlog is cleared of lost objects when it has this many, and each time it has doubled since.


class CachedObject(Protocol):
    """An object whose KV was in the engine's blocks when it was offered."""

    @property
    def key(self) -> ObjectKey: ...

    @property
    def is_lost(self) -> bool:
        """Whether its blocks have been reused."""

    def copy(self) -> ChunkCopy | None:
        """Start to copy it, unless it is lost."""


class WriteQueue:
    def __init__(self, guard: CallGuard, presence: PresenceCache, max_bytes: int, budget: float) -> None:
        """`max_bytes` is the most that the copies may take at once, and `budget` the most that is ever written."""
        self._guard, self._stats = guard, guard.stats
        self._presence, self._max_bytes, self._budget = presence, max_bytes, budget
        self._copies: OrderedDict[ObjectKey, ChunkCopy] = OrderedDict()
        self._backlog: OrderedDict[ObjectKey, CachedObject] = OrderedDict()
        self._absent: set[bytes] = set()  # the copies that a lookup has shown the store to lack
        self._failed_once: set[bytes] = set()
        self._writing: list[ObjectKey] = []
        self._sweep_at = FIRST_SWEEP
        self._has_spent_budget = False
        self.added = 0  # how many objects have ever joined it

    def __len__(self) -> int:
        return len(self._copies) + len(self._backlog)

    def __contains__(self, key: bytes) -> bool:
        return key in self._copies or key in self._backlog

    @property
    def finished(self) -> int:
        """How many objects have ever left it, written or not."""
        return self.added - len(self)

    def add(self, cached: CachedObject) -> None:
        """If its key is in the backlog already, it takes that one's place, whose blocks may be gone by now."""
        if cached.key in self._copies:
            return
        if cached.key not in self._backlog:
            self._stats.backlog_bytes += cached.key.size
            self.added += 1
        self._backlog[cached.key] = cached
        self._copy_backlog()
        if len(self._backlog) >= self._sweep_at:
            self._drop([key for key, waiting in self._backlog.items() if waiting.is_lost])
            self._sweep_at = max(2 * len(self._backlog), FIRST_SWEEP)

    async def write_next(self, store: ObjectStore) -> None:
        """Write the first chunk or the first few tails, except those that the store has."""
        self._copy_backlog()
        # Together they are no larger than a chunk, since they may wait for each other under a chunk's deadline.
        first = [*islice(self._copies, PARALLEL_PUTS)]
        count = sum(total <= self._guard.chunk_bytes for total in accumulate(key.size for key in first))
        self._writing = keys = first[: max(count, 1)]
        try:
            if any(key not in self._absent and key not in self._presence.unreadable for key in keys):
                await self._skip_stored(store)
        except StoreError as error:
            self._fail(keys[0], error)
        else:
            wanted = [key for key in keys if key in self._copies]
            totals = accumulate(key.size for key in wanted)
            writes = [
                self._write(key, store) for key, size in zip(wanted, totals, strict=True) if self._fits(key, size)
            ]
            await asyncio.gather(*writes, return_exceptions=True)  # which waits for all, even if it is cancelled
        self._writing = []
        self._copy_backlog()

    def discard(self, is_unwanted: Callable[[ObjectKey], bool]) -> list[ObjectKey]:
        """Forget these objects. Those whose write has already begun stay, and are returned."""
        unwanted = [*filter(is_unwanted, (*self._copies, *self._backlog))]
        for key in unwanted:
            if key not in self._writing:
                self._remove(key)
        return [key for key in unwanted if key in self._writing]

    def drop_all(self) -> None:
        self._drop([*self._copies, *self._backlog])

    async def _skip_stored(self, store: ObjectStore) -> None:
        unknown = [*islice((key for key in self._copies if key not in self._absent), LOOKUP_BATCH)]
        found = await self._guard.call("lookup", self._stats.writes, store.touch(unknown), len(unknown))
        self._presence.record(unknown, found)
        for key, present in zip(unknown, found, strict=True):
            if present and key not in self._presence.unreadable:
                self._remove(key)
            elif key in self._copies:
                self._absent.add(key)

    async def _write(self, key: ObjectKey, store: ObjectStore) -> None:
        try:
            await self._guard.call("put", self._stats.writes, store.put(key, await self._copies[key].value()))
        except Exception as error:
            self._fail(key, error)
        else:
            self._stats.objects["stored"] += 1
            self._stats.moved["write"] += key.size
            self._presence.unreadable.discard(key)
            self._presence.present.add(key)
            self._remove(key)

    def _fail(self, key: ObjectKey, error: Exception) -> None:
        """After a store's first error, an object gets one more try from the queue's end."""
        if key not in self._copies:
            return
        if not isinstance(error, StoreError):
            logger.error("A KV chunk could not be copied", exc_info=error)
            self._drop([key])
        elif isinstance(error, PartialOutageError):
            self._drop([key])
        elif self._stats.writes.failures >= GIVE_UP_FAILURES:  # The puts beside this one still need their buffers.
            self._drop([key, *(other for other in (*self._copies, *self._backlog) if other not in self._writing)])
        elif key in self._failed_once:
            self._drop([key])
        else:
            self._failed_once.add(key)
            self._copies.move_to_end(key)

    def _copy_backlog(self) -> None:
        while self._backlog:
            key, cached = next(iter(self._backlog.items()))
            if self._copies and self._stats.queued_bytes + key.size > self._max_bytes:
                return
            if not self._fits(key, key.size):
                continue
            if (copy := cached.copy()) is None:
                self._drop([key])
                continue
            self._remove(key)
            self._copies[key] = copy.retain()
            self._stats.queued_bytes += key.size

    def _fits(self, key: ObjectKey, size: int) -> bool:
        """Whether the budget allows `size` more bytes. If not, the object is dropped."""
        if self._stats.moved["write"] + size <= self._budget:
            return True
        if not self._has_spent_budget:
            self._has_spent_budget, name = True, self._stats.name
            logger.warning("%s has had its write budget of %d bytes, so it is only read now", name, self._budget)
        self._drop([key])
        return False

    def _drop(self, keys: list[ObjectKey]) -> None:
        self._stats.objects["dropped"] += len(keys)
        for key in keys:
            self._remove(key)

    def _remove(self, key: ObjectKey) -> None:
        if self._backlog.pop(key, None):
            self._stats.backlog_bytes -= key.size
        if copy := self._copies.pop(key, None):
            self._stats.queued_bytes -= key.size
            copy.release()
        self._absent.discard(key)
        self._failed_once.discard(key)
