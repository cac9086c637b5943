"""Turns one answer's tokens into text as they are sampled, and ends the answer at a stop string."""

import codecs
from dataclasses import dataclass

from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.sampling_params import SamplingParams

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(kw_only=True)
class ParamsWithMarkers(SamplingParams):
    """For an answer that will be parsed for tool calls or reasoning.

    `markers` are the special tokens that the parser looks for. They stay in the text despite `skip_special_tokens`.
    """

    markers: frozenset[int] = frozenset()


class Detokenizer:
    """Releases only whole characters, and holds back text that may turn out to start a stop string.

    Call `push` with each token that belongs in the text, which a stop token does only if it is to be shown. When a stop
    string is found, `stop_reason` is set to it. If the answer ends for another reason, `flush` returns the rest.
    """

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self.stop_reason: str | None = None
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        if isinstance(params, ParamsWithMarkers):
            self._skipped -= params.markers
        self._stops = list(params.stop or ())
        self._shows_stop = params.include_stop_str_in_output
        self._tokens_before_stops = params.min_tokens
        self._decode = _Utf8Decoder(errors="replace").decode
        self._held = ""

    def push(self, token: int) -> str:
        """Returns the new text that can be sent to the client, which may be empty."""
        self._tokens_before_stops -= 1
        if token in self._skipped:
            return ""
        new = self._decode(self._token_bytes(token))
        if not self._stops:
            return new
        text = self._held + new
        if self._tokens_before_stops < 0 and (found := self._first_stop(text, len(self._held))):
            end, start = found
            self.stop_reason, self._held = text[start:end], ""
            self._decode(b"", True)  # discards an incomplete character after the stop string, or `flush` would show it
            return text[: end if self._shows_stop else start]
        cut = min(partial_match(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Returns the text that was held back. An incomplete character at its end becomes U+FFFD."""
        text, self._held = self._held + self._decode(b"", True), ""
        return text

    def _first_stop(self, text: str, searched: int) -> tuple[int, int] | None:
        """The (end, start) of the stop string that ends first, ignoring any within the first `searched` characters."""
        starts = ((text.find(stop, max(searched - len(stop) + 1, 0)), stop) for stop in self._stops)
        return min(((start + len(stop), start) for start, stop in starts if start >= 0), default=None)


def partial_match(text: str, stop: str) -> int:
    """The start of the longest suffix of `text` that is a proper prefix of `stop`; `len(text)` if there is none."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
