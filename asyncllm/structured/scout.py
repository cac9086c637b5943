"""Does all that speculation needs from one answer's grammar: the masks of a draft, and a forecast of forced text.

A wrong guess can lead where the answer never goes, and there the grammar may fail, or take seconds. So this work has a
worker of its own, with its own matchers. The matcher that decides the answer sees only accepted tokens, and whatever
happens to the scouts' worker costs only guesses.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from asyncllm.structured.guide import Basis
from asyncllm.structured.mask_queue import AssignedGrammar, RemoteMatcher
from asyncllm.structured.messages import GUESS_SECONDS, Forecast, Question
from asyncllm.text.tokenizer import Tokenizer

FORECAST_WAIT_SECONDS = 0.005
# After this many forecasts in a row that were empty, slow or late, none is waited for until a good one has come.
MAX_POOR_FORECASTS = 4


@dataclass(eq=False)
class ScoutedGrammar(AssignedGrammar):
    has_failed: bool = False  # in the scouts' worker, so none of its request's answers goes there again


class _Errand:
    """A matcher in the scouts' worker, which follows an answer's tokens and takes one question at a time."""

    def __init__(self, grammar: ScoutedGrammar, tokens: list[int], question: Question) -> None:
        self._grammar, self._tokens = grammar, tokens
        self.matcher = RemoteMatcher(grammar, question=question)
        self._is_used = False

    @property
    def is_free(self) -> bool:
        if self._is_used and not self.matcher.mask.done():
            return False
        if self._is_used and self.matcher.mask.exception():
            self._grammar.has_failed = True
        return not self._grammar.has_failed

    def send(self, draft: Sequence[int] = ()) -> Future[bytes]:
        """It must be free."""
        matcher, self._is_used = self.matcher, True
        matcher.tokens += self._tokens[len(matcher.tokens) :]
        matcher.mask, matcher.draft = Future(), draft
        self._grammar.queue.submit(matcher)
        return matcher.mask

    def close(self) -> None:
        if self._is_used:
            self._grammar.queue.release(self.matcher)


class DraftMasks:
    def __init__(self, grammar: ScoutedGrammar, tokens: list[int]) -> None:
        """`tokens` is the answer's growing list."""
        self._errand = _Errand(grammar, tokens, Question.DRAFT)
        self._masks: Future[bytes] | None = None

    @property
    def is_free(self) -> bool:
        return self._errand.is_free

    def ask(self, draft: Sequence[int]) -> None:
        self._masks = self._errand.send(draft) if draft and self.is_free else None

    def get(self, deadline: float) -> bytes:
        """The masks, joined. There are none if they are late or have failed. The sampler's thread calls this."""
        try:
            return masks.result(deadline - time.monotonic()) if (masks := self._masks) else b""
        except Exception:
            return b""

    def close(self) -> None:
        self._errand.close()


class GrammarForecaster:
    """A forecast is text, not tokens, so it holds however the model splits it, until the answer departs from it."""

    def __init__(
        self,
        grammar: ScoutedGrammar,
        tokens: list[int],
        tokenizer: Tokenizer,
        vocab_size: int,
        wake: Callable[[], None],
    ) -> None:
        """`tokens` is the answer's growing list."""
        self._errand = _Errand(grammar, tokens, Question.FORECAST)
        self._tokens, self._tokenizer, self._vocab_size, self._wake = tokens, tokenizer, vocab_size, wake
        self._forecast, self._position = Forecast(), 0  # it follows that many tokens
        self._asked_at = self._waited_at = -1  # positions
        self._coming: Future[bytes] | None = None
        self._wait: asyncio.TimerHandle | None = None
        self._poor_forecasts, self._is_late = 0, False

    def look_ahead(self) -> bool:
        self._catch_up()
        if not (self._forecast.text or self._coming) and self._asked_at < self._position and self._errand.is_free:
            self._coming, self._asked_at = self._errand.send(), self._position
            self._is_late, due = False, time.monotonic() + FORECAST_WAIT_SECONDS
            self._coming.add_done_callback(lambda _: self._note_arrival(due))
        is_worth_waiting = self._tokens and self._poor_forecasts < MAX_POOR_FORECASTS and not self._is_late
        if self._coming and is_worth_waiting and self._waited_at < self._position:
            self._stop_waiting()
            self._wait = asyncio.get_running_loop().call_later(FORECAST_WAIT_SECONDS, self._give_up)
            self._waited_at = self._position
            self._coming.add_done_callback(lambda _: self._wake())
        return self._wait is not None

    def guesses(self) -> list[tuple[Basis, int]]:
        self._catch_up()
        text, bases = self._forecast
        guesses, end = [], 0
        for token in _tokenize(text, self._tokenizer):
            if token >= self._vocab_size:  # a tokenizer may have added tokens that the model has no embedding for
                break
            start, end = end, end + len(self._tokenizer.token_bytes(token))
            guesses.append((Basis(max((*bases[start:end], Basis.LAST if end == len(text) else Basis.FORCED))), token))
        return guesses

    def close(self) -> None:
        self._stop_waiting()
        self._errand.close()

    def _catch_up(self) -> None:
        if self._coming and self._coming.done():
            self._stop_waiting()
            self._forecast = Forecast() if self._coming.exception() else Forecast.unpack(self._coming.result())
            self._position, self._waited_at, self._coming = self._asked_at, -1, None
            is_good = self._forecast.text and self._errand.matcher.last_mask_seconds < GUESS_SECONDS / 2
            self._poor_forecasts = 0 if is_good and not self._is_late else self._poor_forecasts + 1
        for token in self._tokens[self._position :]:
            self._forecast = _rest_after(self._forecast, self._tokenizer.token_bytes(token))
        self._position = len(self._tokens)

    def _note_arrival(self, due: float) -> None:
        """On the queue's thread. A forecast that nobody waits for can be late too."""
        self._is_late |= time.monotonic() > due

    def _give_up(self) -> None:
        self._wait, self._is_late = None, True
        self._wake()

    def _stop_waiting(self) -> None:
        if self._wait:
            self._wait.cancel()
        self._wait = None


def _rest_after(forecast: Forecast, token: bytes) -> Forecast:
    text, bases = forecast
    if text.startswith(token):
        return Forecast(text[len(token) :], bases[len(token) :])
    # If a value has not ended yet, the same text will follow it when it does.
    goes_on = b'"' not in token if text.startswith(b'"') else token.isdigit()
    return forecast if text and bases[0] == Basis.END and goes_on else Forecast()


def _tokenize(text: bytes, tokenizer: Tokenizer) -> list[int]:
    """As the tokenizer would, which is how the model has mostly seen it."""
    for encode in (partial(tokenizer.encode, add_special_tokens=False), tokenizer.encode_unspaced) if text else ():
        tokens = encode(text.decode(errors="ignore"))
        if text.startswith(b"".join(map(tokenizer.token_bytes, tokens))):
            return tokens
    return []
