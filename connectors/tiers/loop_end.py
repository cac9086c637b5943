"""Tells when an event loop is ending for good, while there is still time to await something on it.

`asyncio.run` cancels its tasks once. Callbacks go on running after that, and a task that one of them starts is never
cancelled. But it then closes the loop's async generators and waits for them, so a suspended generator serves as a hook.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress


class LoopEnd:
    def __init__(self, on_end: Callable[[], Awaitable[None]]) -> None:
        """Watches the running loop."""
        self.has_come = False
        self._is_cancelled = False
        self._hook = self._suspend(on_end)
        _finish_now(anext(self._hook))

    def cancel(self) -> None:
        """Stop watching, from any thread. A generator that is only dropped would start a task on its loop."""
        if not self.has_come:
            self._is_cancelled = True
            _finish_now(self._hook.aclose())

    async def _suspend(self, on_end: Callable[[], Awaitable[None]]) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            if not self._is_cancelled:
                self.has_come = True
                await on_end()


def _finish_now(never_waits: Awaitable[None]) -> None:
    with suppress(StopIteration):
        next(never_waits.__await__())
