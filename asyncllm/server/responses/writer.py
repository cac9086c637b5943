"""Writes an answer as a response, or as the events that stream one, and stores it."""

import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Literal, TypedDict

import anyio.to_thread

from asyncllm.chat.blocks import Block
from asyncllm.chat.planner import ChatPlan
from asyncllm.server.api.block_writer import BlockWriter
from asyncllm.server.api.fields import Json
from asyncllm.server.http.errors import describe_failure
from asyncllm.server.http.response_writer import ServerSentEvent, named_event
from asyncllm.server.http.trace import current_trace
from asyncllm.server.responses.history import History, new_response_id
from asyncllm.server.responses.items import OutputItem, output_item
from asyncllm.server.responses.request import ResponsesRequest
from asyncllm.server.responses.tools import Toolbox
from asyncllm.text.tokenizer import Tokenizer

Status = Literal["in_progress", "completed", "incomplete", "failed"]


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int
    cached_tokens_by_tier: dict[str, int]


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseObject(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Status
    error: dict[str, str] | None
    incomplete_details: dict[str, str] | None
    output: list[Json]
    usage: ResponseUsage | None
    # The rest repeats the request.
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    previous_response_id: str | None
    reasoning: Json
    store: bool
    temperature: float
    text: Json
    tool_choice: str | Json
    tools: list[Json]
    top_p: float
    truncation: Literal["disabled"]


class ResponseEvent(TypedDict):
    type: str


class ResponseObjectWriter(BlockWriter[ResponseObject]):
    def __init__(
        self,
        request: ResponsesRequest,
        model: str,
        plan: ChatPlan,
        toolbox: Toolbox,
        history: History,
        tokenizer: Tokenizer,
    ) -> None:
        super().__init__(plan.answer_format)
        self.id = f"response-{current_trace.get().id}"  # the response's own id is a secret, so it stays out of logs
        self._request, self._model, self._params = request, model, plan.params
        self._toolbox, self._history, self._tokenizer = toolbox, history, tokenizer
        self._response_id, self._created = new_response_id(), int(time.time())
        self._items: list[OutputItem] = []
        self._sequence_numbers = count()
        self._reasoning_tokens = 0

    async def finish(self) -> None:
        await super().finish()
        if reasoning := "".join(block.text for block in self._answer.blocks if block.kind == "reasoning"):
            # A token can span the end of a thought, so the text is counted again. That may differ by a few tokens.
            counted = len(await anyio.to_thread.run_sync(self._tokenizer.encode, reasoning, False))
            self._reasoning_tokens = min(counted, self.usage.generated)
        await self._history.save(self._response_id, self.body())

    def body(self) -> ResponseObject:
        is_cut_off = self._ending.reason == "length"
        response = self._response("incomplete" if is_cut_off else "completed")
        response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut_off else None
        response["output"], response["usage"] = [item.whole() for item in self._items], self._usage()
        return response

    def last_events(self, error: Exception | None) -> list[ServerSentEvent]:
        events = self._opening_once()
        if error is None:
            response = self.body()
        else:
            failure, response = describe_failure(error), self._response("failed")
            code = "server_error" if failure.status >= 500 else "invalid_prompt"
            response["error"] = {"code": code, "message": failure.message}
        events += self._numbered([{"type": f"response.{response['status']}", "response": response}])
        return [*map(named_event, events)]

    def _opening(self) -> Iterator[Json]:
        response = self._response("in_progress")
        return self._numbered({"type": f"response.{kind}", "response": response} for kind in ("created", "in_progress"))

    def _block_start(self, block: Block) -> Iterator[Json]:
        self._items.append(output_item(block, self._response_id, self._toolbox.names))
        return self._numbered(self._items[-1].start(), output_index=block.index)

    def _block_delta(self, block: Block, text: str) -> Iterator[Json]:
        return self._numbered(self._items[-1].delta(text), output_index=block.index)

    def _block_end(self, block: Block) -> Iterator[Json]:
        return self._numbered(self._items[-1].end(), output_index=block.index)

    def _numbered(self, events: Iterable[Json], **shared: int) -> Iterator[Json]:
        return ({**event, **shared, "sequence_number": next(self._sequence_numbers)} for event in events)

    def _response(self, status: Status) -> ResponseObject:
        request = self._request
        return {
            "id": self._response_id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "metadata": request.metadata,
            "parallel_tool_calls": request.parallel_tool_calls,
            "previous_response_id": request.previous_response_id,
            "reasoning": {"effort": request.reasoning.effort, "summary": None},
            "store": request.store,
            "temperature": self._params.temperature,
            "text": {"format": request.text.format or {"type": "text"}},
            "tool_choice": request.tool_choice,
            "tools": request.tools,
            "top_p": self._params.top_p,
            "truncation": "disabled",
        }

    def _usage(self) -> ResponseUsage:
        prompt, cached, by_tier = self.usage.prompt_tokens()
        return {
            "input_tokens": prompt,
            "input_tokens_details": {
                "cached_tokens": cached,
                "cache_write_tokens": 0,
                "cached_tokens_by_tier": by_tier,
            },
            "output_tokens": self.usage.generated,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt + self.usage.generated,
        }
