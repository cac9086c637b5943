"""The assistant's message, in the shape that OpenAI's API and chat templates share, and how events add up to it."""

from collections.abc import Iterable
from typing import Literal, TypedDict

from asyncllm.chat.events import ArgumentsDelta, ChatEvent, Finish, ReasoningDelta, TextDelta, ToolCallStart


class CalledFunction(TypedDict, total=False):
    name: str
    arguments: str


class ChatToolCall(TypedDict, total=False):
    index: int
    id: str
    type: Literal["function"]
    function: CalledFunction


class AssistantMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None
    tool_calls: list[ChatToolCall]


def new_message() -> AssistantMessage:
    return {"role": "assistant", "content": None}


def add_events(message: AssistantMessage, events: Iterable[ChatEvent], *, is_delta: bool, has_calls: bool) -> None:
    """In a delta, each call says which of the answer's it is. `has_calls` is of the whole answer so far."""

    def add_call(index: int) -> ChatToolCall:
        call: ChatToolCall = {"index": index} if is_delta else {}
        message.setdefault("tool_calls", []).append(call)
        return call

    for event in events:
        match event:
            case TextDelta():
                message["content"] = (message.get("content") or "") + event.text
            case ReasoningDelta():
                message["reasoning"] = (message.get("reasoning") or "") + event.text
            case ToolCallStart():
                call = add_call(event.index)
                call |= {"id": event.id, "type": "function", "function": {"name": event.name, "arguments": ""}}
            case ArgumentsDelta():  # they continue a call of this message, or else one of an earlier delta
                function = (message.get("tool_calls") or [add_call(event.index)])[-1].setdefault("function", {})
                function["arguments"] = function.get("arguments", "") + event.text
            case Finish() if not has_calls:  # an answer without text has null content only if it has calls
                message["content"] = message.get("content") or ""
