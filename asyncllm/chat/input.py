"""What a caller asks of a chat, in terms that belong to no API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncllm.chat.tools.config import AUTO, ToolChoice


@dataclass(frozen=True, kw_only=True)
class ChatInput:
    """Messages, tools and documents are the dicts that Hugging Face's chat templates take."""

    messages: Sequence[Any]
    tools: list[dict[str, Any]] | None = None
    tool_choice: ToolChoice = AUTO
    parallel_tool_calls: bool = True
    # If false, calls that can't be parsed are left as text: those in an unknown format, or of tools in another shape.
    must_parse_calls: bool = True
    # If true, the answer is either tool calls or JSON that matches the sampling parameters' `structured_outputs`.
    json_or_calls: bool = False
    thinks_before_constraint: bool = True  # if false, `structured_outputs` holds all the text, and no thought is read
    documents: list[dict[str, str]] | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # None means true, unless the final message is continued
    chat_template_kwargs: Mapping[str, Any] | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)  # of `render_prompt`, from a trusted caller
    tokenization_kwargs: Mapping[str, Any] = field(default_factory=dict)
    cache_salt: str | None = None
