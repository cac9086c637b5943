"""What happens in one answer to a chat, in the order in which the model writes it."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(slots=True)
class TextDelta:
    text: str


@dataclass(slots=True)
class ToolCallStart:
    index: int  # among the answer's calls
    id: str
    name: str


@dataclass(slots=True)
class ArgumentsDelta:
    """More of the JSON arguments of the call that started last."""

    index: int
    text: str


@dataclass(slots=True)
class Finish:
    """The last event. The reason is "tool_calls" if the model stopped by itself and all of its calls are complete."""

    reason: FinishReason
    stop_reason: int | str | None = None  # the stop string or stop token; None for the model's own end


ChatEvent = ReasoningDelta | TextDelta | ToolCallStart | ArgumentsDelta | Finish
