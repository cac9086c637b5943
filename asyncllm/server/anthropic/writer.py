"""Writes an answer as Anthropic's message, or as the events that stream one."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, TypedDict

import msgspec

from asyncllm.chat.blocks import Block
from asyncllm.chat.tools.parser import AnswerFormat
from asyncllm.server.anthropic.request import MessagesRequest
from asyncllm.server.anthropic.signature import sign
from asyncllm.server.api.block_writer import BlockWriter
from asyncllm.server.api.fields import Json
from asyncllm.server.http.error_shapes import ANTHROPIC
from asyncllm.server.http.errors import describe_failure
from asyncllm.server.http.response_writer import ServerSentEvent, named_event
from asyncllm.server.http.trace import current_trace

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]


class MessageUsage(TypedDict):
    input_tokens: int  # only those that were not cached
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class Message(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage


class MessageEvent(TypedDict):
    type: str


class MessageWriter(BlockWriter[Message]):
    def __init__(self, request: MessagesRequest, model: str, answer_format: AnswerFormat) -> None:
        super().__init__(answer_format)
        self.id = f"msg_{current_trace.get().id}"
        self._model = model
        self._omits_thinking = request.thinking is not None and request.thinking.display == "omitted"
        # A call's input must be valid JSON, so it is held until it is whole, unless its tool has asked otherwise.
        self._eager_tools = {tool["name"] for tool in request.tools if tool.get("eager_input_streaming")}

    def body(self) -> Message:
        return self._message([*map(self._content, self._answer.blocks)], *self._stop())

    def last_events(self, error: Exception | None) -> list[ServerSentEvent]:
        if error is not None:
            return ANTHROPIC.last_events(describe_failure(error))
        reason, sequence = self._stop()
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        last: list[Json] = [{"type": "message_delta", "delta": delta, "usage": self._usage()}, {"type": "message_stop"}]
        return [*map(named_event, last)]

    def _opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message([], None, None)}

    def _block_start(self, block: Block) -> Iterator[Json]:
        empty: Json = {"type": "text", "text": ""}
        if block.kind == "reasoning":
            empty = {"type": "thinking", "thinking": "", "signature": ""}
        elif block.kind == "call":
            empty = {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _block_delta(self, block: Block, text: str) -> Iterator[Json]:
        """Text that is held back still gives an empty delta, so that the client does not think the stream is dead."""
        if block.kind == "reasoning":
            yield _delta(block, type="thinking_delta", thinking="" if self._omits_thinking else text)
        elif block.kind == "call":
            yield _delta(block, type="input_json_delta", partial_json=text if block.name in self._eager_tools else "")
        else:
            yield _delta(block, type="text_delta", text=text)

    def _block_end(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, type="signature_delta", signature=self._content(block)["signature"])
        elif block.kind == "call" and block.name not in self._eager_tools:
            yield _delta(block, type="input_json_delta", partial_json=msgspec.json.encode(_input(block)).decode())
        yield {"type": "content_block_stop", "index": block.index}

    def _content(self, block: Block) -> Json:
        if block.kind == "reasoning":
            shown, hidden = ("", block.text) if self._omits_thinking else (block.text, "")
            return {"type": "thinking", "thinking": shown, "signature": sign(hidden)}
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}
        return {"type": "text", "text": block.text}

    def _stop(self) -> tuple[StopReason, str | None]:
        ending = self._ending
        if ending.reason != "stop":
            return "tool_use" if ending.reason == "tool_calls" else "max_tokens", None
        return ("stop_sequence", ending.stop_reason) if isinstance(ending.stop_reason, str) else ("end_turn", None)

    def _message(self, content: list[Json], reason: StopReason | None, sequence: str | None) -> Message:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": reason,
            "stop_sequence": sequence,
            "usage": self._usage(),
        }

    def _usage(self) -> MessageUsage:
        prompt, cached, _ = self.usage.prompt_tokens()
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,  # every prompt is cached, so writing has no count of its own
            "output_tokens": self.usage.generated,
        }


def _delta(block: Block, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _input(call: Block) -> Json:
    """Arguments that are cut off or malformed are wrapped. As an empty object, they could run a tool with defaults."""
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(call.text, type=Json)
    return {"INVALID_JSON": call.text}
