"""What the responses of completions and chats have in common: the envelope, the choices and the usage."""

import time
from abc import abstractmethod
from typing import TypeVar

import msgspec

from asyncllm.server.http.error_shapes import DONE, OPENAI
from asyncllm.server.http.errors import describe_failure
from asyncllm.server.http.response_writer import DATA, ResponseWriter, ServerSentEvent, UsageCounter
from asyncllm.server.http.trace import current_trace
from asyncllm.server.openai.bodies import Choice, Completion, Envelope, TokenUsage
from asyncllm.server.openai.requests import GenerationRequest
from asyncllm.types.outputs import CompletionOutput, RequestOutput

_Body = TypeVar("_Body", bound=Envelope)
_Choice = TypeVar("_Choice", bound=Choice)


class ChoiceUpdate(msgspec.Struct):
    """What the engine has added to one choice: a delta in a stream, and otherwise all of it."""

    index: int
    output: RequestOutput
    answer: CompletionOutput
    is_first: bool


class ChoicesWriter(ResponseWriter[_Body]):
    """For OpenAI's completions and chats. Each event has one choice, since many clients read only the first."""

    def __init__(self, request: GenerationRequest, model: str, id_prefix: str, chunk_object: str) -> None:
        self.id = f"{id_prefix}-{current_trace.get().id}"
        self.usage = UsageCounter()
        self._request = request
        self._model, self._created, self._chunk_object = model, int(time.time()), chunk_object
        self._started: set[int] = set()
        self._collected: list[ChoiceUpdate] = []

    def collect(self, prompt_index: int, output: RequestOutput) -> None:
        self._collected += self._updates(prompt_index, output)

    def body(self) -> _Body:
        body = self._body(sorted(self._collected, key=lambda update: update.index))
        body["usage"] = self._usage()
        return body

    def events(self, prompt_index: int, output: RequestOutput) -> list[ServerSentEvent]:
        events: list[ServerSentEvent] = []
        for update in self._updates(prompt_index, output):
            if chunk := self._chunk(update):
                if self._request.stream_options.continuous_usage_stats:
                    chunk["usage"] = self._usage()
                events.append((DATA, chunk))
        return events

    def last_events(self, error: Exception | None) -> list[ServerSentEvent]:
        if error is not None:
            return OPENAI.last_events(describe_failure(error))
        if not self._request.stream_options.include_usage:
            return [DONE]
        last = Completion(id=self.id, object=self._chunk_object, created=self._created, model=self._model, choices=[])
        return [(DATA, last | {"usage": self._usage()}), DONE]

    @abstractmethod
    def _body(self, updates: list[ChoiceUpdate]) -> _Body:
        """The whole response, without its usage."""

    @abstractmethod
    def _chunk(self, update: ChoiceUpdate) -> Envelope | None:
        """A stream's next chunk, without its usage. None if there is nothing to show yet."""

    def _updates(self, prompt_index: int, output: RequestOutput) -> list[ChoiceUpdate]:
        self.usage.add(prompt_index, output)
        updates = []
        for answer in output.outputs:
            index = prompt_index * self._request.n + answer.index
            if (is_first := index not in self._started) or answer.text or self._has_non_text_output(answer):
                self._started.add(index)
                updates.append(ChoiceUpdate(index, output, answer, is_first))
        return updates

    def _has_non_text_output(self, answer: CompletionOutput) -> bool:
        return bool(answer.finish_reason or answer.logprobs or self._request.return_token_ids)

    def _with_extras(self, choice: _Choice, answer: CompletionOutput) -> _Choice:
        """Adds the fields that vLLM has beyond OpenAI's."""
        if answer.finish_reason:
            choice["stop_reason"] = answer.stop_reason
        if self._request.return_token_ids:
            choice["token_ids"] = answer.token_ids
        return choice

    def _usage(self) -> TokenUsage:
        prompt, cached, cached_by_tier = self.usage.prompt_tokens()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self.usage.generated,
            "total_tokens": prompt + self.usage.generated,
            "prompt_tokens_details": {"cached_tokens": cached, "cached_tokens_by_tier": cached_by_tier},
        }
