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

from asyncllm.server.http.admission import unavailable

WAIT_SECONDS = 10.0
MEASURE_SECONDS = 0.5

# How full a request may make the budget. Large ones stop early, which keeps room for ordinary requests, and those
# stop early too, which keeps room for the answers that have begun.
LARGE_SHARE, ORDINARY_SHARE = 3 / 4, 7 / 8
LARGE_FROM = 1 / 128  # of the budget
# The most for all bodies that have yet to be parsed, and for one reservation. Together they fit LARGE_SHARE, so
# requests that hold their bodies while they wait can't keep each other from starting.
BODIES_SHARE = RESERVATION_SHARE = LARGE_SHARE / 2
GARBAGE_SHARE = 1 / 8

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


class MemoryBudget:
    def __init__(self, total: int) -> None:
        self.total = total
        self.used = 0
        self.in_bodies = 0  # of `used`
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

    def fits(self, charge: "Charge", size: int) -> bool:
        share = LARGE_SHARE if size > self.total * LARGE_FROM else ORDINARY_SHARE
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
            self.set_size(charge, charge.body_size)  # now, so that the next check does not end a second request too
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
        self._received = 0

    def receive(self, size: int) -> None:
        """More of its body. It must leave room for one as large, so stalled uploads never shut out a smaller one."""
        budget, most = self._budget, self._budget.total * BODIES_SHARE
        if 2 * (self._received + size) > most:
            raise self._too_large(self._received + size)
        if budget.in_bodies + self._received + 2 * size > most:
            raise budget.full()
        self.resize(self.size + size)
        self._received += size
        budget.in_bodies += size

    def end_receiving(self) -> None:
        self._budget.in_bodies -= self._received
        self._received = 0

    def resize(self, size: int) -> None:
        """Raises a 503 if the others leave no room, or a 413 if there would be none without them."""
        budget = self._budget
        if not budget.fits(self, size):
            raise budget.full() if size <= budget.total * LARGE_SHARE else self._too_large(size)
        budget.set_size(self, size)

    def grow_to(self, size: int) -> None:
        """Like `resize`, but what was reserved stays, since the work that it is for may not be over."""
        self.resize(max(size, self.size))

    async def reserve(self, size: int) -> None:
        """For short work, such as tokenizing, which is worth a wait. `size` is a worst case, so it may be cut."""
        budget = self._budget
        size = max(min(size, int(budget.total * RESERVATION_SHARE)), self.size)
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

    def _too_large(self, size: int) -> HTTPException:
        problem = f"The request needs over {size} bytes, too many for a request_memory_bytes of {self._budget.total}"
        return HTTPException(413, f"{problem}: send less, or ask for fewer answers or logprobs")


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
            charge.end_receiving()
            if not charge.has_ended_well:
                self._budget.note_garbage(charge.size)
            self._budget.set_size(charge, 0)
