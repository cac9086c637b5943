"""What is done around every call to a tier's store: the deadline, the circuit breakers, the counts and the warnings."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from asyncllm.connectors.store import PartialOutageError, StoreError
from asyncllm.connectors.tiers.breaker import CircuitBreaker

logger = logging.getLogger(__name__)
T = TypeVar("T")

SLOWEST_RATE = 10e6  # in bytes a second; a store that transfers more slowly than this misses its deadlines
WARNING_SECONDS = 60.0  # the least time between two warnings about a store that fails now and then
OUTCOMES = ("loaded", "late", "missing", "corrupt", "stored", "dropped")


def safe_cause(error: Exception) -> str:
    """Another exception's text might hold a password. A StoreError's never does."""
    return str(error) if isinstance(error, StoreError) else type(error).__name__


@dataclass
class TierStats:
    name: str
    # Reads and writes have separate breakers, because a store that is full or read-only still serves what it has.
    reads: CircuitBreaker
    writes: CircuitBreaker
    objects: dict[str, int] = field(default_factory=lambda: dict.fromkeys(OUTCOMES, 0))
    moved: dict[str, int] = field(default_factory=lambda: {"read": 0, "write": 0})  # in bytes
    hit_tokens: int = 0
    errors: int = 0
    queued_bytes: int = 0  # of the copies that wait to be written
    backlog_bytes: int = 0  # of the KV that waits in the local cache, to be copied or to be checked
    used_bytes: int | None = None  # the store's size when it was last measured


@dataclass
class CallGuard:
    stats: TierStats
    chunk_bytes: int
    call_seconds: float
    on_success: Callable[[str, float], None]  # is given the call's kind, and the seconds that it took
    on_failure: Callable[[], None]
    # For each kind of call, the last time that one started or that none was waiting.
    _active_at: dict[str, float] = field(default_factory=dict, init=False)
    _warned_at: float = field(default=-math.inf, init=False)

    async def call(self, kind: str, breaker: CircuitBreaker, call: Awaitable[T], keys: int = 1) -> T:
        """Await a "lookup", "get" or "put" under its deadline, and turn every failure into a StoreError.

        A lookup of many `keys` gets up to five times as long, since a store may have to ask for each in turn.
        """
        transfer, started = kind != "lookup", time.monotonic()
        self._active_at["write" if breaker is self.stats.writes else kind] = started
        try:
            async with asyncio.timeout(self._deadline_seconds(transfer) * min(1 + (keys - 1) / 16, 5)):
                result = await call
        except PartialOutageError:
            self.stats.errors += 1
            raise
        except Exception as error:
            was_healthy = not (self.stats.reads.failures or self.stats.writes.failures)
            if was_healthy and started - self._warned_at > WARNING_SECONDS:
                self._warned_at = started
                cause = safe_cause(error)
                logger.warning("A %s at %s has failed, which fails no request: %r", kind, self.stats.name, cause)
            self.stats.errors += 1
            self.on_failure()
            breaker.fail(transfer)
            raise StoreError from error
        if breaker.is_tripped and transfer:
            logger.info("%s works again", self.stats.name)
        breaker.succeed(transfer)
        self.on_success(kind, time.monotonic() - started)
        return result

    def stalled_seconds(self, has_waiting_work: dict[str, bool]) -> float:
        """By how many seconds the most delayed kind of work is overdue. It is negative if none is.

        The kinds are "write", "get" and "lookup". The count for a kind starts again whenever it has no waiting work.
        """
        now = time.monotonic()
        self._active_at |= {kind: now for kind, waits in has_waiting_work.items() if not waits}
        return now - min(self._active_at.values()) - self._deadline_seconds(transfer=True)

    def reset_stall(self) -> None:
        self._active_at = dict.fromkeys(("write", "get", "lookup"), time.monotonic())

    def _deadline_seconds(self, transfer: bool) -> float:
        return self.call_seconds + transfer * self.chunk_bytes / SLOWEST_RATE
