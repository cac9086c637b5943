"""Tells a store about the hits in the local cache, which it would otherwise never see.

A store evicts what it has not served for the longest time. The most used prompt is always served locally, so it would
be the first to go. So after every local hit, that prompt's objects are touched, and those that are gone are written
again. No hit is skipped, because we can't know how soon a store evicts. To keep this cheap, hits are merged while they
wait, and each round of touches is followed by a pause in proportion to the time that it took.
"""

import math
import time
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import NamedTuple

from asyncllm.connectors.objects import ObjectKey, ObjectStore
from asyncllm.connectors.store import StoreError
from asyncllm.connectors.tiers.call_guard import CallGuard
from asyncllm.connectors.tiers.presence import PresenceCache
from asyncllm.connectors.tiers.write_queue import WriteQueue

PAUSE_FACTOR = 19  # so that touches keep a store busy for at most a twentieth of the time
LONGEST_PAUSE_SECONDS = 1.0
BATCH = 256  # the most refreshes in one call
MAX_WAITING = 2**14  # Beyond this many, the oldest refresh is forgotten.


class Refresh(NamedTuple):
    """A part of a local hit: one chunk, or the blocks behind the last."""

    keys: Sequence[ObjectKey]  # of each object that may hold some of it; the last key stands for the refresh
    restore: Callable[[], None]  # queues what the presence cache, just updated, shows to be missing


class _Waiting(NamedTuple):
    refresh: Refresh
    # The writes that were queued before the hit make it look older than it is. So it is repeated until they are done,
    # which is when the write queue has finished this many.
    repeat_until: int


class RefreshQueue:
    def __init__(self, guard: CallGuard, presence: PresenceCache, writes: WriteQueue) -> None:
        self._guard, self._stats, self._presence, self._writes = guard, guard.stats, presence, writes
        self._waiting: dict[ObjectKey, _Waiting] = {}  # oldest first
        self._paused_until = 0.0

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, key: bytes) -> bool:
        return any(key in waiting.refresh.keys for waiting in self._waiting.values())

    @property
    def due_at(self) -> float:
        return self._paused_until if self._waiting else math.inf

    def add(self, refresh: Refresh) -> None:
        self._add(_Waiting(refresh, self._writes.added))
        if len(self._waiting) > MAX_WAITING:
            self._remove(next(iter(self._waiting)))

    async def refresh_next(self, store: ObjectStore) -> None:
        """A refresh that fails is not tried again, since the prompt's next local hit brings a new one."""
        batch, began, finished = dict(islice(self._waiting.items(), BATCH)), time.monotonic(), self._writes.finished
        keys = [*dict.fromkeys(key for waiting in batch.values() for key in waiting.refresh.keys)]
        try:
            found = await self._guard.call("lookup", self._stats.writes, store.touch(keys))
        except StoreError:
            found = None
        if found is not None:
            self._presence.record(keys, found)
        for name, waiting in batch.items():
            if found is not None and name in self._waiting:  # unless it was erased meanwhile
                waiting.refresh.restore()
            if self._waiting.get(name) is waiting:  # unless a later hit has replaced it
                self._remove(name)
                if found is not None and finished < waiting.repeat_until:
                    self._add(waiting)
        now = time.monotonic()
        self._paused_until = now + min(PAUSE_FACTOR * (now - began), LONGEST_PAUSE_SECONDS)

    def discard(self, tenants: Collection[str]) -> None:
        for name in [name for name in self._waiting if name.label and name.label.tenant in tenants]:
            self._remove(name)

    def drop_all(self) -> None:
        for name in list(self._waiting):
            self._remove(name)

    def _add(self, waiting: _Waiting) -> None:
        self._remove(name := waiting.refresh.keys[-1])
        self._waiting[name] = waiting
        self._stats.backlog_bytes += name.size

    def _remove(self, name: ObjectKey) -> None:
        if self._waiting.pop(name, None):
            self._stats.backlog_bytes -= name.size
