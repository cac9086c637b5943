"""Prepares a request's guides, off the loop. llguidance is imported when the first grammar comes."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import anyio
import anyio.to_thread

from asyncllm.engine.plan import Guide
from asyncllm.errors import VLLMValidationError
from asyncllm.sampling_params import SamplingParams, StructuredOutputsParams
from asyncllm.structured import trial
from asyncllm.structured.harmless import is_harmless
from asyncllm.structured.lark import as_grammar
from asyncllm.structured.masks import BadWords, BadWordsGuide
from asyncllm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from asyncllm.structured.grammar import Grammar

CACHED_GRAMMARS = 64
COMPILES_AT_ONCE = 4

NewGuide = Callable[[], Guide]


@dataclass
class _Entry:
    grammar: "Grammar | None" = None
    compiling: anyio.Lock = field(default_factory=anyio.Lock)


class Guides:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._vocabulary: LLTokenizer | None = None
        self._reading_vocabulary = threading.Lock()
        self._cache: dict[str, _Entry] = {}  # by Lark text, the least recently used first
        # Threads of their own, so that slow grammars hold up neither tokenizing nor ordinary grammars.
        self._ordinary = anyio.CapacityLimiter(COMPILES_AT_ONCE)
        self._unusual = anyio.CapacityLimiter(COMPILES_AT_ONCE)

    async def prepare(self, params: SamplingParams) -> NewGuide | None:
        """What makes each answer's guide; None if they need none."""
        inner = None
        if params.structured_outputs is not None:
            inner = await self._follow(params.structured_outputs, params.stop_token_ids or ())
        if not params.bad_words:
            return inner
        words = await anyio.to_thread.run_sync(BadWords, params.bad_words, self._tokenizer, self._vocab_size)
        return lambda: BadWordsGuide(words, inner() if inner else None)

    async def _follow(self, constraint: StructuredOutputsParams, stop_token_ids: Collection[int]) -> NewGuide:
        parameter = constraint._parameter
        if not (ends := {*self._eos_token_ids, *stop_token_ids}):
            message = f"{parameter} needs stop_token_ids, because this model names no end-of-text token"
            raise VLLMValidationError(message, parameter=parameter)
        lark = await anyio.to_thread.run_sync(as_grammar, constraint)
        entry = self._cache[lark] = self._cache.pop(lark, _Entry())
        if len(self._cache) > CACHED_GRAMMARS:
            del self._cache[next(iter(self._cache))]
        async with entry.compiling:
            if entry.grammar is None or entry.grammar.tokens_left <= 0:
                entry.grammar = await anyio.to_thread.run_sync(
                    lambda: self._compile(lark, parameter) if is_harmless(constraint) else None, limiter=self._ordinary
                ) or await anyio.to_thread.run_sync(self._try_and_compile, lark, parameter, limiter=self._unusual)
        from asyncllm.structured.grammar import Ending, GrammarGuide

        return partial(GrammarGuide, entry.grammar, Ending(ends, entry.grammar.vocabulary))

    def _try_and_compile(self, lark: str, parameter: str) -> "Grammar":
        from asyncllm.structured.grammar import OPTIONS

        if not trial.survives(lark + OPTIONS):
            raise VLLMValidationError(
                f"{parameter} is too complex: its rules or $refs chain too deep, or it takes over "
                f"{trial.CPU_SECONDS} s or {trial.MEMORY_BYTES >> 20} MiB to compile",
                parameter=parameter,
            )
        return self._compile(lark, parameter)

    def _compile(self, lark: str, parameter: str) -> "Grammar":
        from asyncllm.structured.grammar import Grammar, read_vocabulary

        with self._reading_vocabulary:
            if self._vocabulary is None:
                self._vocabulary = read_vocabulary(self._tokenizer, self._vocab_size)
        return Grammar(lark, self._vocabulary, parameter)
