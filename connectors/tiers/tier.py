"""One store as an engine uses it. No call raises: whatever the store does, the cost is a miss or a dropped chunk.

A tier outlives event loops, because a program may call `asyncio.run` many times on one engine. `_LoopState` holds
what belongs to one loop: the open store and the task that writes to it. That is made at the first use on each loop,
and made again if it gets stuck. The write queue, the breakers and the counts carry over.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from asyncllm.connectors.store import Store, StoreError
from asyncllm.connectors.tiers.breaker import BACK_OFF_SECONDS, CircuitBreaker
from asyncllm.connectors.tiers.call_guard import CallGuard, TierStats
from asyncllm.connectors.tiers.copier import ChunkCopy
from asyncllm.connectors.tiers.presence import PresenceCache
from asyncllm.connectors.tiers.write_queue import WriteQueue

FLUSH_SECONDS = 5.0  # how long queued chunks get to be written at shutdown, or when the event loop ends
CLOSE_SECONDS = 0.5  # how long a store gets to close its connections


class TierLimits(NamedTuple):
    call_seconds: float = 2.0  # the deadline of a call; a get or a put is given more time for its bytes
    parallel_calls: int = 4  # how many lookups may be in flight, and how many gets
    presence_ttl_seconds: float = 60.0  # how long a chunk that was seen in the store is assumed to be still there
    # The write queue takes this many bytes or this many chunks, whichever is more.
    queue_bytes: int = 256 * 2**20
    queue_chunks: int = 32
    stuck_seconds: float = 30.0  # The tier reconnects if work waits this much longer than a call's deadline.
    back_off_seconds: tuple[float, float] = BACK_OFF_SECONDS


class _LazyStore:
    """Makes the store during its first call, so that a plug-in's constructor that raises counts as a failed call."""

    def __init__(self, open_store: Callable[[], Store]) -> None:
        self._open_store = open_store
        self._store: Store | None = None
        self._closed = False

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return await self._opened().contains(keys)

    async def get(self, key: bytes, into: memoryview) -> bool:
        return await self._opened().get(key, into)

    async def put(self, key: bytes, value: memoryview) -> None:
        await self._opened().put(key, value)

    async def aclose(self) -> None:
        self._closed = True
        if self._store is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_SECONDS):
                    await self._store.aclose()

    def _opened(self) -> Store:
        if self._closed:
            raise StoreError("the store is closed")
        if self._store is None:
            self._store = self._open_store()
        return self._store


class _LoopState(NamedTuple):
    store: Store
    lookups: asyncio.Semaphore
    gets: asyncio.Semaphore
    has_work: asyncio.Event  # wakes the writer
    wrote: asyncio.Event  # wakes the callers of `until_written`
    writer: asyncio.Task[None]  # It closes the store as it ends, so a loop that cancels its tasks leaves no socket.

    @property
    def is_live(self) -> bool:
        return not self.writer.done() and not self.writer.get_loop().is_closed()


class Tier:
    def __init__(
        self,
        name: str,
        open_store: Callable[[], Store],
        chunk_bytes: int,
        budget: int | None,
        limits: TierLimits,
        time_call: Callable[[str, float], None],
    ) -> None:
        """`budget` is the most bytes that it ever writes. `time_call` is told each answered call's kind and time."""
        self.name, self.limits, self._open_store = name, limits, open_store
        self.stats = TierStats(name, CircuitBreaker(limits.back_off_seconds), CircuitBreaker(limits.back_off_seconds))
        self._presence = PresenceCache(limits.presence_ttl_seconds)
        # A store that has failed may come back empty, so a failure clears what we know of its contents.
        self._guard = CallGuard(self.stats, chunk_bytes, limits.call_seconds, time_call, self._presence.present.clear)
        queue_bytes = max(limits.queue_bytes, limits.queue_chunks * chunk_bytes)
        self._queue = WriteQueue(self._guard, self._presence, queue_bytes, math.inf if budget is None else budget)
        self._state: _LoopState | None = None
        self.is_closed = False

    # Reading

    async def look_up(
        self, keys: Sequence[bytes], *, insist: bool = False, is_stale: Callable[[], bool] = lambda: False
    ) -> list[bool] | None:
        """Which of the keys the store has, or None if the lookup failed or was skipped.

        It is skipped while the breaker is open, unless the caller insists. It is also skipped if it had to wait behind
        other lookups, and `is_stale()` then says that the caller no longer needs the answer.
        """
        if self.is_closed:
            return None
        state = self._loop_state()
        had_to_wait = state.lookups.locked()
        async with state.lookups:
            if (self.stats.reads.wait_seconds and not insist) or (had_to_wait and is_stale()):
                return None
            try:
                found = await self._guard.call("lookup", self.stats.reads, state.store.contains(keys))
            except StoreError:
                return None
        for key, present in zip(keys, found, strict=True):
            (self._presence.present.add if present else self._presence.present.discard)(key)
        return found

    def get_permit(self) -> asyncio.Semaphore:
        """A load holds this during a `get` and until it is done with the buffer. That bounds all loads' memory."""
        return self._loop_state().gets

    async def get(self, key: bytes, into: memoryview) -> bool:
        if self.is_closed:
            return False
        try:
            if await self._guard.call("get", self.stats.reads, self._loop_state().store.get(key, into)):
                self.stats.moved["read"] += self._guard.chunk_bytes
                return True
            self.stats.chunks["missing"] += 1
        except StoreError:
            pass
        self.distrust(key)
        return False

    def distrust(self, key: bytes) -> None:
        """Record that the chunk could not be read, so that its next save overwrites whatever the store has."""
        self._presence.unreadable.add(key)

    def distrusts(self, key: bytes) -> bool:
        return key in self._presence.unreadable

    # Writing

    def needs(self, key: bytes) -> bool:
        """Whether the chunk should be enqueued: it is neither queued already nor known to be in the store."""
        return key not in self._queue.pending and (key not in self._presence.present or self.distrusts(key))

    @property
    def has_room(self) -> bool:
        return self._queue.has_room

    def enqueue(self, copy: ChunkCopy) -> None:
        state = self._loop_state()
        self._queue.add(copy)
        state.has_work.set()

    def ensure_writer(self) -> None:
        """Replace the writer if it is stuck or its loop has ended. `enqueue` does that too, but not on a full queue."""
        if self._queue.pending and not self.is_closed:
            self._loop_state()

    async def until_written(self, keys: Sequence[bytes]) -> None:
        """Wait until none of the keys is queued. Each has then been either written or dropped."""
        for key in keys:
            while key in self._queue.pending and not self.is_closed:
                wrote = self._loop_state().wrote
                wrote.clear()
                await wrote.wait()

    # Life cycle

    def close(self) -> list[asyncio.Task[None]]:
        """Stop the writer, and leave the queue for `flush`. Returns the task that is closing the store, if any."""
        self.is_closed = True
        return self._cancel_writer()

    def replace_store(self, open_store: Callable[[], Store]) -> None:
        self._cancel_writer()
        self._open_store, self._state = open_store, None
        self._presence.present.clear()
        self._queue.drop_all()

    async def flush(self, timeout: float) -> None:
        """Write what is queued for up to `timeout` seconds, and drop the rest. Call it after `close`, on any loop."""
        try:
            async with contextlib.aclosing(_LazyStore(self._open_store)) as store:
                await self._queue.write_all(store, timeout)
        finally:
            self._queue.drop_all()

    def _cancel_writer(self) -> list[asyncio.Task[None]]:
        if self._state is None or not self._state.is_live:
            return []
        self._state.writer.cancel()
        return [self._state.writer]

    def _is_stuck(self, state: _LoopState) -> bool:
        """Ctrl-C inside asyncio's own code can lose a task's wake-up or a semaphore's permit, and nothing tells us."""
        waiting = {"write": bool(self._queue.pending), "get": state.gets.locked(), "lookup": state.lookups.locked()}
        return self._guard.stalled_seconds(waiting) > self.limits.stuck_seconds

    def _loop_state(self) -> _LoopState:
        if self._state is not None and self._state.is_live and self._is_stuck(self._state):
            self._cancel_writer()
            self._state.wrote.set()
            self._state = None
        if self._state is None or not self._state.is_live:
            self._guard.reset_stall()
            store, has_work, wrote = _LazyStore(self._open_store), asyncio.Event(), asyncio.Event()
            writer = asyncio.create_task(self._run_writer(store, has_work, wrote), name="asyncllm-store")
            writer.add_done_callback(lambda _: wrote.set())
            # Ctrl-C may end the task. The loop's caller has had that exception, so asyncio need not log it again.
            writer.add_done_callback(lambda done: done.cancelled() or done.exception())
            lookups, gets = (asyncio.Semaphore(self.limits.parallel_calls) for _ in range(2))
            self._state = _LoopState(store, lookups, gets, has_work, wrote, writer)
        return self._state

    async def _run_writer(self, store: Store, has_work: asyncio.Event, wrote: asyncio.Event) -> None:
        async with contextlib.aclosing(store):
            try:
                while True:
                    while self._queue.pending:
                        await asyncio.sleep(self.stats.writes.wait_seconds)
                        await self._queue.write_next(store)
                        wrote.set()
                    has_work.clear()
                    await has_work.wait()
            except asyncio.CancelledError:
                if not self.is_closed and self._state and self._state.store is store:
                    # The tier did not cancel this task, so the loop is ending. A program that never closes its engine
                    # has no later chance to save its chunks.
                    await self._queue.write_all(store, FLUSH_SECONDS)
                raise
