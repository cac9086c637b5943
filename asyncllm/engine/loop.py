"""Ties the engine to an asyncio event loop, which then owns all of its state.

The engine works in turns: short callbacks that take in finished steps and plan new ones. It has no task of its own
(only each tier's writer has one), so it can move to another event loop when this one has closed.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from asyncllm.engine.interrupts import InterruptGuard
from asyncllm.types.errors import EngineDeadError

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")


class EngineLoop:
    """Other threads than the event loop's may call only `post`, and the methods that end in `_from_thread`."""

    def __init__(self, turn: Callable[[], bool], on_stop: Callable[[], None], backstop_seconds: float) -> None:
        """`turn` returns whether there is work left. `on_stop` must fail everyone who waits for the engine."""
        self.event_loop: asyncio.AbstractEventLoop | None = None
        self.error: EngineDeadError | None = None
        self.is_forked = False
        self.on_attach: list[Callable[[], None]] = []  # called on each event loop that the engine moves to
        self._turn, self._on_stop, self._backstop_seconds = turn, on_stop, backstop_seconds
        self._posted: deque[Callable[[], None]] = deque()
        self._turn_is_due = False
        self._backstop_at = 0.0
        self._guard = InterruptGuard(self._fail)

    def attach(self) -> None:
        """Make the running event loop the engine's own, if the last one has closed."""
        if self.is_forked:
            raise self.dead_error()
        running = asyncio.get_running_loop()
        if running is not self.event_loop:
            if self.event_loop is not None and not self.event_loop.is_closed():
                raise RuntimeError("this engine belongs to another event loop, which is still open")
            for callback in self.on_attach:
                callback()
            self.event_loop, self._turn_is_due, self._backstop_at = running, False, 0.0
            self.wake()

    def change(self, change: Callable[..., _Result], *arguments: Any) -> _Result:
        """Change the engine's state from outside a turn. If the change does not run to its end, the engine stops."""
        self.wake()
        return self._guard.run(change, *arguments)

    def post(self, callback: Callable[[], None]) -> None:
        """Run `callback` at the start of the next turn."""
        if self.error is None:
            self._posted.append(callback)
            self.wake_from_thread()

    def wake(self) -> None:
        """Ask for a turn. It follows the callbacks that are ready, so requests that arrive together share a step."""
        if not self._turn_is_due and self.event_loop is not None and not self.event_loop.is_closed():
            self._set_backstop(self.event_loop)
            self._turn_is_due = True
            self.event_loop.call_soon(self._take_turn)

    def wake_from_thread(self, _: object = None) -> None:
        if self.event_loop is not None:
            with contextlib.suppress(RuntimeError):  # the event loop has closed, and `attach` will ask for a turn
                self.event_loop.call_soon_threadsafe(self._take_turn)

    def fail_from_thread(self, cause: Exception) -> None:
        """The failure shows at once, even if no event loop has the engine yet. Those who wait are told on theirs."""
        if self.error is None:
            logger.error("The engine has failed: %s", cause)
            self.error = error = _failure(cause, str(cause))
            if self.event_loop is not None:
                with contextlib.suppress(RuntimeError):  # the event loop has closed, so nobody waits
                    self.event_loop.call_soon_threadsafe(self.stop, error)

    def stop(self, error: EngineDeadError) -> None:
        """Take no more turns, and fail everyone who waits. If it has already stopped, the first error stays."""
        self._guard.run(self._stop, error)

    def disown(self) -> None:
        """For a forked child. It has a copy of the state but none of the threads, and must not use the sockets."""
        self.is_forked, self.error = True, None
        cause = f"this engine belongs to process {os.getppid()}, and can't be used in a fork of it"
        self._stop(EngineDeadError(f"{cause}: start the engine after forking, or use multiprocessing's spawn"))

    def dead_error(self) -> EngineDeadError:
        """A new one each time, since raising an exception adds to its traceback."""
        error = EngineDeadError(str(self.error or "the engine has stopped"))
        error.__cause__ = self.error and self.error.__cause__
        return error

    def _take_turn(self) -> None:
        self._turn_is_due = False
        if self.error is None:
            with contextlib.suppress(Exception):  # `_fail` has given it to everyone who waits
                self._guard.run(self._guarded_turn)
        self._guard.deliver()  # a Ctrl-C that was held back can't wait, as the event loop may be about to stop

    def _guarded_turn(self) -> None:
        while self._posted:
            self._posted.popleft()()
        if self._turn() and self.event_loop:
            self._set_backstop(self.event_loop)

    def _set_backstop(self, event_loop: asyncio.AbstractEventLoop) -> None:
        """Ctrl-C inside asyncio can lose a callback. So while there is work, a timer makes sure of another turn."""
        if (now := time.monotonic()) >= self._backstop_at:
            event_loop.call_later(self._backstop_seconds, self._backstop)
            self._backstop_at = now + self._backstop_seconds

    def _backstop(self) -> None:
        self._backstop_at = 0.0
        self._take_turn()

    def _fail(self, cause: BaseException) -> None:
        if self.error is None:
            logger.error("The engine has failed", exc_info=cause)
        self._stop(_failure(cause, repr(cause)))

    def _stop(self, error: EngineDeadError) -> None:
        self.error = self.error or error
        self._on_stop()
        self._posted.clear()


def _failure(cause: BaseException, text: str) -> EngineDeadError:
    error = EngineDeadError(f"the engine has failed: {text}")
    error.__cause__ = cause
    return error
