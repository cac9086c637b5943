"""One store as an engine uses it: deadlines, breakers, counts, and a queue of writes that is its alone."""

import asyncio
import contextlib
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from asyncllm.connectors.store import PartialOutageError, Store, StoreError
from asyncllm.connectors.tiers.health import BACK_OFF_SECONDS, Breaker, Notes
from asyncllm.connectors.tiers.offloader import Copy

logger = logging.getLogger(__name__)
T = TypeVar("T")

SLOWEST_RATE = 10e6  # bytes a second
GIVE_UP_FAILURES = 6  # failed writes in a row, after which the queue is not worth its memory
FLUSH_SECONDS = 5.0  # for the queue at shutdown, and when the event loop ends
CLOSE_SECONDS = 0.5  # for a store to close its connections
WARNING_SECONDS = 60.0  # between two warnings about a store that fails now and then
OUTCOMES = ("loaded", "late", "missing", "corrupt", "stored", "dropped")


class TierLimits(NamedTuple):
    call_seconds: float = 2.0  # a call's deadline, to which the time for its bytes at SLOWEST_RATE is added
    parallel_calls: int = 4  # lookups, and as many gets
    note_seconds: float = 60.0  # a store may evict, so what it was seen to hold is believed only this long
    queue_bytes: int = 256 * 2**20  # or `queue_chunks`, where that is more
    queue_chunks: int = 32
    stuck_seconds: float = 30.0  # with work waiting and no call begun, beyond a call's deadline
    back_off_seconds: tuple[float, float] = BACK_OFF_SECONDS


@dataclass
class TierStats:
    name: str
    # Apart, because a store that is full or read-only still serves what it has.
    reads: Breaker
    writes: Breaker
    chunks: dict[str, int] = field(default_factory=lambda: dict.fromkeys(OUTCOMES, 0))
    moved: dict[str, int] = field(default_factory=lambda: {"read": 0, "write": 0})  # bytes
    hit_tokens: int = 0
    errors: int = 0
    queued_bytes: int = 0


class _OnDemand:
    """Makes the store at its first call, so that a third party's constructor that raises is one more failed call."""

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


class _Session(NamedTuple):
    """What belongs to one event loop. The task owns the store, so it closes even if the loop ends first."""

    store: Store
    lookups: asyncio.Semaphore
    gets: asyncio.Semaphore
    has_work: asyncio.Event
    wrote: asyncio.Event
    task: asyncio.Task[None]

    @property
    def is_live(self) -> bool:
        return not self.task.done() and not self.task.get_loop().is_closed()


class Tier:
    """Whatever the store does, the cost is a miss or a dropped chunk."""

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
        self.name, self.limits, self._time_call = name, limits, time_call
        self.stats = TierStats(name, Breaker(limits.back_off_seconds), Breaker(limits.back_off_seconds))
        self._open_store, self._chunk_bytes = open_store, chunk_bytes
        self._budget = math.inf if budget is None else budget
        self._held = Notes(self.limits.note_seconds)
        self._unreadable = Notes(math.inf)  # the store may claim to have these, so they are written without asking
        self._queue: OrderedDict[bytes, Copy] = OrderedDict()
        self._retrying: set[bytes] = set()
        self._session: _Session | None = None
        self._warned_at = -math.inf
        self._moved_at: dict[str, float] = {}  # when writes, gets and lookups were last seen to move, or to be idle
        self.is_closed = False

    # Reading

    async def look_up(
        self, keys: Sequence[bytes], *, insist: bool = False, is_stale: Callable[[], bool] = lambda: False
    ) -> list[bool] | None:
        """None if it failed, went stale in the queue, or if the breaker is open and the caller doesn't insist."""
        if self.is_closed:
            return None
        session = self._current_session()
        queues = session.lookups.locked()
        async with session.lookups:
            if (self.stats.reads.wait_seconds and not insist) or (queues and is_stale()):
                return None
            try:
                found = await self._call("lookup", self.stats.reads, session.store.contains(keys))
            except StoreError:
                return None
        for key, present in zip(keys, found, strict=True):
            (self._held.add if present else self._held.discard)(key)
        return found

    def turn_to_get(self) -> asyncio.Semaphore:
        """Held around a `get` and the use of its buffer, which bounds the memory of all loads together."""
        return self._current_session().gets

    async def get(self, key: bytes, into: memoryview) -> bool:
        if self.is_closed:
            return False
        try:
            if await self._call("get", self.stats.reads, self._current_session().store.get(key, into)):
                self.stats.moved["read"] += self._chunk_bytes
                return True
            self.stats.chunks["missing"] += 1
        except StoreError:
            pass
        self.distrust(key)
        return False

    def distrust(self, key: bytes) -> None:
        """The next store of this chunk replaces whatever is there."""
        self._unreadable.add(key)

    def distrusts(self, key: bytes) -> bool:
        return key in self._unreadable

    # Writing

    def needs(self, key: bytes) -> bool:
        return key not in self._queue and (key not in self._held or key in self._unreadable)

    @property
    def has_room(self) -> bool:
        cap = max(self.limits.queue_bytes, self.limits.queue_chunks * self._chunk_bytes)
        return self.stats.queued_bytes + self._chunk_bytes <= min(cap, self._budget - self.stats.moved["write"])

    def enqueue(self, copy: Copy) -> None:
        session = self._current_session()
        self._queue[copy.key] = copy.use()
        self.stats.queued_bytes += self._chunk_bytes
        session.has_work.set()

    def keep_writing(self) -> None:
        """For a queue that is full: if its writer is stuck, another takes over."""
        if self._queue and not self.is_closed:
            self._current_session()

    async def until_written(self, keys: Sequence[bytes]) -> None:
        """Or dropped."""
        for key in keys:
            while key in self._queue and not self.is_closed:
                wrote = self._current_session().wrote
                wrote.clear()
                await wrote.wait()

    # Life cycle

    def close(self) -> list[asyncio.Task[None]]:
        """Returns the task that is closing the store, if there is one."""
        self.is_closed = True
        return self._disconnect()

    def replace_store(self, open_store: Callable[[], Store]) -> None:
        self._disconnect()
        self._open_store, self._session = open_store, None
        self._held.clear()
        self._drop_queue()

    async def flush(self, timeout: float) -> None:
        """After `close`, on any loop: write what is queued over a connection of its own, and drop the rest."""
        try:
            async with contextlib.aclosing(_OnDemand(self._open_store)) as store:
                await self._write_all(store, timeout)
        finally:
            self._drop_queue()

    async def _write_all(self, store: Store, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                while self._queue:
                    await self._write_next(store)
        except TimeoutError:
            logger.warning("%d KV chunks had not reached %s at the shutdown deadline", len(self._queue), self.name)

    def _disconnect(self) -> list[asyncio.Task[None]]:
        if self._session is None or not self._session.is_live:
            return []
        self._session.task.cancel()
        return [self._session.task]

    def _is_stuck(self, session: _Session) -> bool:
        """Ctrl-C inside asyncio's own code can lose a task's wake-up or a semaphore's permit, and nothing tells us."""
        now = time.monotonic()
        waiting = {"write": bool(self._queue), "get": session.gets.locked(), "lookup": session.lookups.locked()}
        self._moved_at |= {kind: now for kind, has_work in waiting.items() if not has_work}
        longest_call = self.limits.call_seconds + self._chunk_bytes / SLOWEST_RATE
        return now - min(self._moved_at.values()) > self.limits.stuck_seconds + longest_call

    def _current_session(self) -> _Session:
        if self._session is not None and self._session.is_live and self._is_stuck(self._session):
            self._disconnect()
            self._session.wrote.set()
            self._session = None
        if self._session is None or not self._session.is_live:
            self._moved_at = dict.fromkeys(("write", "get", "lookup"), time.monotonic())
            store, has_work, wrote = _OnDemand(self._open_store), asyncio.Event(), asyncio.Event()
            task = asyncio.create_task(self._serve(store, has_work, wrote), name="asyncllm-store")
            task.add_done_callback(lambda _: wrote.set())
            # Ctrl-C may end it. The loop's caller has had that exception, so asyncio need not log it again.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            lookups, gets = (asyncio.Semaphore(self.limits.parallel_calls) for _ in range(2))
            self._session = _Session(store, lookups, gets, has_work, wrote, task)
        return self._session

    async def _serve(self, store: Store, has_work: asyncio.Event, wrote: asyncio.Event) -> None:
        async with contextlib.aclosing(store):
            try:
                while True:
                    while self._queue:
                        await asyncio.sleep(self.stats.writes.wait_seconds)
                        await self._write_next(store)
                        wrote.set()
                    has_work.clear()
                    await has_work.wait()
            except asyncio.CancelledError:
                if not self.is_closed and self._session and self._session.store is store:
                    # The loop is ending, and a program that never closes its engine has no other chance to flush.
                    await self._write_all(store, FLUSH_SECONDS)
                raise

    async def _write_next(self, store: Store) -> None:
        """A chunk gets two tries. It stays queued until it is settled, so that a flush can take over at any point."""
        key, copy = next(iter(self._queue.items()))
        breaker = self.stats.writes
        try:
            if key in self._unreadable or not (await self._call("lookup", breaker, store.contains([key])))[0]:
                await self._call("put", breaker, store.put(key, await copy.value()))
                self._count_put()
        except PartialOutageError:
            self.stats.chunks["dropped"] += 1
        except StoreError:
            if breaker.failures >= GIVE_UP_FAILURES:
                self._drop_queue()
                return
            if key not in self._retrying:
                self._retrying.add(key)
                self._queue.move_to_end(key)
                return
            self.stats.chunks["dropped"] += 1
        except Exception:
            logger.exception("A KV chunk could not be copied")
            self.stats.chunks["dropped"] += 1
        else:
            self._unreadable.discard(key)
            self._held.add(key)
        self._dequeue(key)

    def _count_put(self) -> None:
        self.stats.chunks["stored"] += 1
        self.stats.moved["write"] += self._chunk_bytes
        if self.stats.moved["write"] + self._chunk_bytes > self._budget:
            logger.warning("%s has had its write budget of %d bytes, so it is only read now", self.name, self._budget)

    def _dequeue(self, key: bytes) -> None:
        self._queue.pop(key).release()
        self._retrying.discard(key)
        self.stats.queued_bytes -= self._chunk_bytes

    def _drop_queue(self) -> None:
        self.stats.chunks["dropped"] += len(self._queue)
        for key in list(self._queue):
            self._dequeue(key)

    async def _call(self, kind: str, breaker: Breaker, call: Awaitable[T]) -> T:
        """Put a deadline on a call to the store, and turn every failure into a StoreError."""
        transfer, started = kind != "lookup", time.monotonic()
        self._moved_at["write" if breaker is self.stats.writes else kind] = started
        try:
            async with asyncio.timeout(self.limits.call_seconds + transfer * self._chunk_bytes / SLOWEST_RATE):
                result = await call
        except PartialOutageError:
            self.stats.errors += 1
            raise
        except Exception as error:
            is_news = not (self.stats.reads.failures or self.stats.writes.failures)
            if is_news and started - self._warned_at > WARNING_SECONDS:
                self._warned_at = started
                # Only a StoreError is known to be free of credentials.
                cause = str(error) if isinstance(error, StoreError) else type(error).__name__
                logger.warning("A %s at %s has failed, which fails no request: %r", kind, self.name, cause)
            self.stats.errors += 1
            self._held.clear()  # it may come back empty
            breaker.fail(transfer)
            raise StoreError from error
        if breaker.is_tripped and transfer:
            logger.info("%s works again", self.name)
        breaker.succeed(transfer)
        self._time_call(kind, time.monotonic() - started)
        return result
