"""Prepares a request's guides, off the loop. llguidance's matchers run only in the sandbox."""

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

from asyncllm.structured.calls import Limits, Rules, Spelling
from asyncllm.structured.guide import MASK_WAIT_SECONDS, Guide
from asyncllm.structured.known_cheap import is_known_cheap
from asyncllm.structured.lanes import Lane, Route, Walk
from asyncllm.structured.lark import as_grammar
from asyncllm.structured.masks import BadWords, BadWordsGuide
from asyncllm.structured.sandbox import Sandbox
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import DeadEndError, VLLMValidationError
from asyncllm.types.sampling_params import SamplingParams, StructuredOutputsParams

COSTLY_REMEMBERED = 1024  # grammars whose compiling passed those limits, so that they don't kill a shared worker again
TRANSLATIONS_AT_ONCE = 2

NewGuide = Callable[[], Guide]


class LaneLimits(NamedTuple):
    """A grammar starts in one of the first two lanes, and moves to the third if it passes that lane's limits."""

    ordinary: Limits = Limits(seconds=0.2, memory_bytes=128 * 2**20)
    unusual: Limits = Limits(seconds=0.2, memory_bytes=64 * 2**20)
    costly: Limits = Limits(seconds=2.0, memory_bytes=96 * 2**20)


class Guides:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_token_ids: Collection[int],
        wake: Callable[[], None],
        limits: LaneLimits,
    ) -> None:
        """Any thread may call `wake`, when a mask that a sequence was left out for has come."""
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._wake = wake
        self._sandbox = Sandbox(partial(_spell, tokenizer, vocab_size))
        self._costly = Lane("costly", limits.costly, self._sandbox, None)
        self._ordinary = Lane("ordinary", limits.ordinary, self._sandbox, self._costly)
        self._unusual = Lane("unusual", limits.unusual, self._sandbox, self._costly)
        self._lanes = (self._ordinary, self._unusual, self._costly)
        for lane in self._lanes:
            weakref.finalize(self, lane.stop).atexit = False
        self._known_costly: dict[bytes, None] = {}  # digests, the oldest first
        # Threads of their own, so that a slow translation holds up neither tokenizing nor ordinary grammars.
        self._ordinary_threads = anyio.CapacityLimiter(TRANSLATIONS_AT_ONCE)
        self._unusual_threads = anyio.CapacityLimiter(TRANSLATIONS_AT_ONCE)

    async def prepare(self, params: SamplingParams) -> NewGuide | None:
        """What makes each answer's guide; None if they need none."""
        inner = None
        if params.structured_outputs is not None:
            inner = await self._follow(params.structured_outputs, params.stop_token_ids or ())
        if not params.bad_words:
            return inner
        words = await anyio.to_thread.run_sync(BadWords, params.bad_words, self._tokenizer, self._vocab_size)
        return lambda: BadWordsGuide(words, inner() if inner else None)

    def close(self) -> None:
        """Blocks until the sandbox's processes and threads have ended."""
        for lane in self._lanes:
            lane.stop()
        self._sandbox.close()
        for lane in self._lanes:
            lane.join()

    async def _follow(self, constraint: StructuredOutputsParams, stop_token_ids: Collection[int]) -> NewGuide:
        parameter = constraint._parameter
        if not (ends := frozenset((*self._eos_token_ids, *stop_token_ids))):
            message = f"{parameter} needs stop_token_ids, because this model names no end-of-text token"
            raise VLLMValidationError(message, parameter=parameter)
        grammar, lane = await self._translate(constraint)
        digest = hashlib.sha256(grammar).digest()
        route = Route(Rules(grammar, ends), self._costly if digest in self._known_costly else lane)
        # The first mask shows a bad grammar before the stream exists, and leaves a good one in the worker's cache.
        first = Walk(route)
        route.lane.submit(first)
        try:
            await asyncio.wrap_future(first.mask)
        except DeadEndError as error:
            raise VLLMValidationError(f"{parameter} can't be used: {error}", parameter=parameter) from None
        finally:
            route.lane.forget(first)
            if route.lane is self._costly:
                self._known_costly[digest] = None
                if len(self._known_costly) > COSTLY_REMEMBERED:
                    del self._known_costly[next(iter(self._known_costly))]
        return partial(GrammarGuide, route, self._wake)

    async def _translate(self, constraint: StructuredOutputsParams) -> tuple[bytes, Lane]:
        if grammar := await anyio.to_thread.run_sync(
            lambda: _packed(constraint) if is_known_cheap(constraint) else None, limiter=self._ordinary_threads
        ):
            return grammar, self._ordinary
        return await anyio.to_thread.run_sync(_packed, constraint, limiter=self._unusual_threads), self._unusual


class GrammarGuide:
    """It costs the sandbox nothing until its answer runs, however large `n` is."""

    def __init__(self, route: Route, wake: Callable[[], None]) -> None:
        self._route, self._wake = route, wake
        self._walk: Walk | None = None
        self._is_late = False

    @property
    def is_late(self) -> bool:
        return self._is_late and self._walk is not None and not self._walk.mask.done()

    @property
    def is_stalled(self) -> bool:
        return self.is_late and self._route.lane.next_lane is None

    def ask(self, generated: Sequence[int]) -> None:
        if (walk := self._walk) is None:
            walk = self._walk = Walk(self._route)
        elif generated:
            walk.mask = Future()
        else:
            return
        walk.tokens += generated
        self._is_late = False
        if walk.seconds > MASK_WAIT_SECONDS:  # this one is likely to be as slow, so no step should wait for it
            self._sit_out(walk)
        self._route.lane.submit(walk)

    def allowed(self, deadline: float) -> npt.NDArray[np.int32] | None:
        if (walk := self._walk) is None:  # the request was aborted while its step ran
            return None
        try:
            return np.frombuffer(walk.mask.result(deadline - time.monotonic()), np.int32)
        except TimeoutError:
            self._sit_out(walk)
            return None
        except DeadEndError as error:
            raise DeadEndError(f"the grammar failed: {error}") from None

    def close(self) -> None:
        if self._walk is not None:
            self._route.lane.forget(self._walk)
            self._walk = None

    def _sit_out(self, walk: Walk) -> None:
        self._is_late, wake = True, self._wake
        walk.mask.add_done_callback(lambda _: wake())


def _packed(constraint: StructuredOutputsParams) -> bytes:
    return zlib.compress(as_grammar(constraint).encode(), level=1)


def _spell(tokenizer: Tokenizer, vocab_size: int) -> Spelling:
    return Spelling(list(map(tokenizer.token_bytes, range(vocab_size))), tokenizer.all_special_ids)
