"""One store as an engine uses it. No call raises: whatever the store does, the cost is a miss or a dropped object.

A tier outlives event loops, because a program may call `asyncio.run` many times on one engine. `_LoopState` holds
what belongs to one loop: the open store and the task that writes to it. That is made at the first use on each loop,
and made again if it gets stuck. The queues, the breakers and the counts carry over. Only its own loop can close a
store, so none is opened on a loop that is ending.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from asyncllm.connectors.objects import ObjectKey, ObjectStore, StoreSource
from asyncllm.connectors.store import StoreError
from asyncllm.connectors.tiers.breaker import BACK_OFF_SECONDS, CircuitBreaker
from asyncllm.connectors.tiers.call_guard import CallGuard, TierStats, safe_cause
from asyncllm.connectors.tiers.lazy_store import LazyStore
from asyncllm.connectors.tiers.lookup_batcher import IsStale, LookupBatcher
from asyncllm.connectors.tiers.loop_end import LoopEnd
from asyncllm.connectors.tiers.presence import PresenceCache
from asyncllm.connectors.tiers.refresh_queue import Refresh, RefreshQueue
from asyncllm.connectors.tiers.upkeep import Upkeep
from asyncllm.connectors.tiers.write_queue import CachedObject, WriteQueue

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 5.0  # how long queued objects get to be written at shutdown, or when the event loop ends


class TierLimits(NamedTuple):
    call_seconds: float = 2.0  # the deadline of a call; a get or a put is given more time for its bytes
    parallel_calls: int = 4  # how many lookups may be in flight, and how many gets
    presence_ttl_seconds: float = 60.0  # how long a chunk that was seen in the store is assumed to be still there
    # The write queue takes this many bytes or this many chunks, whichever is more.
    queue_bytes: int = 256 * 2**20
    queue_chunks: int = 32
    stuck_seconds: float = 30.0  # The tier reconnects if work waits this much longer than a call's deadline.
    connect_seconds: float = 3.0  # how long the engine's start waits for the store to answer
    erase_seconds: float = 120.0  # the deadline for erasing a tenant, which may take a scan of the whole store
    back_off_seconds: tuple[float, float] = BACK_OFF_SECONDS


class _LoopState(NamedTuple):
    store: ObjectStore
    batcher: LookupBatcher
    lookups: asyncio.Semaphore
    gets: asyncio.Semaphore
    has_work: asyncio.Event  # wakes the writer
    progressed: asyncio.Event  # wakes the callers of `until_written`
    writer: asyncio.Task[None]  # It closes the store as it ends, so a loop that cancels its tasks leaves no socket.

    @property
    def is_live(self) -> bool:
        return not self.writer.done() and not self.writer.get_loop().is_closed()


class Tier:
    def __init__(
        self,
        name: str,
        source: StoreSource,
        chunk_bytes: int,
        budget: int | None,
        limits: TierLimits,
        time_call: Callable[[str, float], None],
    ) -> None:
        """`budget` is the most bytes that it ever writes. `time_call` is told each answered call's kind and time."""
        self.name, self.limits, self._source = name, limits, source
        self.stats = TierStats(name, CircuitBreaker(limits.back_off_seconds), CircuitBreaker(limits.back_off_seconds))
        self._presence = PresenceCache(limits.presence_ttl_seconds)
        # A store that has failed may come back empty, so a failure clears what we know of its contents.
        self._guard = CallGuard(self.stats, chunk_bytes, limits.call_seconds, time_call, self._presence.present.clear)
        queue_bytes = max(limits.queue_bytes, limits.queue_chunks * chunk_bytes)
        self._queue = WriteQueue(self._guard, self._presence, queue_bytes, math.inf if budget is None else budget)
        self._refreshes = RefreshQueue(self._guard, self._presence, self._queue)
        self._upkeep = Upkeep(self._guard, self._queue, self._refreshes)
        self._state: _LoopState | None = None
        self._loop_end: LoopEnd | None = None
        self.is_closed = False
        self.keeps_tails = self._can_erase = False  # until `connect` has seen what kind of store it is

    async def connect(self, sample_keys: Sequence[bytes] = ()) -> tuple[bool, str]:
        """Whether the store answers, and how it is reached or why not. Call it once, before all else, on any loop.

        LMCache registers each size of object at its first use, which is too slow for a load. So `sample_keys`, which
        have the sizes that a store can't know of, are looked up now.
        """
        async with contextlib.aclosing(LazyStore(self._source.open)) as store:
            try:
                self.keeps_tails, self._can_erase = store.opened().keeps_tails, store.opened().can_erase
                async with asyncio.timeout(self.limits.connect_seconds):
                    mode = await store.connect()
                    if sample_keys and self.keeps_tails:
                        await store.contains(sample_keys)
            except TimeoutError:
                return False, f"it did not answer within {self.limits.connect_seconds:g} s"
            except Exception as error:
                return False, safe_cause(error)
            await self._upkeep.measure(store)
        return True, mode

    # Reading

    async def look_up(
        self, keys: Sequence[bytes], *, insist: bool = False, is_stale: IsStale = lambda: False
    ) -> list[bool] | None:
        """Which of the keys the store has, or None if the lookup failed or was skipped. It counts as a use of them.

        It is skipped while the breaker is open, unless the caller insists. It is also skipped if it had to wait behind
        other lookups, and `is_stale()` then says that the caller no longer needs the answer.
        """
        if insist or self._is_off:
            return await self._look_up_now(keys, is_stale, insist=insist)
        return await self._loop_state().batcher.look_up(keys, is_stale)

    async def _look_up_now(
        self, keys: Sequence[bytes], is_stale: IsStale, *, insist: bool = False
    ) -> list[bool] | None:
        if self._is_off:
            return None
        state = self._loop_state()
        had_to_wait = state.lookups.locked()
        async with state.lookups:
            if (self.stats.reads.wait_seconds and not insist) or (had_to_wait and is_stale()):
                return None
            try:
                found = await self._guard.call("lookup", self.stats.reads, state.store.touch(keys), len(keys))
            except StoreError:
                return None
        self._presence.record(keys, found)
        return found

    def get_permit(self) -> asyncio.Semaphore:
        """A load holds this during a `get` and until it is done with the buffer. That bounds all loads' memory."""
        return asyncio.Semaphore() if self._is_off else self._loop_state().gets

    async def get(self, key: ObjectKey, into: memoryview) -> bool:
        if self._is_off:
            return False
        try:
            if await self._guard.call("get", self.stats.reads, self._loop_state().store.get(key, into)):
                self.stats.moved["read"] += key.size
                return True
            self.stats.objects["missing"] += 1
        except StoreError:
            pass
        self.distrust(key)
        return False

    def distrust(self, key: bytes) -> None:
        """Record that the object could not be read, so that its next save overwrites whatever the store has."""
        self._presence.unreadable.add(key)

    def distrusts(self, key: bytes) -> bool:
        return key in self._presence.unreadable

    # Writing

    def is_known_stored(self, key: bytes) -> bool:
        """Whether the object is known to be in the store and sound."""
        return self._presence.is_sound(key)

    def is_queued(self, key: bytes) -> bool:
        return key in self._queue

    def ensure_writer(self) -> None:
        """Start the task that works through the queues, or replace it if it is stuck or its loop has ended."""
        if not self._is_off:
            self._loop_state()

    def write(self, cached: CachedObject) -> None:
        self._queue.add(cached)
        self._wake_writer()

    def refresh(self, refresh: Refresh) -> None:
        self._refreshes.add(refresh)
        self._wake_writer()

    async def until_written(self, keys: Sequence[bytes]) -> None:
        """Wait until each of the keys that is queued now has been written, found in the store, or dropped."""
        refreshed_by = self._refreshes.last_round_due  # A hot key is queued for another refresh again and again.
        for key in keys:
            while key in self._queue or (self._refreshes.rounds < refreshed_by and key in self._refreshes):
                if self._is_off:
                    return
                progressed = self._loop_state().progressed
                progressed.clear()
                await progressed.wait()

    # Erasing

    def discard(self, is_unwanted: Callable[[ObjectKey], bool]) -> list[ObjectKey]:
        """Take these objects out of the queues. Returns the keys whose write has already begun."""
        self._refreshes.discard(is_unwanted)
        return self._queue.discard(is_unwanted)

    async def erase(self, tenants: Collection[str], being_written: Sequence[bytes]) -> bool:
        """Whether these tenants' objects are surely gone. `being_written` is what `discard` has returned."""
        if not self._can_erase:
            return False
        try:
            async with asyncio.timeout(self.limits.erase_seconds):
                await self.until_written(being_written)
                if self._is_off:
                    return False
                store = self._loop_state().store
                unlabelled = await store.erase(tenants)
        except Exception as error:
            logger.warning("A tenant could not be erased from %s: %r", self.name, safe_cause(error))
            return False
        finally:
            self._presence.present.clear()
        await self._upkeep.measure(store)
        if unlabelled:
            logger.warning(
                "%s still has %d objects with no label, which may be the erased salt's; "
                "`asyncllm cache rm` deletes them with --older-than or --all",
                *(self.name, unlabelled),
            )
        return not unlabelled

    # Life cycle

    def attach(self) -> None:
        """Call it on each event loop that the tier moves to, before that loop begins to end."""
        self._stop_watching()
        if not self.is_closed:
            self._loop_end = LoopEnd(self._leave_loop)

    def close(self) -> list[asyncio.Task[None]]:
        """Stop the writer, and leave the queue for `flush`. Returns the task that is closing the store, if any."""
        self.is_closed = True
        self._stop_watching()
        return self._cancel_writer()

    def replace_store(self, source: StoreSource) -> None:
        self._cancel_writer()
        self._source, self._state, self.stats.used_bytes = source, None, 0
        self._presence.present.clear()
        self._drop_queued()

    @property
    def has_queued(self) -> bool:
        return self._upkeep.has_work

    async def flush(self, timeout: float) -> None:
        """Write what is queued for up to `timeout` seconds, and drop the rest. Call it after `close`, on any loop."""
        try:
            async with contextlib.aclosing(LazyStore(self._source.open)) as store:
                await self._upkeep.finish(store, timeout)
        finally:
            self._drop_queued()

    def close_opener(self) -> None:
        """Free what its stores have shared. It comes last, and may block."""
        self._source.close()

    @property
    def _is_off(self) -> bool:
        return self.is_closed or (self._loop_end is not None and self._loop_end.has_come)

    def _stop_watching(self) -> None:
        if self._loop_end is not None:
            self._loop_end.cancel()

    async def _leave_loop(self) -> None:
        """End a writer that started after the loop had cancelled its tasks. The queues wait for the next loop."""
        writers, self._state = self._cancel_writer(), None
        if writers:
            await asyncio.wait(writers)

    def _drop_queued(self) -> None:
        self._queue.drop_all()
        self._refreshes.drop_all()

    def _wake_writer(self) -> None:
        """It starts no writer, since a request may be aborted when the event loop is stopped, or about to close."""
        if self._state is not None and self._state.is_live:
            self._state.has_work.set()

    def _cancel_writer(self) -> list[asyncio.Task[None]]:
        if self._state is None or not self._state.is_live:
            return []
        self._state.writer.cancel()
        return [self._state.writer]

    def _is_stuck(self, state: _LoopState) -> bool:
        """Ctrl-C inside asyncio's own code can lose a task's wake-up or a semaphore's permit, and nothing tells us."""
        waiting = {"write": self._upkeep.has_work, "get": state.gets.locked(), "lookup": state.lookups.locked()}
        return self._guard.stalled_seconds(waiting) > self.limits.stuck_seconds

    def _loop_state(self) -> _LoopState:
        if self._state is not None and self._state.is_live and self._is_stuck(self._state):
            self._cancel_writer()
            self._state.progressed.set()
            self._state = None
        if self._state is None or not self._state.is_live:
            self._guard.reset_stall()
            store, has_work, progressed = LazyStore(self._source.open), asyncio.Event(), asyncio.Event()
            writing = self._run_writer(store, has_work, progressed)
            # A task that is cancelled before its first step runs none of its code, and our caller may open the store
            # before that step. So the writer is taken to its first pause here.
            writing.send(None)
            writer = asyncio.create_task(writing, name="asyncllm-store")
            writer.add_done_callback(lambda _: progressed.set())
            # Ctrl-C may end the task. The loop's caller has had that exception, so asyncio need not log it again.
            writer.add_done_callback(lambda done: done.cancelled() or done.exception())
            lookups, gets = (asyncio.Semaphore(self.limits.parallel_calls) for _ in range(2))
            self._state = _LoopState(
                store, LookupBatcher(self._look_up_now), lookups, gets, has_work, progressed, writer
            )
        return self._state

    async def _run_writer(self, store: ObjectStore, has_work: asyncio.Event, progressed: asyncio.Event) -> None:
        async with contextlib.aclosing(store):
            try:
                await asyncio.sleep(0)  # `_loop_state` runs it up to here, outside its task
                await self._upkeep.run(store, has_work, progressed)
            except asyncio.CancelledError:
                if not self.is_closed and self._state and self._state.store is store:
                    # The tier did not cancel this task, so the loop is ending. A program that never closes its engine
                    # has no later chance to save its KV.
                    await self._upkeep.finish(store, FLUSH_SECONDS)
                raise
