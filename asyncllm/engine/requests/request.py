"""A request as its caller sees it: answers that grow, and a stream that reports them."""

import asyncio
import weakref
from collections import abc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Self

from asyncllm.engine.requests.lazy_sequence import LazySequence
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.text.detokenizer import Detokenizer
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import EngineGenerateError
from asyncllm.types.inputs import Prompt
from asyncllm.types.outputs import CompletionOutput, Logprob, RequestOutput
from asyncllm.types.sampling_params import RequestOutputKind, SamplingParams
from asyncllm.worker.messages import TokenLogprobs

_watched: ContextVar["list[Request] | None"] = ContextVar("watched_requests", default=None)


@contextmanager
def watch_requests() -> Iterator[list["Request"]]:
    """Collects the requests that this task, and the tasks that it starts, give to an engine. Traces use it."""
    requests: list[Request] = []
    token = _watched.set(requests)
    try:
        yield requests
    finally:
        _watched.reset(token)
        requests.clear()  # a task of the engine's that was started meanwhile still has the list, and may live long


class Answer:
    """One of a request's `n` answers: its text, its logprobs and why it ended."""

    def __init__(self, request: "Request", index: int, sequence: Sequence) -> None:
        # A weak reference avoids a cycle, so a finished request is freed at once and not by a later collection.
        self._request = weakref.ref(request)
        self.index = index
        self.sequence = sequence
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.scheduled_at = self.first_token_at = self.last_token_at = 0.0

        params = request.params
        self._detokenizer = Detokenizer(request.tokenizer, params) if params.detokenize else None
        self._cumulative_logprob = None if params.logprobs is None else 0.0
        self._reported = sequence.prompt_length  # how many of the sequence's tokens the reader has
        self._unread_text: list[str] = []
        self._unread_logprobs: list[TokenLogprobs] = []
        self._text = ""
        self._logprobs: list[dict[int, Logprob]] = []

    @property
    def request(self) -> "Request":
        request = self._request()
        assert request is not None
        return request

    @property
    def unread_tokens(self) -> int:
        return len(self.sequence.tokens) - self._reported

    def push(self, token: int, entry: TokenLogprobs | None) -> str | None:
        """Take in the sequence's latest token. Returns the reason to finish, if it gives one."""
        sequence = self.sequence
        if entry is not None:
            self._unread_logprobs.append(entry)
            self._cumulative_logprob = (self._cumulative_logprob or 0.0) + entry.logprob
        stops = token in sequence.stop_tokens
        if self._detokenizer and (not stops or sequence.params.include_stop_str_in_output):
            self._unread_text.append(self._detokenizer.push(token))
            if self._detokenizer.stop_reason is not None:
                self.stop_reason = self._detokenizer.stop_reason
                return "stop"
        if stops:
            self.stop_reason = token if token in (sequence.params.stop_token_ids or ()) else None
            return "stop"
        return "length" if len(sequence.tokens) >= sequence.max_length else None

    def finish(self, reason: str) -> None:
        self.finish_reason = reason
        if self._detokenizer:
            self._unread_text.append(self._detokenizer.flush())

    def read(self, kind: RequestOutputKind) -> CompletionOutput:
        tokens = self.sequence.tokens
        text, start = "".join(self._unread_text), self._reported
        logprobs = self.request.logprobs(self._unread_logprobs)
        self._unread_text, self._unread_logprobs, self._reported = [], [], len(tokens)
        if kind is RequestOutputKind.CUMULATIVE:
            self._text += text
            self._logprobs += logprobs
            text, start, logprobs = self._text, self.sequence.prompt_length, self._logprobs.copy()
        return CompletionOutput(
            self.index,
            text,
            tokens[start:],
            self._cumulative_logprob,
            None if self._cumulative_logprob is None else logprobs,
            None,
            self.finish_reason,
            self.stop_reason,
            self.request.prompt.adapter,
        )


class Request:
    """An output is built only when it is read, so what a slow reader has missed merges at no cost."""

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        tokenizer: Tokenizer,
        arrived_at: float,
        sequences: abc.Iterable[Sequence],
    ) -> None:
        self.id = request_id
        self.prompt = prompt
        self.params = params
        self.tokenizer = tokenizer
        self.arrived_at = arrived_at
        self.answers = [Answer(self, index, sequence) for index, sequence in enumerate(sequences)]
        self.unfinished = params.n
        self.lazy_logprobs = False
        self._to_logprob_dict = partial(_to_logprob_dict, tokenizer if params.detokenize else None)
        self._unread: set[Answer] = set()
        self._prompt_logprobs: abc.Sequence[dict[int, Logprob] | None] | None = None
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        if (watched := _watched.get()) is not None:
            watched.append(self)

    def notify(self, answer: Answer) -> None:
        self._unread.add(answer)
        if self._has_output():
            self._wake()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._wake()

    async def next_output(self) -> RequestOutput | None:
        """Waits for the next output. None after the last."""
        while self._error is None and self.unfinished and not self._has_output():
            if self._waiter is not None:
                raise RuntimeError("another task is already reading this stream")
            self._waiter = asyncio.get_running_loop().create_future()
            try:
                await self._waiter
            finally:
                self._waiter = None
        if self._error is not None:
            raise self._error
        return self._read() if self._unread else None

    def logprobs(self, entries: list[TokenLogprobs]) -> abc.Sequence[dict[int, Logprob]]:
        if self.lazy_logprobs and entries:
            return LazySequence(self._to_logprob_dict, entries)
        return list(map(self._to_logprob_dict, entries))

    def _has_output(self) -> bool:
        return bool(self._unread) and not (self.unfinished and self.params.output_kind is RequestOutputKind.FINAL_ONLY)

    def _wake(self) -> None:
        waiter = self._waiter
        if waiter is not None and not waiter.done() and not waiter.get_loop().is_closed():
            waiter.set_result(None)

    def _read(self) -> RequestOutput:
        delta = self.params.output_kind is RequestOutputKind.DELTA
        answers = sorted(self._unread, key=lambda answer: answer.index) if delta else self.answers
        self._unread.clear()
        first = self.answers[0].sequence
        prompt_logprobs = None if delta else self._prompt_logprobs
        if self.params.prompt_logprobs is not None and self._prompt_logprobs is None and not first.needs_all_logits:
            describe = self._to_logprob_dict
            lazy = LazySequence(lambda entry: entry and describe(entry), [None, *first.prompt_logprobs])
            prompt_logprobs = self._prompt_logprobs = lazy if self.lazy_logprobs else list(lazy)
        return RequestOutput(
            self.id,
            self.prompt.text,
            self.prompt.token_ids,
            prompt_logprobs,
            [answer.read(self.params.output_kind) for answer in answers],
            not self.unfinished,
            lora_request=self.prompt.adapter,
            num_cached_tokens=first.local_tokens + first.remote_tokens,
            cached_tokens_by_tier={"local": first.local_tokens, **first.tokens_by_store},
        )


def _to_logprob_dict(tokenizer: Tokenizer | None, entry: TokenLogprobs) -> dict[int, Logprob]:
    """vLLM's form of logprobs: the chosen token first, then the best ones."""
    text = (lambda _: None) if tokenizer is None else tokenizer.token_text
    described = {entry.token: Logprob(entry.logprob, entry.rank, text(entry.token))}
    for rank, (token, logprob) in enumerate(zip(entry.top_tokens, entry.top_logprobs, strict=True), 1):
        described[token] = Logprob(logprob, rank, text(token))
    return described


class RequestStream:
    """A request's outputs. Closing it, or cancelling the task that waits on it, aborts the request."""

    def __init__(self, request: Request, abort: Callable[[Request], None]) -> None:
        self._request = request
        self._abort = abort

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        try:
            output = await self._request.next_output()
        except asyncio.CancelledError:
            self.close()
            raise
        except (KeyboardInterrupt, SystemExit):
            # The output that was being built is lost, so what followed it would have a gap.
            self._request.fail(EngineGenerateError("this stream was interrupted while it was being read"))
            self.close()
            raise
        if output is None:
            raise StopAsyncIteration
        return output

    def describe_logprobs_lazily(self) -> None:
        """Make each token's logprobs only when they are read. It does not help cumulative outputs, which keep all."""
        self._request.lazy_logprobs = True

    def close(self) -> None:
        self._abort(self._request)
