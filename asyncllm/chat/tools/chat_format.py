"""Detects a model's formats for tool calls and thoughts, from its chat template and its vocabulary."""

import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from asyncllm.chat.tools import formats
from asyncllm.chat.tools.formats import CallFormat, ThoughtFormat
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import VLLMValidationError

# We render this made-up chat and look at the result, which is more reliable than reading the template's source.
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
_TOOL = {"type": "function", "function": {"name": "probed_tool", "description": "B", "parameters": _PARAMETERS}}
_ARGUMENTS = {"a": "probed_text"}
_QUESTION = {"role": "user", "content": "C"}


class ToolSupport(NamedTuple):
    calls: CallFormat | None  # None if the model has no format that we know
    is_native: bool  # whether the template shows tools or calls, which means that the model was trained on them


class ChatFormat:
    """One model's formats. A parser's name selects a format; without one, it is detected."""

    def __init__(
        self, tokenizer: Tokenizer, tool_call_parser: str | None = None, reasoning_parser: str | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self._named_calls = formats.CALL_FORMATS[tool_call_parser] if tool_call_parser else None
        self.thoughts = formats.THOUGHT_FORMATS[reasoning_parser] if reasoning_parser else self._find_thoughts()

    @cached_property
    def tools(self) -> ToolSupport:
        """The first use runs the template, so it must not be on the event loop."""
        offered = self._render([_QUESTION])
        called = self._render(_round_trip(_ARGUMENTS)) or self._render(_round_trip(json.dumps(_ARGUMENTS)))
        calls = self._named_calls or self._find_calls(called or offered)
        if calls is formats.MISTRAL and self._is_name_first(called):
            calls = formats.MISTRAL_ARGS
        return ToolSupport(calls, "probed_tool" in offered or "probed_text" in called)

    def token(self, marker: str) -> int | None:
        """The id of `marker`, if it is a single token."""
        token: int | None = self.tokenizer.convert_tokens_to_ids(marker)
        return token if token is not None and self.tokenizer.convert_ids_to_tokens(token) == marker else None

    def tokens(self, markers: Iterable[str]) -> frozenset[int]:
        return frozenset(token for token in map(self.token, markers) if token is not None)

    def _find_thoughts(self) -> ThoughtFormat | None:
        template = self.tokenizer.chat_template or ""
        for thoughts in formats.THOUGHT_FORMATS.values():
            if thoughts.opener in template or thoughts.closer in template or self.token(thoughts.closer) is not None:
                return thoughts
        return None

    def _find_calls(self, rendered: str) -> CallFormat | None:
        if "<function=" in rendered or "<arg_key>" in rendered:
            return None  # these formats put XML inside Hermes's tags, and would be mistaken for it
        for calls in formats.CALL_FORMATS.values():
            if calls.opener in rendered:
                return calls
        if '{"name": "probed_tool", "parameters": {"a": "probed_text"' in rendered:
            return formats.LLAMA
        if "probed_text" in rendered:
            return None  # the template writes calls, but in a format that we don't know
        return next((calls for calls in formats.CALL_FORMATS.values() if self.token(calls.opener) is not None), None)

    def _is_name_first(self, called: str) -> bool:
        return formats.ARGS in called if "probed_text" in called else self.token(formats.ARGS) is not None

    def _render(self, messages: list[dict[str, Any]]) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(messages, tools=[_TOOL], tokenize=False))
        except VLLMValidationError:
            return ""


def _round_trip(arguments: object) -> list[dict[str, Any]]:
    call = {"id": "123456789", "type": "function", "function": {"name": "probed_tool", "arguments": arguments}}
    result = {"role": "tool", "content": "D", "tool_call_id": "123456789", "name": "probed_tool"}
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
