"""One budget in bytes for all that open requests hold: their bodies, prompts, answers and responses.

Each request has a `Charge`, which is an estimate of its memory from its first byte to its last. A size that is known
in advance is charged before it is allocated. The length of an answer is not known, so answers are measured as they
grow, and the largest requests are ended if the total goes over the budget.
"""

import asyncio
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import anyio
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from asyncllm.server.http.admission import unavailable
from asyncllm.server.http.limits import DEFAULT_LIMITS, HttpLimits
from asyncllm.types.heap import release_freed_memory

# A large request may fill the budget only up to LARGE_SHARE, which leaves room for ordinary ones. Those may fill it up
# to ORDINARY_SHARE, which leaves room for running answers to grow.
LARGE_SHARE, ORDINARY_SHARE = 3 / 4, 7 / 8
LARGE_FROM = 1 / 128  # a request is large if it needs more than this share of the budget
# The limits for all unparsed bodies together, and for any one reservation. The two add up to LARGE_SHARE, so requests
# that hold their bodies while they wait for a reservation can't deadlock.
BODIES_SHARE = RESERVATION_SHARE = LARGE_SHARE / 2
GARBAGE_SHARE = 1 / 8  # when this much may be left unreclaimed, we collect garbage or trim the heap


class MemoryBudget:
    def __init__(self, total: int, limits: HttpLimits = DEFAULT_LIMITS) -> None:
        self.total = total
        self.limits = limits
        self.used = 0
        self.in_bodies = 0  # the part of `used` that is unparsed bodies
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
        """Counts the memory of a request that ended in an exception, which can leave it in a reference cycle.

        Python collects cycles after a number of new objects, whatever their size. So without a collection of our own,
        a few large requests could pile up far past the budget.
        """
        self._garbage += size
        if self._garbage > self.total * GARBAGE_SHARE:
            self._garbage = 0
            asyncio.get_running_loop().call_soon(gc.collect)

    def _note_freed(self, size: int) -> None:
        """Returns freed memory to the system. glibc keeps it for each thread, so the threads' peaks would add up."""
        self._freed += size * (size > self.total * LARGE_FROM)
        if self._freed > self.total * GARBAGE_SHARE:
            self._freed = 0
            threading.Thread(target=release_freed_memory, name="asyncllm-trim").start()

    def fits(self, charge: "Charge", size: int) -> bool:
        share = LARGE_SHARE if size > self.total * LARGE_FROM else ORDINARY_SHARE
        return size <= charge.size or self.used - charge.size + size <= self.total * share

    @contextmanager
    def measuring(self, charge: "Charge", measure: Callable[[], int]) -> Iterator[None]:
        self._timer = self._timer or self._measure_later()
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
            self.set_size(charge, charge.body_size)  # at once, or the next check would end another request too
            raise self.full()
        self.set_size(charge, measure())

    def _measure_later(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self.limits.measure_seconds, self._measure)

    def _measure(self) -> None:
        self._timer = self._measure_later()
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
        self.body_size = 0  # the part of `size` that the request and its parsed body hold until the end
        self.has_ended_well = False  # the route sets it; if it stays false, the memory is counted as garbage
        self._budget = budget
        self._received = 0

    def receive(self, size: int) -> None:
        """Charges for `size` more bytes of the body.

        A body must leave room for another of its own size, so stalled uploads can never shut out a smaller one.
        """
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
        """Raises a 503 if other requests leave no room, or a 413 if the size would not fit even without them."""
        budget = self._budget
        if not budget.fits(self, size):
            raise budget.full() if size <= budget.total * LARGE_SHARE else self._too_large(size)
        budget.set_size(self, size)

    def grow_to(self, size: int) -> None:
        """Like `resize`, but never shrinks, so a reservation is kept for work that may still be going on."""
        self.resize(max(size, self.size))

    async def reserve(self, size: int) -> None:
        """Like `grow_to`, but waits for room. It is for short work, such as tokenizing, so room soon comes free.

        `size` is a worst case, so it is capped at RESERVATION_SHARE instead of being refused.
        """
        budget = self._budget
        size = max(min(size, int(budget.total * RESERVATION_SHARE)), self.size)
        if budget.fits(self, size):
            return budget.set_size(self, size)
        budget.waiting[self] = size, (granted := asyncio.Event())
        try:
            with anyio.move_on_after(budget.limits.memory_wait_seconds):
                await granted.wait()
        finally:
            budget.waiting.pop(self, None)
        if not granted.is_set():
            raise budget.full()

    @contextmanager
    def growing(self, measure: Callable[[], int]) -> Iterator[None]:
        """Keeps the charge at what `measure` reports. If answers outgrow the budget, the largest get a 503."""
        with self._budget.measuring(self, lambda: self.body_size + measure()):
            yield

    def _too_large(self, size: int) -> HTTPException:
        problem = f"The request needs over {size} bytes, too many for a request_memory_bytes of {self._budget.total}"
        return HTTPException(413, f"{problem}: send less, or ask for fewer answers or logprobs")


current_charge: ContextVar[Charge] = ContextVar("current_charge")


class Charging:
    """Middleware that gives each request a charge, and releases it however the request ends."""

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
