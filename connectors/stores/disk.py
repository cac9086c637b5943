"""The store behind file:///dir: a `ChunkFolder`, whose blocking calls run on the store's own threads.

A folder can hang for ever, as a network mount does when its server has gone. So nothing here waits for a thread: a
call that is cancelled abandons its job, and the process can exit while a thread is stuck.
"""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from asyncllm.connectors import chunk
from asyncllm.connectors.objects import ObjectStore
from asyncllm.connectors.store import ChunkSpec, StoreError
from asyncllm.connectors.stores.chunk_folder import DEFAULT_CAP, ChunkFolder, chunk_name
from asyncllm.connectors.stores.daemon_pool import DaemonPool

_T = TypeVar("_T")


class _Job:
    """One call's work. Once it is abandoned, it no longer writes to the caller's buffer, and stores nothing."""

    def __init__(self) -> None:
        self.abandoned = threading.Event()
        self._copying = threading.Lock()

    def abandon(self) -> None:
        with self._copying:
            self.abandoned.set()

    def if_wanted(self, write: Callable[[], int]) -> int:
        with self._copying:
            return 0 if self.abandoned.is_set() else write()


class DiskStore(ObjectStore):
    """`max_bytes` becomes the folder's cap, for the chunks of every model.

    With None, the folder keeps the cap that it has, or gets `default_cap` if it has none. `timeout` bounds the wait
    for another writer's lock.
    """

    def __init__(
        self, path: Path, max_bytes: int | None, spec: ChunkSpec, *, timeout: float = 5, default_cap: int = DEFAULT_CAP
    ) -> None:
        self._path = path
        self._folder = ChunkFolder(path, max_bytes, timeout, default_cap)
        self._identity = chunk.identity(spec)
        self._readers = DaemonPool(4, "asyncllm-disk-read")
        self._writer = DaemonPool(1, "asyncllm-disk-write")
        self._calls: set[asyncio.Future[Any]] = set()
        self._closed = False

    async def connect(self) -> str:
        await self.contains([bytes(32)])
        return "a folder"

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        names = [chunk_name(self._identity, key) for key in keys]
        return await self._run(self._readers, lambda _: [self._folder.has(name) for name in names])

    async def get(self, key: bytes, into: memoryview) -> bool:
        name, into = chunk_name(self._identity, key), into.cast("B")
        return await self._run(self._readers, lambda job: self._folder.read(name, into, job.if_wanted))

    async def put(self, key: bytes, value: memoryview) -> None:
        name = chunk_name(self._identity, key)
        await self._run(self._writer, lambda job: self._folder.write(name, value, job.abandoned))

    async def aclose(self) -> None:
        """Calls that are under way fail."""
        self._closed = True
        for call in self._calls:
            call.cancel()
        self._readers.close()
        self._writer.close()

    async def _run(self, pool: DaemonPool, work: Callable[[_Job], _T]) -> _T:
        if self._closed:
            raise self._error("the store is closed")
        job = _Job()
        queued: Future[_T] = pool.submit(lambda: work(job))
        call = asyncio.wrap_future(queued)
        try:
            self._calls.add(call)
            await asyncio.wait([call])
            if call.cancelled():
                raise self._error("the store is closed")
            return call.result()
        except OSError as error:
            raise self._error(error.strerror or error) from error
        finally:
            job.abandon()
            call.cancel()
            self._calls.discard(call)

    def _error(self, cause: object) -> StoreError:
        return StoreError(f"chunk folder {str(self._path)!r}: {cause}")
