"""One budget in bytes for all that open requests hold: their bodies, prompts, answers and responses.

Each request has a `Charge`, which follows an estimate of its memory from its first byte to its last. What can be known
ahead is charged before it is allocated. How long an answer will be can't, so answers are measured as they grow.
"""

import asyncio
import ctypes
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import anyio
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from asyncllm.server.admission import unavailable

WAIT_SECONDS = 10.0
MEASURE_SECONDS = 0.5

# How full a request may make the budget. Large ones stop early, which keeps room for ordinary requests, and those
# stop early too, which keeps room for the answers that have begun.
LARGE_UPLOAD_SHARE, LARGE_SHARE, ORDINARY_SHARE = 1 / 2, 3 / 4, 7 / 8
LARGE_FROM = 1 / 128  # of the budget
GARBAGE_SHARE = 1 / 8

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


class MemoryBudget:
    def __init__(self, total: int) -> None:
        self.total = total
        self.used = 0
        self.waiting: dict[Charge, tuple[int, asyncio.Event]] = {}  # in the order of arrival, with the size asked for
        self._growing: dict[Charge, tuple[Callable[[], int], anyio.CancelScope]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._garbage = self._freed = 0

    def full(self) -> HTTPException:
        return unavailable(f"Open requests hold too much memory: request_memory_bytes is {self.total}")

    def set_size(self, charge: "Charge", size: int) -> None:
        growth, charge.size = size - charge.size, size
        self.used += growth
        if growth < 0:
            self._note_freed(-growth)
            for waiter, (wanted, granted) in list(self.waiting.items()):
                if self.fits(waiter, wanted):
                    del self.waiting[waiter]
                    self.set_size(waiter, wanted)
                    granted.set()

    def note_garbage(self, size: int) -> None:
        """An exception can leave a request's memory in a reference cycle. Python collects those by the number of new
        objects, whatever their size, so a few large ones could pile up far past the budget."""
        self._garbage += size
        if self._garbage > self.total * GARBAGE_SHARE:
            self._garbage = 0
            asyncio.get_running_loop().call_soon(gc.collect)

    def _note_freed(self, size: int) -> None:
        """glibc keeps freed memory for the thread that had it, so each kind of large request would add its own peak."""
        self._freed += size * (size > self.total * LARGE_FROM)
        if self._freed > self.total * GARBAGE_SHARE and _malloc_trim:
            self._freed = 0
            threading.Thread(target=_malloc_trim, args=[0], name="asyncllm-trim").start()

    def fits(self, charge: "Charge", size: int, large_share: float = LARGE_SHARE) -> bool:
        share = large_share if size > self.total * LARGE_FROM else ORDINARY_SHARE
        return size <= charge.size or self.used - charge.size + size <= self.total * share

    @contextmanager
    def measuring(self, charge: "Charge", measure: Callable[[], int]) -> Iterator[None]:
        self._timer = self._timer or asyncio.get_running_loop().call_later(MEASURE_SECONDS, self._measure)
        try:
            with anyio.CancelScope() as scope:
                self._growing[charge] = measure, scope
                yield
        finally:
            del self._growing[charge]
            if not self._growing:
                self._timer.cancel()
                self._timer = None
        if scope.cancelled_caught:
            self.note_garbage(charge.size)
            self.set_size(charge, charge.body_size)  # or the next largest would be ended for the same excess
            raise self.full()
        self.set_size(charge, measure())

    def _measure(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(MEASURE_SECONDS, self._measure)
        for charge, (measure, _) in self._growing.items():
            self.set_size(charge, measure())
        if (excess := self.used - self.total) > 0:
            for charge in sorted(self._growing, key=lambda one: -one.size):
                self._growing[charge][1].cancel()
                if (excess := excess - charge.size) <= 0:
                    break


class Charge:
    """One request's part of the budget."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.size = 0
        self.body_size = 0  # of `size`, what the request and its parsed body hold until the end
        self.has_ended_well = False
        self._budget = budget

    def resize(self, size: int, large_share: float = LARGE_SHARE) -> None:
        """Raises a 503 if the others leave no room, or a 413 if there would be none without them."""
        budget = self._budget
        if not budget.fits(self, size, large_share):
            if size <= budget.total * large_share:
                raise budget.full()
            problem = f"The request needs about {size} bytes of memory, and request_memory_bytes is {budget.total}"
            raise HTTPException(413, f"{problem}: send less, or ask for fewer answers or logprobs")
        budget.set_size(self, size)

    async def reserve(self, size: int) -> None:
        """For the memory of short work, such as tokenizing, which is worth waiting for."""
        budget = self._budget
        size = min(size, int(budget.total * LARGE_UPLOAD_SHARE))  # or it could never start on a busy server
        if budget.fits(self, size):
            return budget.set_size(self, size)
        budget.waiting[self] = size, (granted := asyncio.Event())
        try:
            with anyio.move_on_after(WAIT_SECONDS):
                await granted.wait()
        finally:
            budget.waiting.pop(self, None)
        if not granted.is_set():
            raise budget.full()

    @contextmanager
    def growing(self, measure: Callable[[], int]) -> Iterator[None]:
        """Follows `measure`. If answers outgrow the budget, the largest requests end with a 503."""
        with self._budget.measuring(self, lambda: self.body_size + measure()):
            yield


current_charge: ContextVar[Charge] = ContextVar("current_charge")


class Charging:
    """Middleware: each request gets its charge, and gives it back however it ends."""

    def __init__(self, app: ASGIApp, budget: MemoryBudget) -> None:
        self._app = app
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = current_charge.set(charge := Charge(self._budget))
        try:
            await self._app(scope, receive, send)
        finally:
            current_charge.reset(token)
            if not charge.has_ended_well:
                self._budget.note_garbage(charge.size)
            self._budget.set_size(charge, 0)
