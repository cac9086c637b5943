"""Proposes the text that a sequence's grammar is about to force, such as the next key of a tool call.

The model may still split that text into other tokens, or space it in another way. So each answer keeps its own hit
rate for each `Basis` of a guess.
"""

from collections.abc import Callable

from asyncllm.engine.scheduling.hit_rate import HitRate
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.engine.scheduling.speculation import Guesses, Slowdown
from asyncllm.engine.scheduling.step import Step
from asyncllm.structured.guide import Basis
from asyncllm.worker.messages import SequenceInput

PRIOR_CHANCES = {Basis.FORCED: 0.95, Basis.LAST: 0.8, Basis.COMMA: 0.5, Basis.END: 0.25}
# If a guess for each sequence would make a step this many times slower, forecasts are not worth the sandbox's time.
MAX_SLOWDOWN = 1.8


class _Record:
    """One answer's latest guesses, and how the earlier ones have fared."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens, self._position = tokens, len(tokens)
        self._guesses: list[tuple[Basis, int]] = []
        self._rates = {basis: HitRate(chance) for basis, chance in PRIOR_CHANCES.items()}

    def replace(self, guesses: list[tuple[Basis, int]]) -> None:
        """The old guesses are scored against the tokens that came, whether or not a step has tried them."""
        for (basis, guess), token in zip(self._guesses, self._tokens[self._position :], strict=False):
            self._rates[basis].add(guess == token)
            if guess != token:
                break
        self._guesses, self._position = guesses, len(self._tokens)

    def guesses(self) -> Guesses:
        chance = 1.0
        for basis, token in self._guesses:
            chance *= self._rates[basis].value
            yield chance, token


class GrammarProposer:
    """A `Proposer`, and the scheduler's `Lookahead`."""

    def __init__(self, slowdown: Callable[[list[SequenceInput]], Slowdown | None]) -> None:
        self._slowdown = slowdown
        self._records: dict[Sequence, _Record] = {}
        self._pays = True

    def look_ahead(self, running: list[Sequence]) -> bool:
        if not self._pays or any(one.planned < one.prompt_length for one in running):  # a prompt's steps have no drafts
            return False
        forecasters = [one.guide.forecaster for one in running if one.guide and one.may_draft]
        waiting = sum(forecaster.look_ahead() for forecaster in forecasters if forecaster)
        return waiting == len(running) > 0

    def guesses(self, step: Step) -> dict[int, Guesses]:
        guided = [(index, one, one.guide) for index, one in enumerate(step.sequences) if one.guide]
        if guided and (slowdown := self._slowdown(step.inputs)):
            self._pays = slowdown(step.rows) < MAX_SLOWDOWN
        guesses = {}
        for index, sequence, guide in guided if self._pays else ():
            if (forecaster := guide.forecaster) and sequence.room_for_drafts():
                if (record := self._records.get(sequence)) is None:
                    record = self._records[sequence] = _Record(sequence.tokens)
                record.replace(forecaster.guesses())
                guesses[index] = record.guesses()
        return guesses

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
