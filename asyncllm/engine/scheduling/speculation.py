"""Chooses which guessed tokens are worth a row in a step. See docs/speculation.md."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Protocol

from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.engine.scheduling.step import Step
from asyncllm.worker.messages import PENDING_TOKEN, SequenceInput

LONGEST_DRAFT = 16
# The predicted speed-up must pass this, because the device also idles while the loop takes in a step with drafts.
LEAST_GAIN = 1.03

# How many times longer a step takes with that many draft rows.
Slowdown = Callable[[int], float]
# The tokens to come, each after the chance that it and all before it are right.
Guesses = Iterator[tuple[float, int]]


class Proposer(Protocol):
    """A source of guesses."""

    def guesses(self, step: Step) -> dict[int, Guesses]:
        """By index in a step that only decodes: what may follow the sequence's known `tokens`."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has finished."""


class Speculator:
    """The scheduler's `Drafter`."""

    def __init__(self, slowdown: Callable[[list[SequenceInput]], Slowdown | None], proposers: list[Proposer]) -> None:
        """`slowdown` gives None until a step has been timed."""
        self._slowdown, self._proposers = slowdown, proposers

    def draft(self, step: Step) -> dict[int, list[int]]:
        if not step.only_decodes:  # a prompt is already using the step's spare arithmetic
            return {}
        offers = defaultdict[int, list[Guesses]](list)
        for proposer in self._proposers:
            for index, offer in proposer.guesses(step).items():
                offers[index].append(offer)
        guesses: dict[int, Guesses] = {}
        for index, own in offers.items():
            room = min(step.sequences[index].room_for_drafts(), LONGEST_DRAFT)
            # If this row's token is still being sampled, the first guess is for that very token, so skip it.
            skipped = step.inputs[index].tokens[0] == PENDING_TOKEN
            guesses[index] = islice(merge_guesses(own) if own[1:] else own[0], skipped, skipped + room)
        slowdown = self._slowdown(step.inputs) if guesses else None
        return _choose(guesses, step.rows, min(step.rows_left, step.logit_rows_left), slowdown) if slowdown else {}

    def forget(self, sequence: Sequence) -> None:
        for proposer in self._proposers:
            proposer.forget(sequence)


def merge_guesses(offers: list[Guesses]) -> Guesses:
    """Each token comes from the proposer that is surest of it, among those that agree with all the tokens before."""
    chance, agreeing = 1.0, [(offer, 1.0) for offer in offers]
    while True:
        heads = [(offer, before, guess) for offer, before in agreeing if before and (guess := next(offer, None))]
        if not heads:
            return
        rate, token = max((own / before, token) for _, before, (own, token) in heads)
        chance *= rate
        yield chance, token
        agreeing = [(offer, own) for offer, _, (own, other) in heads if other == token]


def _choose(guesses: dict[int, Guesses], rows: int, spare_rows: int, slowdown: Slowdown) -> dict[int, list[int]]:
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
