"""A compiled grammar, and the guide that walks it for one answer."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from asyncllm.errors import VLLMValidationError
from asyncllm.structured.masks import bitmask
from asyncllm.text.tokenizer import Tokenizer

# A grammar's answers share one lexer, which grows as they use it. It is compiled afresh after this many tokens.
TOKENS_PER_COMPILE = 2**16

# Forcing would allow only one way to tokenize a fixed text, which bad_words or a stop token may ban.
OPTIONS = '\n%llguidance {"no_forcing": true}\n'

_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the answer


class _Spelling:
    """The bytes that the detokenizer gives for each of the model's tokens, so that what matches is what is read.

    llguidance's end of text is an extra token past the model's last, because each request has stop tokens of its own.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        spelled = map(tokenizer.token_bytes, range(vocab_size))
        # A token without bytes is never allowed. 0xFF is no part of UTF-8, and llguidance's mark of a special token.
        self.tokens = [*(b"" if b"\xff" in token else token for token in spelled), b"<end of text>"]
        self.special_token_ids = [*(token for token in tokenizer.all_special_ids if token < vocab_size), vocab_size]
        self.eos_token_id = vocab_size

    def __call__(self, text: Any) -> list[int]:
        return []  # only forcing tokenizes, and it is off


def read_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> LLTokenizer:
    """In two calls, because each holds the GIL."""
    unsliced = LLTokenizer(TokenizerWrapper(_Spelling(tokenizer, vocab_size)), slices=[])
    return unsliced.with_slices(LLTokenizer.general_slices())


class Grammar:
    def __init__(self, lark: str, vocabulary: LLTokenizer, parameter: str) -> None:
        """Blocks, without the GIL. `lark` must be harmless or have passed a trial. Errors name `parameter`."""
        self.vocabulary = vocabulary
        self.start = LLMatcher(vocabulary, lark + OPTIONS, log_level=0, limits=_LIMITS)
        self.tokens_left = TOKENS_PER_COMPILE
        first = self.start.deep_copy()
        first.compute_bitmask()
        if fault := _fault(first):
            raise VLLMValidationError(f"{parameter} can't be used: {fault}", parameter=parameter)


class Ending:
    """When a request's stop tokens may be drawn: once its text is whole, or where a special one makes it whole."""

    def __init__(self, tokens: Collection[int], vocabulary: LLTokenizer) -> None:
        own_end = vocabulary.eos_token  # also the size of the model's vocabulary
        self.tokens = frozenset(tokens)
        self.only = bitmask(tokens, own_end)
        self.special = [token for token in tokens if vocabulary.is_special_token(token)]
        self.others = ~bitmask([*tokens, own_end], own_end + 1)[: len(self.only)]


class GrammarGuide:
    def __init__(self, grammar: Grammar, ending: Ending) -> None:
        self._grammar = grammar
        self._ending = ending
        self._matcher: LLMatcher | None = None  # copied by the runner, so that a large `n` costs the loop nothing
        self._ended = False  # only under ignore_eos does an answer go on from there

    def allowed(self, generated: Sequence[int]) -> npt.NDArray[np.int32]:
        grammar, ending = self._grammar, self._ending
        matcher = self._matcher = self._matcher or grammar.start.deep_copy()
        for token in generated:
            self._ended = self._ended or (token in ending.tokens and matcher.is_accepting())
            if not self._ended:
                matcher.consume_token(token)
        if self._ended:
            return ending.only
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32, len(ending.only))
        grammar.tokens_left -= 1
        if fault := _fault(matcher):
            grammar.tokens_left = 0  # the shared lexer may be what failed
            raise ValueError(f"the grammar failed: {fault}")
        if matcher.is_accepting():
            return mask & ending.others | ending.only
        last = [token for token in ending.special if mask[token >> 5] >> (token & 31) & 1 and _ends(matcher, token)]
        return mask & ending.others | bitmask(last, grammar.vocabulary.eos_token) if last else mask & ending.others


def _ends(matcher: LLMatcher, token: int) -> bool:
    after = matcher.deep_copy()
    return after.consume_token(token) and after.is_accepting()


def _fault(matcher: LLMatcher) -> str | None:
    """A matcher that has failed allows the end of text, which would pass for a whole answer."""
    if not matcher.is_error():
        return None
    # What follows the cause is a listing of the grammar.
    cause = re.split(r"\n +\d+ \| |\n<non-verbose/>", matcher.get_error(), maxsplit=1)[0]
    cause = " ".join(cause.removeprefix("at 1(8): ").replace("NoExtensionBias", "no token can continue it").split())
    return cause if len(cause) < 400 else f"{cause[:200]} ... {cause[-200:]}"
