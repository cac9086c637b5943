"""Decides, for each block of a prompt, whether a step computes it or a load from a store fills it.

Waiting for a store is only worth it if the store is faster than computing, and nobody knows that in advance. So both
start on the same prompt: the steps from its front, and the load from its back. They race until they meet.

1. At first the sequence's steps wait, since a healthy store is far faster and would be slowed by sharing the cores.
   Other sequences go on. The wait ends at a deadline, even if the store is dead. Each loaded chunk moves the deadline.
2. After the deadline the steps start, with a short one first in case the load was only a little late.
3. No block is written by both. The steps own every position that is `planned`. The load claims a chunk's blocks only
   once its bytes have arrived, and only those that the steps don't own. The steps stop short of a claim until its copy
   has settled. Then they skip it, or compute it if it was corrupt.

This is a state machine: it does no I/O, and is told the time.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.types.errors import StartupError

# The first deadline is the grace, plus a share of the time that computing the prompt would take.
GRACE_MS = 30
GRACE_VARIABLE = "ASYNCLLM_KV_GRACE_MS"
WAIT_SHARE = 0.07
# A chunk that arrives moves the deadline out by this share of the time that it has saved.
CREDIT_SHARE = 0.5
# The first step after the deadline takes about this long. Each later one doubles what has been computed.
FIRST_STEP_SECONDS = 0.025
FIRST_STEP_ROWS = 64


def grace_seconds() -> float:
    text = os.environ.get(GRACE_VARIABLE) or str(GRACE_MS)
    if not (text.isascii() and text.isdigit() and len(text) <= 9):
        raise StartupError(f"{GRACE_VARIABLE} must be a whole number of milliseconds, got {text!r}")
    return int(text) / 1000


class RaceRules(NamedTuple):
    chunk_size: int
    block_size: int
    grace_seconds: float
    first_step_rows: int = FIRST_STEP_ROWS  # the fewest rows of the first step after the deadline


class Race:
    def __init__(self, sequence: Sequence, rules: RaceRules, token_seconds: float, now: float) -> None:
        """`token_seconds` is how long the steps take for one token."""
        self._chunk_size, self._block_size, self._grace, self._first_step_rows = rules
        self._token_seconds = token_seconds
        self.sequence = sequence
        self.chunks = range(sequence.planned // self._chunk_size, len(sequence.tokens) // self._chunk_size)
        self.is_over = False
        # The last token is always computed, since no store has its logits.
        self._end = min(self.chunks.stop * self._chunk_size, len(sequence.tokens) - 1)
        self.initial_wait_seconds = self._grace + WAIT_SHARE * token_seconds * (self._end - sequence.planned)
        self.deadline = now + self.initial_wait_seconds
        self._claims: dict[int, range] = {}  # by chunk: the positions that the load owns
        self._loaded: dict[int, str] = {}  # the claims that are filled but not yet skipped, each with its store
        self._claimed_tokens = 0
        self._skipped_tokens = sequence.planned  # that came from the local cache or from the load

    def wants(self, index: int) -> bool:
        return not self.is_over and index not in self._claims and bool(self._unplanned(index))

    def claim(self, index: int) -> list[int]:
        """Take a chunk that it `wants`. Returns its blocks, with -1 for each that the load must leave alone."""
        span = self._claims[index] = self._unplanned(index)
        self._claimed_tokens += len(span)
        count, first = self._chunk_size // self._block_size, span.start // self._block_size
        return [-1] * (first - index * count) + self.sequence.blocks[first : (index + 1) * count].tolist()

    def settle(self, index: int, store: str | None) -> int:
        """A claim's copy has ended. `store` is None if it failed. Returns how many tokens it has supplied."""
        if store is not None and not self.is_over:
            self._loaded[index] = store
            return len(self._claims[index])
        self._claimed_tokens -= len(self._claims.pop(index))
        return 0

    def credit(self, tokens: int, now: float) -> None:
        """Move the deadline out for loaded tokens, but never further than the tokens still missing are worth."""
        missing = self._end - self.sequence.planned - self._claimed_tokens
        worth = CREDIT_SHARE * self._token_seconds
        self.deadline = min(self.deadline + worth * tokens, now + self._grace + worth * missing)

    def update(self, may_come: Callable[[int], bool], is_expected: Callable[[int], bool], now: float) -> None:
        """Skip what has been loaded, and set how far the steps may go.

        `may_come(i)` says that some tier may still supply chunk i, and `is_expected(i)` that a healthy one may. Steps
        wait only for an expected chunk.
        """
        sequence = self.sequence
        self._skip_loaded()
        # Each step doubles the tokens computed so far, so that the load can still supply the rest. That is counted from
        # `computed` and not `planned`, so that the load gets a chance between one step and the next.
        done = sequence.computed
        first_step = max(self._first_step_rows, int(FIRST_STEP_SECONDS / self._token_seconds))
        compute_until = done + max(first_step, done - self._skipped_tokens)
        compute_until += -compute_until % self._block_size
        stops: list[int] = []
        for index in range(sequence.planned // self._chunk_size, self.chunks.stop):
            if stops and min(stops) <= index * self._chunk_size:
                break
            if index in self._claims:
                stops.append(self._claims[index].start)
            elif may_come(index) and (span := self._unplanned(index)):
                waits = now < self.deadline and is_expected(index)
                stops.append(span.start if waits else max(span.start, compute_until))
        self.is_over = not stops
        sequence.load_boundary = min(stops) if stops and min(stops) < len(sequence.tokens) else None

    def cancel(self) -> None:
        """The sequence is giving up its blocks. Chunks that still arrive are not wanted."""
        self.is_over, self.sequence.load_boundary = True, None

    def _skip_loaded(self) -> None:
        sequence = self.sequence
        while (index := sequence.planned // self._chunk_size) in self._loaded:
            span = self._claims[index]
            if sequence.computed != span.start:  # a step is still writing the blocks before it
                return
            del self._claims[index]
            self._claimed_tokens -= len(span)
            self._skipped_tokens += len(span)
            sequence.skip_loaded(span.stop, self._loaded.pop(index))

    def _unplanned(self, index: int) -> range:
        """The chunk's positions, from the first block that no step has touched."""
        untouched = -(-self.sequence.planned // self._block_size) * self._block_size
        return range(max(index * self._chunk_size, untouched), min((index + 1) * self._chunk_size, self._end))
