"""Which formats a model speaks, found from its chat template and its vocabulary."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from asyncllm.errors import VLLMValidationError
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.tools import formats
from asyncllm.tools.formats import CallFormat, ThoughtFormat

# A made-up chat: what a template does with it shows more than its source does.
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
_TOOL = {"type": "function", "function": {"name": "probed_tool", "description": "B", "parameters": _PARAMETERS}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "probed_tool", "arguments": {"a": "probed_text"}}}
_CHAT: list[dict[str, Any]] = [
    {"role": "user", "content": "C"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "D", "tool_call_id": "123456789", "name": "probed_tool"},
]


class ToolSupport(NamedTuple):
    calls: CallFormat | None
    shows_tools: bool  # whether the template puts the offered tools into the prompt
    shows_calls: bool  # and earlier calls


class Dialect:
    """A format that is not named is detected."""

    def __init__(self, tokenizer: Tokenizer, tool_call_parser: str | None, reasoning_parser: str | None) -> None:
        self._tokenizer = tokenizer
        self._named_calls = formats.CALL_FORMATS[tool_call_parser] if tool_call_parser else None
        self.thoughts = formats.THOUGHT_FORMATS[reasoning_parser] if reasoning_parser else self._find_thoughts()

    @cached_property
    def tools(self) -> ToolSupport:
        """It runs the template, so first ask off the loop."""
        offered, called = self._render(_CHAT[:1]), self._render(_CHAT)
        calls = self._named_calls or self._find_calls(called or offered or "")
        if calls is formats.MISTRAL and self._is_name_first(called or ""):
            calls = formats.MISTRAL_ARGS
        # A template that fails here is left to fail, in its own words, on a real request.
        return ToolSupport(calls, offered is None or "probed_tool" in offered, "probed_text" in (called or ""))

    def token(self, marker: str) -> int | None:
        """The token that is all of `marker`."""
        token: int | None = self._tokenizer.convert_tokens_to_ids(marker)
        return token if token is not None and self._tokenizer.convert_ids_to_tokens(token) == marker else None

    def tokens(self, markers: Iterable[str]) -> frozenset[int]:
        return frozenset(token for token in map(self.token, markers) if token is not None)

    def _find_thoughts(self) -> ThoughtFormat | None:
        template = self._tokenizer.chat_template or ""
        for thoughts in formats.THOUGHT_FORMATS.values():
            if thoughts.opener in template or thoughts.closer in template or self.token(thoughts.closer) is not None:
                return thoughts
        return None

    def _find_calls(self, rendered: str) -> CallFormat | None:
        if "<function=" in rendered or "<arg_key>" in rendered:
            return None  # XML inside the tags of Hermes
        for calls in formats.CALL_FORMATS.values():
            if calls.opener in rendered:
                return calls
        if '{"name": "probed_tool", "parameters": {"a": "probed_text"' in rendered:
            return formats.LLAMA
        if "probed_text" in rendered:
            return None  # it has a format, and none of ours
        return next((calls for calls in formats.CALL_FORMATS.values() if self.token(calls.opener) is not None), None)

    def _is_name_first(self, called: str) -> bool:
        return formats.ARGS in called if "probed_text" in called else self.token(formats.ARGS) is not None

    def _render(self, messages: list[dict[str, Any]]) -> str | None:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tools=[_TOOL], tokenize=False))
        except VLLMValidationError:
            return None
