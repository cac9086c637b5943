"""A lock for the mock's state, with ways for threads and for event loops to wait until that state changes."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


class Monitor:
    """A change only wakes the waiters. Each checks its own condition, so a test's code never runs on the server."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._wakers: set[Callable[[], object]] = set()

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.lock:
            yield
            for wake in self._wakers:
                with suppress(RuntimeError):  # The waiter's event loop may have been closed.
                    wake()

    def wait_until(self, condition: Callable[[], object], timeout: float) -> None:
        changed, deadline = threading.Event(), time.monotonic() + timeout
        with self._watching(changed.set):
            while not condition():
                if (seconds := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                changed.wait(seconds)
                changed.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        changed, loop = asyncio.Event(), asyncio.get_running_loop()
        with self._watching(lambda: loop.call_soon_threadsafe(changed.set)):
            while not condition():
                await changed.wait()
                changed.clear()

    @contextmanager
    def _watching(self, wake: Callable[[], object]) -> Iterator[None]:
        with self.lock:
            self._wakers.add(wake)
        try:
            yield
        finally:
            with self.lock:
                self._wakers.remove(wake)
