"""Chooses which guessed tokens are worth a row in a step. See docs/speculation.md."""

import heapq
from collections.abc import Callable, Iterator
from itertools import islice
from operator import attrgetter

from asyncllm.engine.scheduling.ngram_proposer import NgramProposer
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.engine.scheduling.step import Step
from asyncllm.worker.messages import PENDING_TOKEN, SequenceInput

LONGEST_DRAFT = 16
# The predicted speed-up must pass this, because the device also idles while the loop takes in a step with drafts.
LEAST_GAIN = 1.03
MAX_INDEXED_PER_STEP = 512  # prompt tokens that are indexed in one step, for all sequences together
MAX_INDEXED_TOKENS = 2**17  # tokens, for all sequences together. Each takes up to about 250 bytes

# How many times longer a step takes with that many draft rows.
Slowdown = Callable[[int], float]
_Guesses = Iterator[tuple[float, int]]


class Speculator:
    """The scheduler's `Drafter`."""

    def __init__(
        self, slowdown: Callable[[list[SequenceInput]], Slowdown | None], max_indexed_tokens: int = MAX_INDEXED_TOKENS
    ) -> None:
        """`slowdown` gives None until a step has been timed."""
        self._slowdown, self._most_indexed = slowdown, max_indexed_tokens
        self._proposers: dict[Sequence, NgramProposer] = {}

    def draft(self, step: Step) -> dict[int, list[int]]:
        if step.rows > len(step.inputs):  # a prompt is already using the step's spare arithmetic
            return {}
        guesses: dict[int, _Guesses] = {}
        backlog = MAX_INDEXED_PER_STEP
        for index, (sequence, planned) in enumerate(zip(step.sequences, step.inputs, strict=True)):
            if room := min(sequence.room_for_drafts(), LONGEST_DRAFT):
                if (proposer := self._proposers.get(sequence)) is None:
                    proposer = self._proposers[sequence] = NgramProposer(sequence.tokens)
                backlog -= proposer.catch_up(backlog)
                # If this row's token is still being sampled, the first guess is for that very token, so skip it.
                skipped = planned.tokens[0] == PENDING_TOKEN
                guesses[index] = islice(proposer.guesses(), skipped, skipped + room)
        if guesses:
            self._keep_to_the_cap()
        slowdown = self._slowdown(step.inputs) if guesses else None
        return _choose(guesses, step.rows, min(step.rows_left, step.logit_rows_left), slowdown) if slowdown else {}

    def forget(self, sequence: Sequence) -> None:
        self._proposers.pop(sequence, None)

    def _keep_to_the_cap(self) -> None:
        """The longest texts lose their oldest tokens, which can cost a guess but changes no answer."""
        size = attrgetter("size")
        while sum(map(size, self._proposers.values())) > self._most_indexed:
            max(self._proposers.values(), key=size).shrink()


def _choose(guesses: dict[int, _Guesses], rows: int, spare_rows: int, slowdown: Slowdown) -> dict[int, list[int]]:
    """Keep taking the likeliest guess of any sequence, for as long as that raises the expected tokens per second."""
    heap: list[tuple[float, int, int]] = []

    def push_next(index: int) -> None:
        if guess := next(guesses[index], None):
            heapq.heappush(heap, (-guess[0], index, guess[1]))

    for index in guesses:
        push_next(index)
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
        push_next(index)
    return drafts if speed > LEAST_GAIN * rows else {}
