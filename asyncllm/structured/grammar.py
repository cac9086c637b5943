"""Compiles grammars, and walks one for each answer. It may end its process, so only a sandbox worker runs it."""

import re
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Protocol

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from asyncllm.structured.calls import Rules

CACHED_GRAMMARS = 64

# Forcing would allow only one way to tokenize a fixed text, which bad_words or a stop token may ban.
OPTIONS = '\n%llguidance {"no_forcing": true}\n'

_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the answer


class GrammarError(Exception):
    pass


class Speller(Protocol):
    @property
    def all_special_ids(self) -> list[int]: ...
    def token_bytes(self, token: int) -> bytes: ...


class _Tokens:
    """The bytes that the detokenizer gives for each of the model's tokens, so that what matches is what is read.

    llguidance's end of text is an extra token past the model's last, because each request has stop tokens of its own.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Speller, vocab_size: int) -> None:
        spelled = map(tokenizer.token_bytes, range(vocab_size))
        # A token without bytes is never allowed. 0xFF is no part of UTF-8, and llguidance's mark of a special token.
        self.tokens = [*(b"" if b"\xff" in token else token for token in spelled), b"<end of text>"]
        self.special_token_ids = [*(token for token in tokenizer.all_special_ids if token < vocab_size), vocab_size]
        self.eos_token_id = vocab_size

    def __call__(self, text: Any) -> list[int]:
        return []  # only forcing tokenizes, and it is off


def read_vocabulary(tokenizer: Speller, vocab_size: int) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Tokens(tokenizer, vocab_size)), slices=LLTokenizer.general_slices())


class Matcher:
    """One answer's place in its grammar."""

    def __init__(self, rules: Rules, vocabulary: LLTokenizer) -> None:
        self._grammar, self._vocabulary = rules.grammar, vocabulary
        self._ending = _ending(rules.stop_tokens, vocabulary)
        self._tokens: list[int] = []
        self._start()

    def advance(self, tokens: Sequence[int]) -> bytes:
        """A bit for each token that may follow these."""
        self._tokens += tokens
        try:
            return self._mask_after(tokens)
        except GrammarError:
            _compiled.cache_clear()
        # A grammar's answers share a lexer, whose limits they may have used up together, and llguidance grants its
        # budget for each mask. So the fault counts only if a lone answer that goes token by token has it too.
        self._start()
        mask = self._mask_after(())
        for token in self._tokens:
            mask = self._mask_after((token,))
        return mask

    def _start(self) -> None:
        self._matcher = _compiled(self._grammar, self._vocabulary).deep_copy()
        self._ended = False  # only under ignore_eos does an answer go on from there

    def _mask_after(self, tokens: Sequence[int]) -> bytes:
        matcher, ending = self._matcher, self._ending
        for token in tokens:
            self._ended = self._ended or (token in ending.tokens and matcher.is_accepting())
            if not self._ended:
                matcher.consume_token(token)
        if self._ended:
            return ending.as_bytes(ending.only)
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        _check(matcher)
        if matcher.is_accepting():
            return ending.as_bytes(mask & ending.others | ending.only)
        last = sum(1 << token for token in ending.special if mask >> token & 1 and _ends(matcher, token))
        return ending.as_bytes(mask & ending.others | last)


class _Ending:
    """When a request's stop tokens may be drawn: once its text is whole, or where a special one makes it whole."""

    def __init__(self, tokens: frozenset[int], vocabulary: LLTokenizer) -> None:
        vocab_size = vocabulary.eos_token
        self._size = -(-vocab_size // 32) * 4
        self.tokens = tokens
        self.only = self._bits(tokens)
        self.others = (1 << vocab_size) - 1 - self.only
        self.special = [token for token in tokens if vocabulary.is_special_token(token)]

    def as_bytes(self, bits: int) -> bytes:
        return bits.to_bytes(self._size, "little")

    def _bits(self, tokens: Iterable[int]) -> int:
        bits = bytearray(self._size)
        for token in tokens:
            bits[token >> 3] |= 1 << (token & 7)
        return int.from_bytes(bits, "little")


_ending = lru_cache(CACHED_GRAMMARS)(_Ending)


@lru_cache(CACHED_GRAMMARS)
def _compiled(grammar: bytes, vocabulary: LLTokenizer) -> LLMatcher:
    matcher = LLMatcher(vocabulary, zlib.decompress(grammar).decode() + OPTIONS, log_level=0, limits=_LIMITS)
    _check(matcher)
    return matcher


def _ends(matcher: LLMatcher, token: int) -> bool:
    after = matcher.deep_copy()
    return after.consume_token(token) and after.is_accepting()


def _check(matcher: LLMatcher) -> None:
    """A matcher that has failed allows the end of text, which would pass for a whole answer."""
    if matcher.is_error():
        # What follows the cause is a listing of the grammar.
        cause = re.split(r"\n +\d+ \| |\n<non-verbose/>", matcher.get_error(), maxsplit=1)[0]
        cause = " ".join(cause.removeprefix("at 1(8): ").replace("NoExtensionBias", "no token can continue it").split())
        raise GrammarError(cause if len(cause) < 400 else f"{cause[:200]} ... {cause[-200:]}")
