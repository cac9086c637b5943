"""The body of POST /v1/messages, and of its count_tokens."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from asyncllm.server.api.fields import MAX_MESSAGES, Effort, Json, SamplingRequest, StopStrings
from asyncllm.server.api.unsupported import OF_BLOCK_APIS, Unsupported
from asyncllm.types.sampling_params import invalid

_UNSUPPORTED: Unsupported = {
    **OF_BLOCK_APIS,
    **dict.fromkeys(("compaction", "container", "resumption", "thread"), ()),
    "mcp_servers": ([],),
}


class MessagesToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    display: str | None = None


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(msgspec.Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class InputMessage(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json] = ""
    # Only a system message has these two.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None
    tool_calls: list[Any] | None = None  # OpenAI's spelling, which is read only to be refused


class ContextManagement(msgspec.Struct):
    edits: list[Json] = msgspec.field(default_factory=list)


class MessagesRequest(SamplingRequest, kw_only=True):
    messages: Annotated[list[InputMessage], msgspec.Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[Json] | None = None
    max_tokens: int | None = None
    stop_sequences: StopStrings | None = None
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: MessagesToolChoice = msgspec.field(default_factory=MessagesToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older place of output_config.format
    context_management: ContextManagement = msgspec.field(default_factory=ContextManagement)
    add_special_tokens: bool = False
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)

    unsupported = _UNSUPPORTED

    @classmethod
    def check_fields(cls, given: Mapping[str, Any]) -> None:
        super().check_fields(given)
        match given:
            case {"output_config": {"task_budget": budget}} if budget is not None:
                raise invalid("output_config.task_budget", "left out: only max_tokens limits an answer", budget)

    def parameter_aliases(self) -> dict[str, str]:
        return {
            "prompt": "messages",
            "stop": "stop_sequences",
            "response_format": "output_format" if self.output_format else "output_config.format",
            "reasoning_effort": "output_config.effort" if self.effort() else "thinking",
        }

    def effort(self) -> Effort | None:
        """A system message may change it in mid-conversation, and the latest one counts."""
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        return next((config.effort for config in reversed(configs) if config and config.effort), None)

    def answer_length(self) -> int | None:
        return self.max_tokens

    def json_format(self) -> Json | None:
        given = self.output_format or self.output_config.format
        return {"type": "json_schema", "json_schema": {"schema": given.schema}} if given else None
