"""Decides, for each block of a prompt, whether a step computes it or a load from a store fills it.

Waiting for a store is only worth it if the store is faster than computing, and nobody knows that in advance. So both
start on the same prompt: the steps from its front, and the load from its back. They race until they meet.

1. At first the sequence's steps wait, since a healthy store is far faster and would be slowed by sharing the cores.
   Other sequences go on. The wait ends at a deadline, even if the store is dead. Each loaded chunk moves the deadline.
2. After the deadline the steps start, with a short one first in case the load was only a little late.
3. No block is written by both. The steps own every position that is `planned`. The load claims an object's blocks only
   once its bytes have arrived, and only those that nobody owns yet. The steps stop short of a claim until its copy has
   settled. Then they skip it, or compute it if it was corrupt.

An object is a chunk or a tail, and is named here by its span of positions (see `kvcache.spans`). Models with
windows or several cache groups follow the same rules in `window_race.py`.

This is a state machine: it does no I/O, and is told the time.
"""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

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

Object = TypeVar("Object")  # what a race names an object by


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


class Offer(NamedTuple):
    """An object that some tier may still supply."""

    span: range
    is_expected: bool  # whether that tier is healthy; the steps wait only for such an offer


class BaseRace(ABC, Generic[Object]):
    """How long the steps wait, and how fast they go after that."""

    def __init__(self, sequence: Sequence, stop: int, rules: RaceRules, token_seconds: float, now: float) -> None:
        """No store has anything beyond the position `stop`. `token_seconds` is how long the steps take for a token."""
        self._chunk_size, self._block_size, self._grace, self._first_step_rows = rules
        self._token_seconds = token_seconds
        self.sequence = sequence
        self.span = range(sequence.planned, stop)
        self.is_over = False
        self._began_at = now
        # The last token is always computed, since no store has its logits.
        self._end = min(stop, len(sequence.tokens) - 1)
        self.initial_wait_seconds = self._grace + WAIT_SHARE * token_seconds * (self._end - sequence.planned)
        self.deadline = now + self.initial_wait_seconds
        self._skipped_tokens = sequence.planned  # that came from the local cache or from the load

    @abstractmethod
    def wants(self, stored: Object, /) -> bool: ...

    @abstractmethod
    def claim(self, stored: Object, /) -> list[int]:
        """Take an object that it `wants`. Returns its blocks, with -1 for each that the load must leave alone."""

    @abstractmethod
    def settle(self, stored: Object, store: str | None, /) -> int:
        """A claim's copy has ended. `store` is None if it failed. Returns how many tokens it has supplied."""

    def credit(self, tokens: int, now: float) -> None:
        """Move the deadline out for loaded tokens, but never further than the tokens still missing are worth."""
        worth = CREDIT_SHARE * self._token_seconds
        self.deadline = min(self.deadline + worth * tokens, now + self._grace + worth * self._missing_tokens())

    def cancel(self) -> None:
        """The sequence is giving up its blocks. Chunks that still arrive are not wanted."""
        self.is_over, self.sequence.load_boundary = True, None

    @abstractmethod
    def _missing_tokens(self) -> float: ...

    def _note_time(self, now: float) -> None:
        if not self.sequence.preemptions:
            self.sequence.load_times = self._began_at, now

    def _compute_until(self) -> int:
        """Each step doubles the tokens computed so far, so that the load can still supply the rest.

        That is counted from `computed` and not `planned`, so that the load gets a chance between one step and the next.
        """
        done = self.sequence.computed
        first_step = max(self._first_step_rows, int(FIRST_STEP_SECONDS / self._token_seconds))
        position = done + max(first_step, done - self._skipped_tokens)
        return position + -position % self._block_size

    def _set_boundary(self, stops: list[int]) -> None:
        self.is_over = not stops
        self.sequence.load_boundary = min(stops) if stops and min(stops) < len(self.sequence.tokens) else None


class Race(BaseRace[range]):
    """For a model with one cache group, which keeps every token."""

    def __init__(self, sequence: Sequence, stop: int, rules: RaceRules, token_seconds: float, now: float) -> None:
        super().__init__(sequence, stop, rules, token_seconds, now)
        # By chunk, and then by object: the positions that the load owns.
        self._claims: defaultdict[int, dict[range, range]] = defaultdict(dict)
        # The claims that are filled but not yet skipped, by their first position: the object, and its store.
        self._loaded: dict[int, tuple[range, str]] = {}
        self._claimed_tokens = 0

    def wants(self, span: range) -> bool:
        return not self.is_over and bool(self._unowned(span))

    def claim(self, span: range) -> list[int]:
        claim = self._claims_near(span)[span] = self._unowned(span)
        self._claimed_tokens += len(claim)
        first, owned, stop = (position // self._block_size for position in (span.start, claim.start, span.stop))
        return [-1] * (owned - first) + self.sequence.tables.blocks[owned:stop].tolist()

    def settle(self, span: range, store: str | None) -> int:
        claims = self._claims_near(span)
        if store is not None and not self.is_over:
            self._loaded[claims[span].start] = span, store
            return len(claims[span])
        self._claimed_tokens -= len(claims.pop(span))
        return 0

    def update(self, offers_in: Callable[[int], Iterable[Offer]], now: float) -> None:
        """Skip what has been loaded, and set how far the steps may go. `offers_in` takes a chunk's index."""
        sequence = self.sequence
        self._note_time(now)
        self._skip_loaded()
        compute_until = self._compute_until()
        stops: list[int] = []
        for index in range(sequence.planned // self._chunk_size, -(-self._end // self._chunk_size)):
            if stops and min(stops) <= index * self._chunk_size:
                break
            stops += (claim.start for claim in self._claims[index].values())
            for span, is_expected in offers_in(index):
                if unowned := self._unowned(span):
                    waits = now < self.deadline and is_expected
                    stops.append(unowned.start if waits else max(unowned.start, compute_until))
        self._set_boundary(stops)

    def _missing_tokens(self) -> float:
        return self._end - self.sequence.planned - self._claimed_tokens

    def _skip_loaded(self) -> None:
        sequence = self.sequence
        # While `computed` is behind `planned`, a step is still writing the blocks before the claim.
        while sequence.computed == sequence.planned and sequence.planned in self._loaded:
            span, store = self._loaded.pop(sequence.planned)
            claim = self._claims_near(span).pop(span)
            self._claimed_tokens -= len(claim)
            self._skipped_tokens += len(claim)
            sequence.skip_loaded(claim.stop, store)

    def _unowned(self, span: range) -> range:
        """The object's positions, from the first block behind those that a step has touched or a claim owns.

        Claims matter here when one tier has a whole chunk, and another has tails of it.
        """
        untouched = -(-self.sequence.planned // self._block_size) * self._block_size
        claimed = [claim.stop for claim in self._claims_near(span).values() if claim.start < span.stop]
        return range(max(span.start, untouched, *claimed), min(span.stop, self._end))

    def _claims_near(self, span: range) -> dict[range, range]:
        return self._claims[span.start // self._chunk_size]
