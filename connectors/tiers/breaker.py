"""A circuit breaker, which keeps callers from waiting on a server that keeps failing."""

import time

TRIP_FAILURES = 3
BACK_OFF_SECONDS = (0.1, 5.0)  # how long it stays open the first time, and at most; the time doubles in between


class CircuitBreaker:
    """It only keeps the state. Its callers decide what to skip.

    closed     Calls go ahead. `TRIP_FAILURES` failures in a row trip it.
    open       It is tripped, and no call should be made for another `wait_seconds`.
    half-open  It is tripped, but the wait is over. A success closes it, and a failure opens it for twice as long.
    """

    def __init__(self, back_off_seconds: tuple[float, float] = BACK_OFF_SECONDS) -> None:
        self._back_off_seconds = back_off_seconds
        self.failures = 0  # since the last success
        self._transfers_fail = False
        self._back_off = self._retry_at = 0.0

    @property
    def is_tripped(self) -> bool:
        return self.failures >= TRIP_FAILURES

    @property
    def wait_seconds(self) -> float:
        return max(self._retry_at - time.monotonic(), 0.0)

    def fail(self, transfer: bool) -> None:
        """`transfer` is true for a get or a put, and false for a call that moves no chunk."""
        self._transfers_fail |= transfer
        if self.wait_seconds:  # Calls that were under way when it opened must not each lengthen the wait.
            return
        self.failures += 1
        if self.is_tripped:
            first, longest = self._back_off_seconds
            self._back_off = min(2 * self._back_off or first, longest)
            self._retry_at = time.monotonic() + self._back_off

    def succeed(self, transfer: bool) -> None:
        """A store may answer lookups and still fail every transfer, so only a transfer makes up for a failed one."""
        if transfer or not self._transfers_fail:
            self.failures, self._transfers_fail = 0, False
            self._back_off = self._retry_at = 0.0
