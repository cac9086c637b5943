"""What the offloader believes about its store: whether it is up, and which chunks it holds."""

import asyncio
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable
from typing import TypeVar

from asyncllm.connectors.store import StoreError

logger = logging.getLogger(__name__)
T = TypeVar("T")

CALL_SECONDS = 2.0  # a call's deadline, to which the time for its bytes at SLOWEST_RATE is added
SLOWEST_RATE = 10e6
BACK_OFF_SECONDS = (0.1, 5.0)  # the first wait after a failure, which doubles, and the longest
NOTE_SECONDS = 60.0  # a store may evict, so what it was seen to hold is believed only this long
MAX_NOTES = 2**16


class Notes:
    """A set of keys that forgets the old ones."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._times: OrderedDict[bytes, float] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._times and time.monotonic() - self._times[key] < self._seconds

    def add(self, key: bytes) -> None:
        self._times[key] = time.monotonic()
        self._times.move_to_end(key)
        if len(self._times) > MAX_NOTES:
            self._times.popitem(last=False)

    def discard(self, key: bytes) -> None:
        self._times.pop(key, None)


class BackOff:
    def __init__(self) -> None:
        self._seconds = self._retry_at = 0.0

    @property
    def wait_seconds(self) -> float:
        return max(self._retry_at - time.monotonic(), 0.0)

    @property
    def is_failing(self) -> bool:
        return self._seconds > 0

    def fail(self) -> None:
        if not self.wait_seconds:  # calls that fail together count once
            first, longest = BACK_OFF_SECONDS
            self._seconds = min(2 * self._seconds or first, longest)
            self._retry_at = time.monotonic() + self._seconds

    def succeed(self) -> None:
        self._seconds = 0.0


class StoreHealth:
    def __init__(self) -> None:
        self.errors = 0
        self.held = Notes(NOTE_SECONDS)
        self.unreadable = Notes(math.inf)  # the store may claim to have these, so they are written without asking
        # Apart, because a store that is full or read-only still serves what it has.
        self.reads, self.writes = BackOff(), BackOff()

    async def call(self, side: BackOff, call: Awaitable[T], nbytes: int = 0) -> T:
        """Put a deadline on a call to the store, and turn every failure into a StoreError."""
        try:
            async with asyncio.timeout(CALL_SECONDS + nbytes / SLOWEST_RATE):
                result = await call
        except Exception as error:
            if not (self.reads.is_failing or self.writes.is_failing):
                logger.warning("The KV store has failed, so what it can't supply is computed: %r", error)
            self.errors += 1
            self.held = Notes(NOTE_SECONDS)  # it may come back empty
            side.fail()
            raise StoreError from error
        if nbytes:  # a store that answers lookups may still fail at every transfer
            side.succeed()
        return result
