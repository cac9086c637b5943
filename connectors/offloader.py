"""Moves chunks between KV blocks and a store. Whatever the store does, the cost is a miss or a dropped chunk."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from asyncllm.connectors import chunk
from asyncllm.connectors.health import StoreHealth
from asyncllm.connectors.store import ChunkSpec, Store, StoreError
from asyncllm.kvcache.paged import ChunkBuffer, PagedKV

logger = logging.getLogger(__name__)
T = TypeVar("T")

FLUSH_SECONDS = 5.0
PARALLEL_LOADS = 4
QUEUE_BYTES = 256 * 2**20  # or QUEUE_CHUNKS, where that is more
QUEUE_CHUNKS = 32


@dataclass
class OffloadStats:
    loaded: int = 0  # chunks, as are the next three
    corrupt: int = 0
    stored: int = 0
    dropped: int = 0
    queued_bytes: int = 0
    health: StoreHealth = field(default_factory=StoreHealth)


class Chunk(NamedTuple):
    key: bytes
    blocks: Sequence[int]  # a load skips the negative ones


class _Copy(NamedTuple):
    key: bytes
    buffer: ChunkBuffer
    made: concurrent.futures.Future[None]


class _Session(NamedTuple):
    """What belongs to one event loop. The task owns the store, so it closes even if the loop ends first."""

    store: Store
    has_work: asyncio.Event
    loads: asyncio.Semaphore
    task: asyncio.Task[None]

    @property
    def is_live(self) -> bool:
        return not self.task.done() and not self.task.get_loop().is_closed()


class Offloader:
    def __init__(self, open_store: Callable[[], Store], spec: ChunkSpec, kv: PagedKV) -> None:
        self.stats = OffloadStats()
        self.health = self.stats.health
        self._open_store, self._spec, self._kv = open_store, spec, kv
        self._chunk_bytes = chunk.stored_size(spec)
        # Apart, so that a load never waits behind copies that nobody is waiting for.
        self._scatterer = concurrent.futures.ThreadPoolExecutor(2, "asyncllm-scatter")
        self._gatherer = concurrent.futures.ThreadPoolExecutor(1, "asyncllm-gather")
        self._queue: OrderedDict[bytes, _Copy] = OrderedDict()
        self._session: _Session | None = None
        self._closed = False

    async def load(self, chunks: Sequence[Chunk]) -> int:
        """Fill blocks, and return how many leading chunks came whole. However it ends, it then writes no more."""
        session = self._current_session()
        try:
            found = await self.health.call(self.health.reads, session.store.contains([key for key, _ in chunks]))
        except StoreError:
            return 0
        for (key, _), present in zip(chunks, found, strict=True):
            if not present:
                self.health.held.discard(key)
        good = [*found, False].index(False)

        async def fetch(numbered: Iterator[tuple[int, Chunk]]) -> None:
            nonlocal good
            for index, wanted in numbered:
                async with session.loads:
                    if index < good and not await self._fetch(session.store, wanted):
                        good = min(good, index)

        async with asyncio.TaskGroup() as group:
            numbered = enumerate(chunks[:good])
            for _ in range(min(PARALLEL_LOADS, good)):
                group.create_task(fetch(numbered))
        return good

    def needs(self, key: bytes) -> bool:
        return key not in self._queue and key not in self.health.held

    def save(self, wanted: Chunk) -> concurrent.futures.Future[None] | None:
        """Queue a chunk, or return None if there is no room. Its blocks must not change until the future is done."""
        if self.stats.queued_bytes + self._chunk_bytes > max(QUEUE_BYTES, QUEUE_CHUNKS * self._chunk_bytes):
            return None
        try:
            buffer = self._kv.take_buffer(self._chunk_bytes)
        except (MemoryError, RuntimeError):  # torch's word for it is the second
            return None
        made = self._gatherer.submit(self._gather, wanted, buffer)
        self._queue[wanted.key] = _Copy(wanted.key, buffer, made)
        self.stats.queued_bytes += self._chunk_bytes
        self._current_session().has_work.set()
        return made

    async def aclose(self, timeout: float | None = None) -> None:
        """Store what is queued, within `timeout`. Loads must have ended."""
        if self._session is not None and self._session.is_live:
            self._session.task.cancel()
            await asyncio.wait([self._session.task])
        try:
            await self._flush(timeout)
        finally:
            self._stop_copying()

    def close(self, timeout: float | None = None) -> None:
        """`aclose` for when the loop can't run meanwhile: a thread flushes, over a connection of its own."""
        if self._session is not None and self._session.is_live:
            self._session.task.cancel()
        if self._queue:
            flusher = threading.Thread(target=lambda: asyncio.run(self._flush(timeout)), name="asyncllm-flush")
            flusher.start()
            flusher.join()
        self._stop_copying()

    def _stop_copying(self) -> None:
        self._closed = True
        self._scatterer.shutdown()
        self._gatherer.shutdown()

    def _current_session(self) -> _Session:
        if self._session is None or not self._session.is_live:
            store, has_work = self._open_store(), asyncio.Event()
            if self._queue:
                has_work.set()
            task = asyncio.create_task(self._serve(store, has_work), name="asyncllm-store")
            self._session = _Session(store, has_work, asyncio.Semaphore(PARALLEL_LOADS), task)
        return self._session

    # Loading

    async def _fetch(self, store: Store, wanted: Chunk) -> bool:
        if self.health.reads.wait_seconds:
            return False
        buffer = self._kv.take_buffer(self._chunk_bytes)
        try:
            arrived = await self.health.call(self.health.reads, store.get(wanted.key, buffer.view), self._chunk_bytes)
            if arrived and not self._closed:
                if await _finish(self._scatterer.submit(self._scatter, wanted, buffer)):
                    self.stats.loaded += 1
                    self.health.held.add(wanted.key)
                    return True
                self.stats.corrupt += 1
        except StoreError:
            pass
        finally:
            buffer.release()
        self.health.held.discard(wanted.key)
        self.health.unreadable.add(wanted.key)
        return False

    def _scatter(self, wanted: Chunk, buffer: ChunkBuffer) -> bool:
        if sound := chunk.verify(self._spec, wanted.key, buffer.view):
            self._kv.scatter(wanted.blocks, buffer)
        return sound

    # Storing

    def _gather(self, wanted: Chunk, buffer: ChunkBuffer) -> None:
        self._kv.gather(wanted.blocks, buffer)
        chunk.seal(self._spec, wanted.key, buffer.view)

    async def _serve(self, store: Store, has_work: asyncio.Event) -> None:
        async with contextlib.aclosing(store):
            while True:
                await has_work.wait()
                await asyncio.sleep(self.health.writes.wait_seconds)
                await self._write_queue(store)
                has_work.clear()

    async def _flush(self, timeout: float | None) -> None:
        try:
            if self._queue:
                async with contextlib.aclosing(self._open_store()) as store:
                    await asyncio.wait_for(self._write_queue(store), FLUSH_SECONDS if timeout is None else timeout)
        except TimeoutError:
            logger.warning("%d KV chunks were not stored before the shutdown deadline", len(self._queue))
        finally:
            self._drop_queue()

    async def _write_queue(self, store: Store) -> None:
        """A chunk leaves the queue only once the store has it, so that a flush can take over at any point."""
        health = self.health
        try:
            while self._queue:
                key, buffer, made = next(iter(self._queue.values()))
                if key in health.unreadable or not (await health.call(health.writes, store.contains([key])))[0]:
                    await asyncio.shield(asyncio.wrap_future(made))
                    await health.call(health.writes, store.put(key, buffer.view), self._chunk_bytes)
                    self.stats.stored += 1
                health.unreadable.discard(key)
                health.held.add(key)
                self._dequeue()
        except Exception as error:
            if not isinstance(error, StoreError):
                logger.exception("A KV chunk could not be copied")
            self._drop_queue()

    def _dequeue(self) -> None:
        _, (_, buffer, made) = self._queue.popitem(last=False)
        self.stats.queued_bytes -= self._chunk_bytes
        made.cancel()
        made.add_done_callback(lambda _: buffer.release())

    def _drop_queue(self) -> None:
        self.stats.dropped += len(self._queue)
        while self._queue:
            self._dequeue()


async def _finish(copy: concurrent.futures.Future[T]) -> T:
    """Await a copy. One that has begun can't be stopped, so a cancelled caller waits the moment that it takes."""
    try:
        return await asyncio.wrap_future(copy)
    except asyncio.CancelledError:
        if not copy.cancel():
            concurrent.futures.wait([copy])
        raise
