"""Runs a folder's blocking calls on threads of their own.

A folder can hang for ever, as a network mount does when its server has gone. So nothing here waits for a thread: a
call that is cancelled abandons its job, and the process can exit while a thread is stuck.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from asyncllm.connectors.store import StoreError
from asyncllm.connectors.stores.daemon_pool import DaemonPool

_T = TypeVar("_T")


class Job:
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


class FolderThreads:
    def __init__(self, path: Path, threads: int, name: str) -> None:
        self._path, self._pool = path, DaemonPool(threads, name)
        self._calls: set[asyncio.Future[Any]] = set()
        self._closed = False
        # A loop that is closed with its tasks still pending closes no store. The threads then end as its sockets would,
        # when it is collected.
        weakref.finalize(self, self._pool.close).atexit = False

    async def run(self, work: Callable[[Job], _T]) -> _T:
        """An OSError becomes a StoreError."""
        if self._closed:
            raise self._error("the store is closed")
        job = Job()
        queued: Future[_T] = self._pool.submit(lambda: work(job))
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

    def close(self) -> None:
        """Calls that are under way fail."""
        self._closed = True
        for call in self._calls:
            call.cancel()
        self._pool.close()

    def _error(self, cause: object) -> StoreError:
        return StoreError(f"chunk folder {str(self._path)!r}: {cause}")
