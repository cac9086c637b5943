"""What happens in one answer to a chat, in the order in which the model writes it."""

from typing import Literal

import msgspec

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


class ReasoningDelta(msgspec.Struct):
    text: str


class TextDelta(msgspec.Struct):
    text: str


class ToolCallStart(msgspec.Struct):
    index: int  # among the answer's calls
    id: str
    name: str


class ArgumentsDelta(msgspec.Struct):
    """More of the JSON arguments of the call that started last."""

    index: int
    text: str


class Finish(msgspec.Struct):
    """The last event. The reason is "tool_calls" if the model stopped by itself and all of its calls are complete."""

    reason: FinishReason
    stop_reason: int | str | None = None  # the stop string or stop token; None for the model's own end


ChatEvent = ReasoningDelta | TextDelta | ToolCallStart | ArgumentsDelta | Finish
