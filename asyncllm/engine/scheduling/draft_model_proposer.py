"""Decides when the draft model runs and how far it guesses, and offers its guesses to the next step.

The draft model's KV lies in cache groups of its own, and a block is cached and stored as a whole. So the draft model
must have computed a block by the end of the step that fills it. While it makes no guesses, it runs only then.
"""

import logging
from collections import deque
from collections.abc import Callable
from collections.abc import Sequence as Items
from itertools import accumulate, islice
from operator import mul
from typing import NamedTuple

from asyncllm.engine.scheduling.hit_rate import HitRate
from asyncllm.engine.scheduling.ngram_proposer import NgramProposer
from asyncllm.engine.scheduling.sequence import Sequence, State
from asyncllm.engine.scheduling.speculation import LEAST_GAIN, Guesses, Slowdown
from asyncllm.engine.scheduling.step import Step
from asyncllm.worker.messages import (
    PENDING_TOKEN,
    DraftInput,
    DraftReport,
    Guess,
    GuessPlan,
    SequenceInput,
    SequenceResult,
)

logger = logging.getLogger(__name__)

# A draft model that takes more than this share of its target's time can't pay, yet still slows every prompt.
SLOW_SHARE = 0.5
TIMED_STEPS = 8  # that are remembered. All of them must be that slow
RETRY_STEPS = 200  # after this many without guesses it tries again, since the texts or the machine may have changed
# The draft model leaves a sequence to a quote whose next few tokens are at least this likely.
QUOTE_TOKENS, QUOTE_CHANCE = 3, 0.5
PRIOR_RATE = 0.65  # a new draft model's hit rate
DECAY = 0.99  # its rates cover all answers, so they have a longer memory than one answer's


class HitRates:
    """Of guesses whose predecessors were right: over all, and by the draft model's own confidence."""

    def __init__(self) -> None:
        self.overall = HitRate(PRIOR_RATE, DECAY)
        self.by_confidence = [HitRate(0.15 + 0.09 * tenths, DECAY) for tenths in range(10)]

    def score(self, guesses: Items[Guess], tokens: list[int]) -> None:
        """The first guess is scored even if no step has tried it."""
        for guess, token in zip(guesses, tokens, strict=False):
            self.overall.add(guess.token == token)
            self.by_confidence[guess.confidence].add(guess.token == token)
            if guess.token != token:
                return


class _Offer(NamedTuple):
    after: int  # the position of the token that the guesses follow. The draft model has the KV of all before it
    guesses: Items[Guess]


class DraftModelProposer:
    """A `Proposer`, and the scheduler's `DraftModel`."""

    def __init__(
        self,
        slowdown: Callable[[list[SequenceInput]], Slowdown | None],
        quotes: NgramProposer,
        block_size: int,
        most_guesses: int,
        on_dropped: Callable[[], None],
        slow_share: float = SLOW_SHARE,
    ) -> None:
        """`on_dropped` is called when the draft model goes off for good, before a block without its KV is full."""
        self.is_on = True
        self._slowdown, self._quotes, self._on_dropped = slowdown, quotes, on_dropped
        self._block_size, self._most_guesses, self._slow_share = block_size, most_guesses, slow_share
        self._greedy, self._sampled = HitRates(), HitRates()
        # The time of a draft pass, over that of the target's step. Zeros make it try before it has been timed.
        self._time_shares = deque([0.0] * TIMED_STEPS, maxlen=TIMED_STEPS)
        self._steps_without_guesses = 0
        self._offers: dict[Sequence, _Offer] = {}  # each is for its sequence's next step alone
        self._on_trial: dict[Sequence, Items[Guess]] = {}  # those whose step is in flight

    def guesses(self, step: Step) -> dict[int, Guesses]:
        offers = {}
        for index, (sequence, planned) in enumerate(zip(step.sequences, step.inputs, strict=True)):
            if (offer := self._offers.get(sequence)) and offer.after == planned.start:
                rates = self._rates(sequence).by_confidence
                chances = accumulate((rates[guess.confidence].value for guess in offer.guesses), mul)
                offers[index] = iter([*zip(chances, (guess.token for guess in offer.guesses), strict=True)])
        return offers

    def forget(self, sequence: Sequence) -> None:
        self._offers.pop(sequence, None)
        self._on_trial.pop(sequence, None)

    def plan(self, step: Step) -> None:
        if not self.is_on:
            return
        size, plans = self._block_size, self._plan_guesses(step) if step.only_decodes else {}
        for index, (sequence, planned) in enumerate(zip(step.sequences, step.inputs, strict=True)):
            backlog = planned.start % size
            is_needed = index in plans or backlog + len(planned.tokens) >= size
            if (offer := self._offers.pop(sequence, None)) and offer.after == planned.start:
                self._on_trial[sequence], backlog = offer.guesses, 0
            if is_needed:
                draft_input = DraftInput(sequence.tokens[planned.start - backlog : planned.start], plans.get(index))
                step.inputs[index] = planned._replace(for_draft_model=draft_input)
        step.needs_result |= bool(plans)

    def record(self, step: Step, results: list[SequenceResult], report: DraftReport, target_seconds: float) -> None:
        """A step has ended. Call this before the scheduler takes in its results."""
        if not self.is_on:
            return
        self._record_time(step, report, target_seconds)
        if report.has_failed or self._is_too_slow():
            return self._drop()
        for sequence, planned, result in zip(step.sequences, step.inputs, results, strict=True):
            if (tried := self._on_trial.pop(sequence, None)) and result.token is not None:
                tokens = [one.token for one in (result, *result.accepted) if one.token is not None]
                self._rates(sequence).score(tried, tokens)
            if (guesses := report.guesses.get(sequence.id)) is not None and sequence.state is not State.FINISHED:
                self._offers[sequence] = _Offer(planned.start + 1 + len(result.accepted), guesses)
                if not guesses:  # it could draw no token
                    self._rates(sequence).overall.add(False)

    def _rates(self, sequence: Sequence) -> HitRates:
        return self._sampled if sequence.params.temperature else self._greedy

    # Planning guesses

    def _plan_guesses(self, step: Step) -> dict[int, GuessPlan]:
        """By index in the step. The next step, which checks them, is taken to have the same sequences."""
        pairs = enumerate(zip(step.sequences, step.inputs, strict=True))
        able = {index: one for index, (one, planned) in pairs if _takes_guesses(one, planned)}
        undrafted = [one._replace(tokens=one.tokens[:1], drafted=0) if one.drafted else one for one in step.inputs]
        if not able or not (slowdown := self._slowdown(undrafted)):
            return {}
        self._steps_without_guesses += 1
        share = min(islice(reversed(self._time_shares), 3))  # noise only ever makes a pass slower
        if self._steps_without_guesses > RETRY_STEPS:
            self._steps_without_guesses, share = 0, 0.0
            self._greedy.overall, self._sampled.overall = HitRate(PRIOR_RATE, DECAY), HitRate(PRIOR_RATE, DECAY)
        rate = sum(self._rates(one).overall.value for one in able.values()) / len(able)
        spare_rows = min(step.rows_left, step.logit_rows_left) + step.drafted
        longest = min(self._most_guesses, spare_rows // len(able))
        usual, least_chance = _best_draft(len(step.inputs), len(able), rate, longest, slowdown, share)
        if not usual:
            return {}
        self._steps_without_guesses, plans = 0, {}
        for index, sequence in able.items():
            # Where the draft model is sure, a draft may well be longer than usual.
            wanted = min(2 * usual + 2, longest, _room_after(sequence))
            if most := sequence.tables.fit_draft(sequence.planned, wanted):
                hit_rates = [one.value for one in self._rates(sequence).by_confidence]
                plans[index] = GuessPlan(most, hit_rates, least_chance, self._quoted(sequence, step.inputs[index]))
        return plans

    def _quoted(self, sequence: Sequence, planned: SequenceInput) -> list[int]:
        """What the step will yield if a quote holds through it, or nothing if the quote is unlikely to go on after."""
        first = int(planned.tokens[0] == PENDING_TOKEN)  # the quote then starts with the token that is being sampled
        end = first + len(planned.tokens)
        quote = [*islice(self._quotes.quote(sequence), end + QUOTE_TOKENS)]
        if not quote or quote[-1][0] <= QUOTE_CHANCE * quote[end - 1][0]:
            return []
        return [token for _, token in quote[first:end]]

    # Measuring

    def _record_time(self, step: Step, report: DraftReport, target_seconds: float) -> None:
        """A pass that only catches up on a backlog has other rows than the target's step, so it says nothing."""
        if target_seconds <= 0:
            return
        if report.guesses:
            self._time_shares.append(report.pass_seconds / target_seconds)
        elif step.rows >= self._block_size * len(step.inputs) and not step.drafted:
            self._time_shares.append(report.seconds / target_seconds)

    def _is_too_slow(self) -> bool:
        if (share := min(self._time_shares)) <= self._slow_share:
            return False
        logger.warning(
            "The draft model takes %.0f%% of the time of the model that it drafts for, so it is off from now on: "
            "choose a smaller one",
            100 * share,
        )
        return True

    def _drop(self) -> None:
        self.is_on = False
        self._offers.clear()
        self._on_trial.clear()
        self._on_dropped()


def _takes_guesses(sequence: Sequence, planned: SequenceInput) -> bool:
    """A guide that is busy with this step's draft has no room just now, but has shown that it takes drafts."""
    if sequence.guide and not planned.drafted and not sequence.guide.room_for_drafts(1):
        return False
    return planned.sample is not None and _room_after(sequence) > 0


def _room_after(sequence: Sequence) -> int:
    """How many guesses the next step could check, if this one accepts its whole draft."""
    return sequence.max_length - sequence.planned - 2 if sequence.may_draft else 0


def _best_draft(
    sequences: int, guessing: int, rate: float, longest: int, slowdown: Slowdown, time_share: float
) -> tuple[int, float]:
    """The length of draft that gives the most tokens a second, if `guessing` of the sequences each have one; or 0.

    Also the chance that a draft must still have of being right, for one more pass to be worth its time.
    """

    def time(length: int) -> float:
        return slowdown(guessing * length) * (1 + length * time_share)

    length, tokens, speed = 0, float(sequences), 0.0
    while length < longest:
        tokens += guessing * rate ** (length + 1)
        if (new_speed := tokens / time(length + 1)) <= speed:
            break
        length, speed = length + 1, new_speed
    if speed <= LEAST_GAIN * sequences:
        return 0, 1.0
    return length, speed * (time(length + 1) - time(length)) / (guessing * rate)
