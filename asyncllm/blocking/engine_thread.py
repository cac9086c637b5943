"""Runs an `AsyncLLM` on an event loop of its own, and takes jobs for it from any thread."""

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

import uvloop

from asyncllm.llm import AsyncLLM
from asyncllm.types.errors import EngineDeadError

_Result = TypeVar("_Result")

_open: "weakref.WeakSet[EngineThread]" = weakref.WeakSet()


class JobCancelledError(Exception):
    """The result of a job that was cancelled."""


class Job(Generic[_Result]):
    """Its `outcome` is set only once its task has ended, so a cancelled job's requests have been aborted by then."""

    def __init__(self, work: Callable[[], Awaitable[_Result]]) -> None:
        self.outcome: Future[_Result] = Future()
        self._work = work
        self._task: asyncio.Task[_Result] | None = None

    def start(self) -> None:
        async def run() -> _Result:
            return await self._work()

        self._task = asyncio.create_task(run())
        self._task.add_done_callback(self._report)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
        elif not self.outcome.done():
            self.outcome.set_exception(JobCancelledError())

    def _report(self, task: "asyncio.Task[_Result]") -> None:
        if error := JobCancelledError() if task.cancelled() else task.exception():
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(task.result())


class EngineThread:
    """It owns `llm`, and closes it at the latest when the program ends."""

    def __init__(self, llm: AsyncLLM) -> None:
        self._llm, self._process = llm, os.getpid()
        self._loop, self._stopping = uvloop.new_event_loop(), asyncio.Event()
        self._lock = threading.RLock()  # re-entrant, since the garbage collector may call `close`
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="asyncllm-loop", daemon=True)
        self._thread.start()
        _open.add(self)

    def start(self, job: Job[_Result]) -> None:
        if not self._call_soon(job.start):
            raise self._llm.dead_error if self._llm.errored else EngineDeadError("the engine was shut down")

    def cancel(self, job: Job[_Result]) -> bool:
        """False if the engine is closing, which ends every job that has started."""
        return self._call_soon(job.cancel)

    def close(self, wait: bool = True) -> None:
        """Fails the open requests, flushes the stores and frees the model."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._call_soon(self._stopping.set)
            self._is_closed = True
        if wait:
            self._thread.join()

    def _call_soon(self, callback: Callable[[], None]) -> bool:
        if os.getpid() != self._process:  # a forked child has no such thread, and its lock may be held
            return False
        with self._lock:
            if not self._is_closed:
                self._loop.call_soon_threadsafe(callback)
            return not self._is_closed

    def _run(self) -> None:
        async def serve() -> None:
            async with self._llm:
                await self._stopping.wait()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())


def _close_all() -> None:
    for engine in list(_open):
        engine.close()


# Flushing a store needs thread pools, and those have already stopped when the functions of `atexit` run.
vars(threading)["_register_atexit"](_close_all)
