"""The store behind file:///dir: a chunk folder, worked by threads of its own."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from asyncllm.connectors import chunk
from asyncllm.connectors.chunk_folder import ChunkFolder, chunk_name
from asyncllm.connectors.store import ChunkSpec, StoreError

_T = TypeVar("_T")


class DiskStore:
    """`max_bytes` caps all chunks in the folder, of every model. `timeout` bounds the wait for another writer."""

    def __init__(self, path: Path, max_bytes: int, spec: ChunkSpec, *, timeout: float = 5.0) -> None:
        self._path = path
        self._folder = ChunkFolder(path, max_bytes, timeout)
        self._identity = chunk.identity(spec)
        self._readers = ThreadPoolExecutor(4, "asyncllm-disk-read")
        self._writer = ThreadPoolExecutor(1, "asyncllm-disk-write")
        self._jobs: dict[asyncio.Future[Any], threading.Event] = {}  # each with the event that abandons it

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        names = [chunk_name(self._identity, key) for key in keys]
        return await self._run(self._readers, lambda _: [self._folder.has(name) for name in names])

    async def get(self, key: bytes, into: memoryview) -> bool:
        return await self._run(self._readers, lambda _: self._folder.read(chunk_name(self._identity, key), into))

    async def put(self, key: bytes, value: memoryview) -> None:
        name = chunk_name(self._identity, key)
        await self._run(self._writer, lambda abandoned: self._folder.write(name, value, abandoned))

    async def aclose(self) -> None:
        """Calls that have not reached the disk yet fail."""
        for abandoned in self._jobs.values():
            abandoned.set()
        for pool in (self._readers, self._writer):
            pool.shutdown(wait=False)
        if self._jobs:
            await asyncio.wait(self._jobs)
        for pool in (self._readers, self._writer):
            pool.shutdown()  # the threads are idle, so joining them doesn't hold up the loop

    async def _run(self, pool: ThreadPoolExecutor, work: Callable[[threading.Event], _T]) -> _T:
        abandoned = threading.Event()
        try:
            queued = pool.submit(self._work, work, abandoned)
        except RuntimeError as error:
            raise self._error("the store is closed") from error
        job = asyncio.wrap_future(queued)
        self._jobs[job] = abandoned
        try:
            await asyncio.wait([job])
        except asyncio.CancelledError:
            abandoned.set()
            queued.cancel()
            while not job.done():  # a thread is using the caller's buffer
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([job])
            if not job.cancelled():
                job.exception()  # nobody is left to hear of it
            raise
        finally:
            del self._jobs[job]
        return job.result()

    def _work(self, work: Callable[[threading.Event], _T], abandoned: threading.Event) -> _T:
        if abandoned.is_set():
            raise self._error("the store is closed")
        try:
            return work(abandoned)
        except OSError as error:
            raise self._error(error.strerror or error) from error

    def _error(self, cause: object) -> StoreError:
        return StoreError(f"chunk folder {str(self._path)!r}: {cause}")
