"""Compiles a grammar with llguidance, and follows one answer through it to compute each token mask.

Any call into llguidance may abort the process, so only the sandbox's processes import this module.
"""

import copy
import re
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from asyncllm.structured.messages import MatcherSpec, Vocabulary

CACHED_GRAMMARS = 64

# By default llguidance forces a grammar's fixed text to be tokenized in one particular way. If bad_words or a stop
# token ruled out one of those tokens, the answer could not go on, though another tokenization would do.
OPTIONS = '\n%llguidance {"no_forcing": true}\n'

_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error message would quote the answer's text


class GrammarError(Exception):
    pass


class _TokenizerAdapter:
    """The vocabulary in the form that llguidance's `TokenizerWrapper` reads.

    Each token has the bytes that our detokenizer gives it, so the text that matches is the text that the client gets.
    llguidance takes one end-of-text token, but each request has stop tokens of its own. So it is given a dummy token
    past the model's last, and `Matcher` decides when the real ones are allowed.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        vocab_size = len(vocabulary.tokens)
        # llguidance uses the byte 0xFF to mark special tokens, and valid UTF-8 never has it. A token that contains it
        # is made empty, because llguidance never allows an empty token.
        self.tokens = [*(b"" if b"\xff" in token else token for token in vocabulary.tokens), b"<end of text>"]
        self.special_token_ids = [*(token for token in vocabulary.special_ids if token < vocab_size), vocab_size]
        self.eos_token_id = vocab_size

    def __call__(self, text: Any) -> list[int]:
        return []  # llguidance tokenizes text only to force tokens, which OPTIONS turns off


def build_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_TokenizerAdapter(vocabulary)), slices=LLTokenizer.general_slices())


class Matcher:
    """Tracks how far one answer has come through its grammar."""

    _ended: bool  # set by the stop token that ends the text; under ignore_eos, only stop tokens follow it

    def __init__(self, spec: MatcherSpec, tokenizer: LLTokenizer) -> None:
        self._grammar, self.tokenizer = spec.grammar, tokenizer
        self._stops = _cached_stop_tokens(spec.stop_tokens, tokenizer)
        self.tokens: list[int] = []
        self._start()

    def advance(self, tokens: Sequence[int]) -> bytes:
        """Consume `tokens`, and return the mask of those that may come next. Raises `GrammarError` if that fails."""
        self.tokens += tokens
        try:
            return self.mask_after(tokens)
        except GrammarError:
            _compile.cache_clear()
        # The error may not be this answer's fault. All matchers of a grammar share one lexer, whose limits they may
        # have used up together. And llguidance's budget is for each mask, so consuming many tokens at once can exceed
        # it. The error therefore counts only if it recurs with a newly compiled grammar and one token at a time.
        self._start()
        mask = self.mask_after(())
        for token in self.tokens:
            mask = self.mask_after((token,))
        return mask

    def fork(self) -> Self:
        """A copy on which to try guesses with `mask_after`."""
        fork = copy.copy(self)
        fork._matcher = self._matcher.deep_copy()
        return fork

    def forced_bytes(self) -> bytes:
        """The only text that can come next. A special token in it is written as 0xFF and its id in square brackets."""
        # On a copy, because a matcher that has been asked this no longer accepts a special token in that text.
        return b"" if self._ended else self._matcher.deep_copy().compute_ff_bytes()

    def is_stop(self, token: int) -> bool:
        return token in self._stops.tokens

    def mask_after(self, tokens: Sequence[int]) -> bytes:
        """As `advance`, but it keeps no record of the tokens, and so can't recover from an error."""
        matcher, stops = self._matcher, self._stops
        for token in tokens:
            self._ended = self._ended or (token in stops.tokens and matcher.is_accepting())
            if not self._ended:
                matcher.consume_token(token)
        if self._ended:
            return stops.as_bytes(stops.mask)
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        _raise_if_failed(matcher)
        if matcher.is_accepting():
            return stops.as_bytes(mask & stops.inverse | stops.mask)
        last = sum(1 << token for token in stops.special if mask >> token & 1 and _completes_grammar(matcher, token))
        return stops.as_bytes(mask & stops.inverse | last)

    def _start(self) -> None:
        self._matcher = _compile(self._grammar, self.tokenizer).deep_copy()
        self._ended = False


class _StopTokens:
    """A request's stop tokens as masks, which are Python integers with a bit for each token.

    A stop token is allowed in two cases: the text already matches the whole grammar, or it is a special token that the
    grammar names as its last. Anywhere else, it would end the answer in the middle of the grammar.
    """

    def __init__(self, tokens: frozenset[int], tokenizer: LLTokenizer) -> None:
        vocab_size = tokenizer.eos_token
        self._size = -(-vocab_size // 32) * 4
        self.tokens = tokens
        self.mask = self._bits(tokens)
        self.inverse = (1 << vocab_size) - 1 - self.mask
        self.special = [token for token in tokens if tokenizer.is_special_token(token)]

    def as_bytes(self, bits: int) -> bytes:
        return bits.to_bytes(self._size, "little")

    def _bits(self, tokens: Iterable[int]) -> int:
        bits = bytearray(self._size)
        for token in tokens:
            bits[token >> 3] |= 1 << (token & 7)
        return int.from_bytes(bits, "little")


_cached_stop_tokens = lru_cache(CACHED_GRAMMARS)(_StopTokens)


@lru_cache(CACHED_GRAMMARS)
def _compile(grammar: bytes, tokenizer: LLTokenizer) -> LLMatcher:
    matcher = LLMatcher(tokenizer, zlib.decompress(grammar).decode() + OPTIONS, log_level=0, limits=_LIMITS)
    _raise_if_failed(matcher)
    return matcher


def _completes_grammar(matcher: LLMatcher, token: int) -> bool:
    after = matcher.deep_copy()
    return after.consume_token(token) and after.is_accepting()


def _raise_if_failed(matcher: LLMatcher) -> None:
    """llguidance raises nothing: a failed matcher just allows the end of text, as if the answer were complete."""
    if matcher.is_error():
        # The message goes on to list the grammar. Only the cause, which comes first, is kept.
        cause = re.split(r"\n +\d+ \| |\n<non-verbose/>", matcher.get_error(), maxsplit=1)[0]
        cause = " ".join(cause.removeprefix("at 1(8): ").replace("NoExtensionBias", "no token can continue it").split())
        raise GrammarError(cause if len(cause) < 400 else f"{cause[:200]} ... {cause[-200:]}")
