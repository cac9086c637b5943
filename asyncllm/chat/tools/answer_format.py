"""What one answer may contain. It is all that the parser needs to know."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from asyncllm.chat.tools.config import Tool
from asyncllm.chat.tools.formats import variants
from asyncllm.chat.tools.markup import CallFormat, Channels, ThoughtFormat


@dataclass(frozen=True)
class AnswerFormat:
    """The tool calls and thoughts that an answer may have besides plain text."""

    calls: CallFormat | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that may be called, by name
    parallel: bool = True  # if not, calls after the first are dropped
    thoughts: ThoughtFormat | None = None
    thinking: bool = False  # the prompt has opened a thought, so the answer starts inside it
    # A grammar allows either a JSON reply or calls. So a marker that is quoted inside a JSON reply starts no call.
    json_or_calls: bool = False

    @property
    def channels(self) -> Channels | None:
        return self.thoughts.channels if self.thoughts else None

    @property
    def markers(self) -> list[str]:
        """The strings that the parser looks for. They must stay in the text even if they are special tokens."""
        calls = variants(self.calls) if self.calls else []
        thoughts = self.thoughts.markers if self.thoughts else []
        return [*thoughts, *(marker for one in calls for marker in one.markers)]

    @property
    def stops(self) -> list[str]:
        """The tokens that end the answer, whether or not the checkpoint lists them."""
        if self.channels:
            return list(self.channels.stops)
        return [self.calls.stop] if self.calls and self.calls.stop else []
