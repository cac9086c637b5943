"""Stops an engine in order: streams end, stores are flushed, the steps in flight finish, and memory is freed."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Sequence

import anyio.to_thread

from asyncllm.engine.interrupts import running_loop
from asyncllm.engine.loop import EngineLoop
from asyncllm.engine.offload.kv_offload import KVOffload
from asyncllm.types.errors import EngineDeadError


class Shutdown:
    def __init__(self, loop: EngineLoop, offload: KVOffload | None, closers: Sequence[Callable[[], None]]) -> None:
        """`closers` may block. They run last, in order, and run again if one was interrupted."""
        self._loop, self._offload, self._closers = loop, offload, closers
        self._closing: asyncio.Task[None] | None = None
        self._lock = threading.Lock()
        self._closed = False

    async def aclose(self, timeout: float | None) -> None:
        if self._closed:
            return
        self._loop.attach()
        if self._closing is None or self._closing.done():
            self._loop.stop(EngineDeadError("the engine was shut down"))
            self._closing = asyncio.create_task(self._flush_and_free(timeout), name="asyncllm-close")
        await asyncio.shield(self._closing)

    def close(self, timeout: float | None) -> None:
        """Runs `aclose` on the engine's event loop if that is possible, and does the same work here if not."""
        if self._loop.is_forked:
            raise self._loop.dead_error()
        event_loop = self._loop.event_loop
        if not self._closed and event_loop is not None and not event_loop.is_closed():
            if not event_loop.is_running() and running_loop() is None:
                event_loop.run_until_complete(self.aclose(timeout))
            elif event_loop.is_running() and event_loop is not running_loop():
                closing = asyncio.run_coroutine_threadsafe(self.aclose(timeout), event_loop)
                while not closing.done() and event_loop.is_running():  # it may stop before it has run `aclose`
                    concurrent.futures.wait([closing], timeout=0.1)
        if not self._closed and (self._closing is None or self._closing.done()):
            self._loop.stop(EngineDeadError("the engine was shut down"))
            if self._offload is not None:
                self._offload.close(timeout)
            self._free()

    async def _flush_and_free(self, timeout: float | None) -> None:
        if self._offload is not None:
            await self._offload.aclose(timeout)
        await anyio.to_thread.run_sync(self._free)

    def _free(self) -> None:
        with self._lock:
            if not self._closed:
                if self._offload is not None:
                    self._offload.release()
                for close in self._closers:
                    close()
                self._closed = True
