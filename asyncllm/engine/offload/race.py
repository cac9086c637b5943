"""Who fills which of a prompt's blocks: the steps, from the front, or a load. A state machine, told the time.

A block goes to whoever gets there first, and never to both. Steps own all that is `planned`. The load claims a chunk
only once its bytes are here, and the steps stop short of a claim until it is settled, and then skip it.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.types.errors import StartupError

# Steps wait for a load this long, plus a share of the time that computing it would take: all that a bad store costs.
GRACE_MS = 30
GRACE_VARIABLE = "ASYNCLLM_KV_GRACE_MS"
PATIENCE_SHARE = 0.07
# Each chunk that lands buys more waiting, worth this share of the time that it saves.
CREDIT_SHARE = 0.5
# The first step against a late load is short, in case the load is about to land. Later ones double.
FIRST_STEP_SECONDS = 0.025
FIRST_STEP_ROWS = 64


def grace_seconds() -> float:
    text = os.environ.get(GRACE_VARIABLE) or str(GRACE_MS)
    if not (text.isascii() and text.isdigit() and len(text) <= 9):
        raise StartupError(f"{GRACE_VARIABLE} must be a whole number of milliseconds, got {text!r}")
    return int(text) / 1000


class Rules(NamedTuple):
    chunk_size: int
    block_size: int
    grace_seconds: float


class Race:
    def __init__(self, sequence: Sequence, rules: Rules, token_seconds: float, now: float) -> None:
        chunk_size, block_size, self._grace = rules
        self.sequence = sequence
        self.chunks = range(sequence.planned // chunk_size, len(sequence.tokens) // chunk_size)
        self.is_over = False
        self._chunk_size, self._block_size, self._token_seconds = chunk_size, block_size, token_seconds
        # The last token is always computed, for its logits.
        self._end = min(self.chunks.stop * chunk_size, len(sequence.tokens) - 1)
        self.patience = self._grace + PATIENCE_SHARE * token_seconds * (self._end - sequence.planned)
        self.deadline = now + self.patience
        self._claims: dict[int, range] = {}  # positions, by chunk
        self._landed: set[int] = set()
        self._claimed_tokens = 0  # that the sequence has yet to skip
        self._free_tokens = sequence.planned  # that it has without computing them

    def wants(self, index: int) -> bool:
        return not self.is_over and index not in self._claims and bool(self._unplanned(index))

    def claim(self, index: int) -> list[int]:
        """For a chunk that it `wants`: the blocks to fill, with -1 for each that is shared or that the steps have."""
        span = self._claims[index] = self._unplanned(index)
        self._claimed_tokens += len(span)
        count, first = self._chunk_size // self._block_size, span.start // self._block_size
        return [-1] * (first - index * count) + self.sequence.blocks[first : (index + 1) * count].tolist()

    def settle(self, index: int, landed: bool) -> int:
        """Nothing writes to a claim's blocks any more. Returns the tokens that it has supplied."""
        if landed and not self.is_over:
            self._landed.add(index)
            return len(self._claims[index])
        self._claimed_tokens -= len(self._claims.pop(index))
        return 0

    def credit(self, tokens: int, now: float) -> None:
        """It never waits longer for what is left than a share of the time to compute that."""
        left = self._end - self.sequence.planned - self._claimed_tokens
        worth = CREDIT_SHARE * self._token_seconds
        self.deadline = min(self.deadline + worth * tokens, now + self._grace + worth * left)

    def steer(self, may_come: Callable[[int], bool], is_due: Callable[[int], bool], now: float) -> None:
        """Skip what has landed, and set how far steps may go. They wait only for a chunk that `is_due`."""
        sequence = self.sequence
        self._skip_landed()
        # From what is computed, or a second step would queue behind the first before the load had its chance.
        done = sequence.computed
        reach = done + max(FIRST_STEP_ROWS, int(FIRST_STEP_SECONDS / self._token_seconds), done - self._free_tokens)
        reach += -reach % self._block_size
        stops: list[int] = []
        for index in range(sequence.planned // self._chunk_size, self.chunks.stop):
            if stops and min(stops) <= index * self._chunk_size:
                break
            if index in self._claims:
                stops.append(self._claims[index].start)
            elif may_come(index) and (span := self._unplanned(index)):
                waits = now < self.deadline and is_due(index)
                stops.append(span.start if waits else max(span.start, reach))
        self.is_over = not stops
        sequence.limit = min(stops) if stops and min(stops) < len(sequence.tokens) else None

    def _skip_landed(self) -> None:
        sequence = self.sequence
        while (index := sequence.planned // self._chunk_size) in self._landed:
            span = self._claims[index]
            if sequence.computed != span.start:
                return
            self._landed.remove(index)
            del self._claims[index]
            self._claimed_tokens -= len(span)
            self._free_tokens += len(span)
            sequence.skip_to(span.stop)

    def _unplanned(self, index: int) -> range:
        """The chunk's positions, from the first block that no step has touched."""
        untouched = -(-self.sequence.planned // self._block_size) * self._block_size
        return range(max(index * self._chunk_size, untouched), min((index + 1) * self._chunk_size, self._end))
