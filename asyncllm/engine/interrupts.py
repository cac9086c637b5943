"""Keeps Ctrl-C, and any other exception, from leaving the engine's state half changed and still in use.

Python raises `KeyboardInterrupt` between any two instructions. One that comes while a step is being planned can leave
a sequence believing in KV that was never written, and the engine would go on to give wrong tokens and store them.
"""

import _signal as signal  # the public module converts handlers to enums, which costs ten times the call itself
import asyncio
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class InterruptGuard:
    """Runs a change of state to its end. If it is cut short, `on_torn` is called, and must stop the engine.

    Ctrl-C is held back until the change is over, so it costs the engine nothing. What can't be held back, such as an
    exception from another signal's handler, goes to `on_torn`.
    """

    def __init__(self, on_torn: Callable[[BaseException], None]) -> None:
        self._on_torn = on_torn
        self._is_running = False
        self._held_back: list[Callable[[], object]] = []

    def run(self, change: Callable[..., _Result], *arguments: Any) -> _Result:
        if self._is_running:
            return change(*arguments)
        handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
        try:
            self._is_running = True
            if callable(handler):
                signal.signal(signal.SIGINT, self._deferring(handler))
            try:
                return change(*arguments)
            except BaseException as error:
                self._on_torn(error)
                raise
        finally:
            self._is_running = False
            if callable(handler):
                signal.signal(signal.SIGINT, handler)

    def deliver(self) -> None:
        """Raise a Ctrl-C that was held back. Call it only from the event loop's own callbacks, outside any change."""
        if self._held_back:
            self._held_back.pop()()

    def _deferring(self, handler: Callable[[int, FrameType | None], Any]) -> Callable[[int, FrameType | None], None]:
        def defer(number: int, frame: FrameType | None) -> None:
            # Raised from a callback of its own, it comes out of the event loop and cuts none of our code short.
            if self._is_running and (loop := running_loop()):
                self._held_back.append(partial(handler, number, None))
                loop.call_soon_threadsafe(self.deliver)
            else:
                signal.signal(signal.SIGINT, handler)
                handler(number, frame)

        return defer


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
