"""Tells a store about the hits in the local cache, which it would otherwise never see.

A store evicts what it has not served for the longest time. The most used prompt is always served locally, so it would
be the first to go. So after every local hit, that prompt's objects are touched, and those that are gone are written
again. No hit is skipped, because we can't know how soon a store evicts. To keep this cheap, hits are merged while they
wait, and each round of touches is followed by a pause in proportion to the time that it took.
"""

import math
import time
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from asyncllm.connectors.objects import ObjectKey, ObjectStore
from asyncllm.connectors.store import StoreError
from asyncllm.connectors.tiers.call_guard import CallGuard
from asyncllm.connectors.tiers.presence import PresenceCache
from asyncllm.connectors.tiers.write_queue import WriteQueue

PAUSE_FACTOR = 19  # so that touches keep a store busy for a twentieth of the time
LONGEST_PAUSE_SECONDS = 1.0
BATCH = 64  # the most refreshes in one call
MAX_WAITING = 2**14  # Beyond this many, the oldest refresh is forgotten.


class Refresh(NamedTuple):
    """A part of a local hit: one chunk, or the blocks behind the last."""

    keys: Sequence[ObjectKey]  # of each object that may hold some of it; the last key stands for the refresh
    restore: Callable[[], None]  # queues what the presence cache, just updated, shows to be missing


class _Waiting(NamedTuple):
    refresh: Refresh
    # How many writes had ever been queued at the time of the hit. Those that reach the store after the touch make the
    # hit look older than it is, so the touch is repeated until they are all done.
    earlier_writes: int


class RefreshQueue:
    def __init__(self, guard: CallGuard, presence: PresenceCache, writes: WriteQueue) -> None:
        self._guard, self._stats, self._presence, self._writes = guard, guard.stats, presence, writes
        self._waiting: dict[ObjectKey, _Waiting] = {}  # oldest first
        self._paused_until = 0.0
        self.rounds = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, key: bytes) -> bool:
        return any(key in waiting.refresh.keys for waiting in self._waiting.values())

    @property
    def due_at(self) -> float:
        return self._paused_until if self._waiting else math.inf

    @property
    def last_round_due(self) -> int:
        """When `rounds` has reached this, all that is waiting now has had its turn. One round may be under way."""
        return self.rounds + 1 + math.ceil(len(self._waiting) / BATCH)

    def add(self, refresh: Refresh) -> None:
        self._add(_Waiting(refresh, self._writes.added))
        # A store that is failing takes almost none, so they would pile up for as long as it is down.
        most = BATCH if self._stats.writes.is_tripped else MAX_WAITING
        while len(self._waiting) > most:
            self._remove(next(iter(self._waiting)))

    async def refresh_next(self, store: ObjectStore) -> None:
        """A refresh that fails is not tried again, since the prompt's next local hit brings a new one."""
        batch, began, finished = dict(islice(self._waiting.items(), BATCH)), time.monotonic(), self._writes.finished
        keys = [*dict.fromkeys(key for waiting in batch.values() for key in waiting.refresh.keys)]
        try:
            found = await self._guard.call("lookup", self._stats.writes, store.touch(keys), len(keys))
        except StoreError:
            found = None
        if found is not None:
            self._presence.record(keys, found)
        for name, touched in batch.items():
            if (latest := self._waiting.get(name)) is None:  # It was erased meanwhile.
                continue
            self._remove(name)
            if found is not None:
                latest.refresh.restore()
            if latest is not touched or (found is not None and finished < touched.earlier_writes):
                self._add(latest)
        self.rounds += 1
        now = time.monotonic()
        self._paused_until = now + min(PAUSE_FACTOR * (now - began), LONGEST_PAUSE_SECONDS)

    def discard(self, is_unwanted: Callable[[ObjectKey], bool]) -> None:
        for name in [*filter(is_unwanted, self._waiting)]:
            self._remove(name)

    def drop_all(self) -> None:
        for name in list(self._waiting):
            self._remove(name)

    def _add(self, waiting: _Waiting) -> None:
        """One that is already waiting keeps its place, or the hottest prompt would never get to the front."""
        if (name := waiting.refresh.keys[-1]) not in self._waiting:
            self._stats.backlog_bytes += name.size
        self._waiting[name] = waiting

    def _remove(self, name: ObjectKey) -> None:
        if self._waiting.pop(name, None):
            self._stats.backlog_bytes -= name.size
