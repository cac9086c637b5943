"""What an engine believes about a store: whether it is up, and which chunks it holds."""

import time
from collections import OrderedDict

TRIP_FAILURES = 3
BACK_OFF_SECONDS = (0.1, 5.0)  # the first wait once tripped, which doubles, and the longest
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
        while self._times and (len(self._times) > MAX_NOTES or next(iter(self._times)) not in self):
            self._times.popitem(last=False)

    def discard(self, key: bytes) -> None:
        self._times.pop(key, None)

    def clear(self) -> None:
        self._times.clear()


class Breaker:
    """Trips on a run of failures. It is then open for `wait_seconds`, and after that on trial until a call ends."""

    def __init__(self, back_off_seconds: tuple[float, float] = BACK_OFF_SECONDS) -> None:
        self._back_off_seconds = back_off_seconds
        self.failures = 0  # in a row
        self._transfers_fail = False
        self._back_off = self._retry_at = 0.0

    @property
    def is_tripped(self) -> bool:
        return self.failures >= TRIP_FAILURES

    @property
    def wait_seconds(self) -> float:
        return max(self._retry_at - time.monotonic(), 0.0)

    def fail(self, transfer: bool) -> None:
        self._transfers_fail |= transfer
        if self.wait_seconds:  # the calls that were under way when it opened
            return
        self.failures += 1
        if self.is_tripped:
            first, longest = self._back_off_seconds
            self._back_off = min(2 * self._back_off or first, longest)
            self._retry_at = time.monotonic() + self._back_off

    def succeed(self, transfer: bool) -> None:
        if transfer or not self._transfers_fail:  # a store that answers lookups may still fail at every transfer
            self.failures, self._transfers_fail = 0, False
            self._back_off = self._retry_at = 0.0
