"""Notices a rank that has died or hangs. The others would wait for it forever, so all are then ended."""

import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from asyncllm.ranks.channels import PULSE, PULSE_SECONDS

START_SECONDS = 600  # the least patience at start, when ranks import, read and compile at different speeds
CAUSE_SECONDS = 1  # how long a rank's death may take to show here, after a connection to it has broken
_ADVICE = ". If it is only slow, raise --distributed-timeout-seconds"


class RankError(RuntimeError):
    """A rank has failed, and the engine with it."""


class Watchdog:
    """Any thread may call it."""

    def __init__(self, pulses: Sequence[socket.socket], on_failure: Callable[[RankError], None]) -> None:
        """`pulses` are those of the ranks from 1 on. `on_failure` is called once, and must wake all who wait."""
        self.patience_seconds: float = START_SECONDS
        self._pulses, self._on_failure = pulses, on_failure
        self._lock, self._has_failed, self._cause = threading.Lock(), threading.Event(), ""
        self._now = 0.0  # stands still while this process is suspended, so that the wait is not held against a rank
        self._deadlines: dict[object, float] = {}
        self._thread = threading.Thread(target=self._watch, name="asyncllm-watchdog", daemon=True)
        self._thread.start()

    @contextmanager
    def waiting(self, factor: float = 1) -> Iterator[None]:
        """For a wait on other ranks. It finds one that still has a pulse, but whose work is stuck."""
        self._deadlines[wait := object()] = self._now + factor * self.patience_seconds
        try:
            yield
        finally:
            del self._deadlines[wait]

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work that all ranks take part in. After any error in it they are out of step, so that ends them all."""
        self._check()
        try:
            yield
        except Exception as error:
            self._fail(self.find_cause() or f"rank 0 has failed: {error!r}")
            raise RankError(self._cause) from error
        self._check()  # on a GPU, a collective that was aborted ends as if it had worked

    def find_cause(self) -> str:
        """After an error here: what has happened to another rank, if anything has."""
        self._has_failed.wait(CAUSE_SECONDS)
        return self._cause

    def stop(self) -> None:
        """From here on, a rank's end is no failure. The watch ends within a pulse, or once a connection closes."""
        self._set_cause("the engine was shut down")

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _check(self) -> None:
        if self._cause:
            raise RankError(self._cause)

    def _set_cause(self, cause: str) -> bool:
        with self._lock:
            if is_first := not self._cause:
                self._cause = cause
                self._has_failed.set()
        return is_first

    def _fail(self, cause: str) -> None:
        if self._set_cause(cause):
            self._on_failure(RankError(cause))

    def _watch(self) -> None:
        heard_at, looked_at = dict.fromkeys(range(1, len(self._pulses) + 1), 0.0), time.monotonic()
        with selectors.DefaultSelector() as selector:
            for rank, pulse in enumerate(self._pulses, 1):
                selector.register(pulse, selectors.EVENT_READ, rank)
            while not self._has_failed.is_set():
                for key, _ in selector.select(PULSE_SECONDS):
                    heard_at[key.data] = self._now
                    self._listen(key.data)
                before, looked_at = looked_at, time.monotonic()
                self._now += min(looked_at - before, 2 * PULSE_SECONDS)
                for rank, at in heard_at.items():
                    if self._now > at + self.patience_seconds:
                        self._fail(f"rank {rank} has shown no sign of life for {self.patience_seconds:g} s{_ADVICE}")
                # A silent rank also keeps the others waiting. The slack lets it be found, and named, first.
                if self._now > min(self._deadlines.copy().values(), default=self._now) + 4 * PULSE_SECONDS:
                    self._fail(f"a rank hangs: rank 0 has waited too long for the others{_ADVICE}")

    def _listen(self, rank: int) -> None:
        try:
            heard = self._pulses[rank - 1].recv(2**16)
        except OSError:
            heard = b""
        if not heard:
            self._fail(f"rank {rank} has exited")
        elif words := heard.strip(PULSE):
            self._fail(f"rank {rank} has failed: {words.decode(errors='replace')}")
