"""Which guessed tokens are worth a row of a step. The scheduler's `Drafter`; see docs/speculation.md."""

import heapq
from collections.abc import Callable, Iterator
from itertools import islice
from operator import attrgetter

from asyncllm.engine.scheduling.ngram_proposer import NgramProposer
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.engine.scheduling.step import Step
from asyncllm.worker.messages import PENDING_TOKEN, SequenceInput

LONGEST_DRAFT = 16
LEAST_GAIN = 1.03  # covers what the steps' times don't show: the loop's work while no step is in flight
BACKLOG_A_STEP = 512  # prompt tokens indexed, for all sequences together
MOST_INDEXED = 2**17  # tokens, for all sequences together. Each takes up to about 250 bytes

# How many times longer a step takes for that many drafted rows.
Slowdown = Callable[[int], float]
_Guesses = Iterator[tuple[float, int]]


class Speculator:
    def __init__(self, slowdown: Callable[[list[SequenceInput]], Slowdown | None]) -> None:
        """`slowdown` gives None while it can't tell."""
        self._slowdown = slowdown
        self._guessers: dict[Sequence, NgramProposer] = {}

    def draft(self, step: Step) -> dict[int, list[int]]:
        if step.rows > len(step.work):  # a prompt has the spare time
            return {}
        offers: dict[int, _Guesses] = {}
        backlog = BACKLOG_A_STEP
        for index, (sequence, work) in enumerate(zip(step.sequences, step.work, strict=True)):
            if room := min(sequence.room_for_drafts(), LONGEST_DRAFT):
                if (guesser := self._guessers.get(sequence)) is None:
                    guesser = self._guessers[sequence] = NgramProposer(sequence.tokens)
                backlog -= guesser.follow(backlog)
                # The token that is still being drawn needs no guess, but those behind it rest on one.
                skipped = work.tokens[0] == PENDING_TOKEN
                offers[index] = islice(guesser.guesses(), skipped, skipped + room)
        if offers:
            self._keep_to_the_cap()
        slowdown = self._slowdown(step.work) if offers else None
        return _choose(offers, step.rows, min(step.rows_left, step.logit_rows_left), slowdown) if slowdown else {}

    def forget(self, sequence: Sequence) -> None:
        self._guessers.pop(sequence, None)

    def _keep_to_the_cap(self) -> None:
        """The longest texts lose their oldest tokens, which can cost a guess but changes no answer."""
        size = attrgetter("size")
        while sum(map(size, self._guessers.values())) > MOST_INDEXED:
            max(self._guessers.values(), key=size).shrink()


def _choose(offers: dict[int, _Guesses], rows: int, spare_rows: int, slowdown: Slowdown) -> dict[int, list[int]]:
    """Take the likeliest guess of any sequence, for as long as that raises the tokens to be expected each second."""
    heap: list[tuple[float, int, int]] = []

    def offer_next(index: int) -> None:
        if guess := next(offers[index], None):
            heapq.heappush(heap, (-guess[0], index, guess[1]))

    for index in offers:
        offer_next(index)
    drafts: dict[int, list[int]] = {}
    tokens, speed = float(rows), 0.0
    for drafted in range(1, spare_rows + 1):
        if not heap:
            break
        negated_chance, index, token = heapq.heappop(heap)
        tokens -= negated_chance
        if (new_speed := tokens / slowdown(drafted)) <= speed:
            break
        speed = new_speed
        drafts.setdefault(index, []).append(token)
        offer_next(index)
    return drafts if speed > LEAST_GAIN * rows else {}
