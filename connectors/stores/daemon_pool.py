"""A thread pool for work that may hang, such as reading a network mount whose server has gone.

Python joins a `ThreadPoolExecutor`'s threads at exit, so one stuck thread would keep the process alive. These are
daemon threads, which it does not wait for.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")


class DaemonPool:
    """Jobs run in order. One that is cancelled leaves the queue at once, so none pile up behind stuck threads."""

    def __init__(self, threads: int, name: str) -> None:
        self._unstarted = [threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(threads)]
        self._queue: dict[Future[Any], Callable[[], Any]] = {}
        self._changed = threading.Condition()
        self._closed = False

    def submit(self, work: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        future.add_done_callback(self._forget)
        with self._changed:
            self._queue[future] = work
            self._changed.notify()
        if self._unstarted:
            self._unstarted.pop().start()
        return future

    def close(self) -> None:
        """Each thread ends when it is next idle."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _forget(self, future: Future[Any]) -> None:
        with self._changed:
            self._queue.pop(future, None)

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            if self._closed:
                return False
            future = next(iter(self._queue))
            work = self._queue.pop(future)
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
        return True
