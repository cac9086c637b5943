"""Turns a request's constraints into a guide for each of its answers. This is the engine's entry to the package.

`Guides` owns the sandbox and its mask queues. It translates and checks a request's grammar once, away from the
event loop. A `GrammarGuide` then asks the grammar's queue for one answer's masks, token by token.
"""

import asyncio
import hashlib
import time
import weakref
import zlib
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import anyio
import anyio.to_thread
import numpy as np
import numpy.typing as npt

from asyncllm.structured.bad_words import BadWords, BadWordsGuide
from asyncllm.structured.guide import MASK_WAIT_SECONDS, Forecaster, Guide
from asyncllm.structured.known_cheap import is_known_cheap
from asyncllm.structured.lark import TOOL_LABEL, as_grammar
from asyncllm.structured.mask_queue import AssignedGrammar, MaskQueue, RemoteMatcher
from asyncllm.structured.messages import GUESS_SECONDS, MatcherSpec, Vocabulary, WorkerLimits
from asyncllm.structured.sandbox import Sandbox
from asyncllm.structured.scout import DraftMasks, GrammarForecaster, ScoutedGrammar
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import DeadEndError, VLLMValidationError
from asyncllm.types.sampling_params import SamplingParams, StructuredOutputsParams

# A grammar that had to move to the expensive queue to compile starts there next time, so that it does not kill another
# queue's worker again. This many are remembered.
MAX_KNOWN_EXPENSIVE = 1024
TRANSLATION_THREADS = 2
_BAD_SCHEMA = "failed to compile JSON schema"  # how llguidance starts such an error

GuideFactory = Callable[[], Guide]


class SandboxLimits(NamedTuple):
    """The limits of each queue's worker. A grammar that exceeds those of its first queue moves to `expensive`."""

    cheap: WorkerLimits = WorkerLimits(seconds=0.2, memory_bytes=128 * 2**20)  # for what `is_known_cheap` accepts
    general: WorkerLimits = WorkerLimits(seconds=0.2, memory_bytes=64 * 2**20)  # all other grammars start here
    expensive: WorkerLimits = WorkerLimits(seconds=2.0, memory_bytes=96 * 2**20)
    scout: WorkerLimits = WorkerLimits(seconds=0.2, memory_bytes=64 * 2**20)  # for guesses; no grammar moves from it


class Guides:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_token_ids: Collection[int],
        wake: Callable[[], None],
        limits: SandboxLimits,
    ) -> None:
        """`wake` is called, from any thread, when a late mask is ready and its answer can be scheduled again."""
        self._tokenizer, self._vocab_size, self._eos_token_ids, self._wake = tokenizer, vocab_size, eos_token_ids, wake
        self._sandbox = Sandbox(partial(read_vocabulary, tokenizer, vocab_size))
        self._expensive = MaskQueue("expensive", limits.expensive, self._sandbox, fallback=None)
        self._cheap = MaskQueue("cheap", limits.cheap, self._sandbox, fallback=self._expensive)
        self._general = MaskQueue("general", limits.general, self._sandbox, fallback=self._expensive)
        self._scout = MaskQueue("scout", limits.scout, self._sandbox, fallback=None)
        self._queues = (self._cheap, self._general, self._expensive, self._scout)
        for queue in self._queues:  # their threads must also end if the engine is dropped without being closed
            weakref.finalize(self, queue.stop).atexit = False
        self._known_expensive: dict[bytes, None] = {}  # the digests of grammars, oldest first
        # Separate thread limits keep a slow translation from holding up tokenization or the cheap grammars.
        self._cheap_threads = anyio.CapacityLimiter(TRANSLATION_THREADS)
        self._general_threads = anyio.CapacityLimiter(TRANSLATION_THREADS)

    async def prepare(self, params: SamplingParams) -> GuideFactory | None:
        """Check a request's constraints, and return a function that makes one answer's guide. None if it has none."""
        inner = None
        if params.structured_outputs is not None:
            inner = await self._prepare_grammar(params.structured_outputs, params.stop_token_ids or ())
        if not params.bad_words:
            return inner
        words = await anyio.to_thread.run_sync(BadWords, params.bad_words, self._tokenizer, self._vocab_size)
        return lambda: BadWordsGuide(words, inner() if inner else None)

    def close(self) -> None:
        """Blocks until the sandbox's processes and the queues' threads have ended."""
        for queue in self._queues:
            queue.stop()
        self._sandbox.close()
        for queue in self._queues:
            queue.join()

    async def _prepare_grammar(self, constraint: StructuredOutputsParams, stop_ids: Collection[int]) -> GuideFactory:
        parameter = constraint._parameter
        if not (stop_tokens := frozenset((*self._eos_token_ids, *stop_ids))):
            message = f"{parameter} needs stop_token_ids, because this model names no end-of-text token"
            raise VLLMValidationError(message, parameter=parameter)
        try:
            grammar = await self._compile(constraint, stop_tokens)
        except DeadEndError as error:
            culprit = await self._find_bad_tool(constraint, stop_tokens) if _BAD_SCHEMA in str(error) else None
            raise VLLMValidationError(culprit or f"{parameter} can't be used: {error}", parameter=parameter) from None
        scouted = ScoutedGrammar(grammar.spec, self._scout)
        return partial(GrammarGuide, grammar, scouted, self._tokenizer, self._vocab_size, self._wake)

    async def _find_bad_tool(self, constraint: StructuredOutputsParams, stop_tokens: frozenset[int]) -> str | None:
        """llguidance does not say which of a grammar's schemas it refuses, so each tool's is compiled alone."""
        for part in constraint._built_from:
            if part._parameter == "tools" and isinstance(part.json, dict) and TOOL_LABEL in part.json:
                try:
                    await self._compile(part, stop_tokens)
                except DeadEndError as error:
                    return f"{part.json[TOOL_LABEL]}: tools can't be used: {error}"
        return None

    async def _compile(self, constraint: StructuredOutputsParams, stop_tokens: frozenset[int]) -> AssignedGrammar:
        lark, queue = await self._translate(constraint)
        spec, digest = MatcherSpec(lark, stop_tokens), hashlib.sha256(lark).digest()
        grammar = AssignedGrammar(spec, self._expensive if digest in self._known_expensive else queue)
        # Computing one mask now reveals a bad grammar before the response starts, and leaves a good one compiled in
        # the worker's cache.
        probe = RemoteMatcher(grammar)
        grammar.queue.submit(probe)
        try:
            await asyncio.wrap_future(probe.mask)
        finally:
            grammar.queue.release(probe)
            if grammar.queue is self._expensive:
                self._known_expensive[digest] = None
                if len(self._known_expensive) > MAX_KNOWN_EXPENSIVE:
                    del self._known_expensive[next(iter(self._known_expensive))]
        return grammar

    async def _translate(self, constraint: StructuredOutputsParams) -> tuple[bytes, MaskQueue]:
        """Returns the constraint as compressed Lark, and the queue that it starts in."""
        if lark := await anyio.to_thread.run_sync(
            lambda: _to_lark(constraint) if is_known_cheap(constraint) else None, limiter=self._cheap_threads
        ):
            return lark, self._cheap
        return await anyio.to_thread.run_sync(_to_lark, constraint, limiter=self._general_threads), self._general


class GrammarGuide:
    """A `Guide` for a grammar. Its matcher is made at the first `ask`, so a waiting answer costs a worker nothing."""

    def __init__(
        self,
        grammar: AssignedGrammar,
        scouted: ScoutedGrammar,
        tokenizer: Tokenizer,
        vocab_size: int,
        wake: Callable[[], None],
    ) -> None:
        self._grammar, self._wake = grammar, wake
        self._tokens: list[int] = []
        self._matcher: RemoteMatcher | None = None
        self._is_late = False
        self._draft_masks = DraftMasks(scouted, self._tokens)
        self._forecaster = GrammarForecaster(scouted, self._tokens, tokenizer, vocab_size, wake)
        self._mask_seconds = (0.0, 0.0)  # of the last two masks

    @property
    def is_late(self) -> bool:
        return self._is_late and self._matcher is not None and not self._matcher.mask.done()

    @property
    def is_stalled(self) -> bool:
        return self.is_late and self._grammar.queue.fallback is None  # only the expensive queue has no fallback

    @property
    def forecaster(self) -> Forecaster | None:
        return self._forecaster if self._affordable_masks(1) else None

    def room_for_drafts(self, most: int) -> int:
        return self._affordable_masks(most) if self._draft_masks.is_free else 0

    def ask(self, generated: Sequence[int]) -> None:
        self._draft_masks.ask(())
        if (matcher := self._matcher) is None:
            matcher = self._matcher = RemoteMatcher(self._grammar, self._tokens)
        elif generated:
            matcher.mask, self._mask_seconds = Future(), (self._mask_seconds[1], matcher.last_mask_seconds)
        else:  # this mask has been requested already
            return
        matcher.tokens += generated
        self._is_late = False
        # After a slow mask the next is likely to be slow too, so no step should spend time waiting for it.
        if matcher.last_mask_seconds > MASK_WAIT_SECONDS:
            self._mark_late(matcher)
        self._grammar.queue.submit(matcher)

    def ask_draft(self, draft: Sequence[int]) -> None:
        self._draft_masks.ask(draft)

    def allowed(self, deadline: float) -> list[npt.NDArray[np.int32]]:
        if (matcher := self._matcher) is None:  # the request was aborted while its step ran
            return []
        try:
            mask = np.frombuffer(matcher.mask.result(deadline - time.monotonic()), np.int32)
        except TimeoutError:
            self._mark_late(matcher)
            return []
        except DeadEndError as error:
            raise DeadEndError(f"the grammar failed: {error}") from None
        of_draft = self._draft_masks.get(deadline)
        return [mask, *np.frombuffer(of_draft, np.int32).reshape(-1, len(mask))] if of_draft else [mask]

    def close(self) -> None:
        self._draft_masks.close()
        self._forecaster.close()
        if self._matcher is not None:
            self._grammar.queue.release(self._matcher)
            self._matcher = None

    def _affordable_masks(self, most: int) -> int:
        """How many fit the time for guesses. The quicker of two masks counts, as a state's first one is often slow."""
        if self._is_late or self._grammar.queue.fallback is None:
            return 0
        seconds = min(self._mask_seconds)
        return most if seconds * most <= GUESS_SECONDS else int(GUESS_SECONDS / seconds)

    def _mark_late(self, matcher: RemoteMatcher) -> None:
        self._is_late, wake = True, self._wake
        matcher.mask.add_done_callback(lambda _: wake())


def _to_lark(constraint: StructuredOutputsParams) -> bytes:
    return zlib.compress(as_grammar(constraint).encode(), level=1)


def read_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> Vocabulary:
    return Vocabulary(list(map(tokenizer.token_bytes, range(vocab_size))), tokenizer.all_special_ids)
