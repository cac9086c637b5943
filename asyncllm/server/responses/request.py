"""The body of POST /v1/responses."""

from typing import Annotated, Literal

import msgspec

from asyncllm.server.api.fields import MAX_MESSAGES, Effort, Json, SamplingRequest, StopString, StopStrings
from asyncllm.server.api.unsupported import OF_BLOCK_APIS, Unsupported
from asyncllm.types.sampling_params import invalid

_LOGPROBS = "message.output_text.logprobs"

_UNSUPPORTED: Unsupported = {**OF_BLOCK_APIS, "background": (False,), "context_management": ([],), "conversation": ()}


class Reasoning(msgspec.Struct):
    effort: Effort | None = None
    mode: Literal["standard"] | None = None


class TextConfig(msgspec.Struct):
    format: Json | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesRequest(SamplingRequest, kw_only=True):
    input: str | Annotated[list[Json], msgspec.Meta(max_length=MAX_MESSAGES)] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    store: bool = True
    max_output_tokens: int | None = None
    stop: StopString | StopStrings | None = None
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    text: TextConfig = msgspec.field(default_factory=TextConfig)
    include: list[str] = msgspec.field(default_factory=list)
    metadata: dict[str, str] = msgspec.field(default_factory=dict)
    add_special_tokens: bool = False
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)

    unsupported = _UNSUPPORTED

    def parameter_aliases(self) -> dict[str, str]:
        return {
            "prompt": "input",
            "messages": "input",
            "max_tokens": "max_output_tokens",
            "response_format": "text.format",
            "reasoning_effort": "reasoning.effort",
        }

    def answer_length(self) -> int | None:
        return self.max_output_tokens

    def json_format(self) -> Json | None:
        match self.text.format:
            case {"type": "json_schema", "schema": dict(schema)}:
                return {"type": "json_schema", "json_schema": {"schema": schema}}
            case {"type": "json_schema"}:
                raise invalid("text.format", "given an object as its schema", self.text.format)
        return self.text.format

    def check_include(self) -> None:
        """The other things that can be included are parts of hosted tools, or reasoning, which is always there."""
        if _LOGPROBS in self.include:
            raise invalid("include", "without logprobs, which only /v1/chat/completions gives", _LOGPROBS)

    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
