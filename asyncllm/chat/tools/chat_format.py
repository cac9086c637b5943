"""Detects a model's formats for tool calls and thoughts, from its chat template and its vocabulary."""

import json
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

from asyncllm.chat.events import ArgumentsDelta
from asyncllm.chat.tools import formats
from asyncllm.chat.tools.answer_format import AnswerFormat
from asyncllm.chat.tools.config import Tool
from asyncllm.chat.tools.markup import CallFormat, Tags, ThoughtFormat
from asyncllm.chat.tools.parser import AnswerParser
from asyncllm.chat.tools.writer import write_calls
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
        called = self._render_call()
        if self.thoughts is formats.HARMONY_THINK:
            calls: CallFormat | None = formats.HARMONY
        elif named := self._named_calls:
            calls = self._find_calls(formats.variants(named), called or offered) or named
        else:
            others = [one for one in formats.ALL_CALLS if one is not formats.HARMONY]
            calls = self._find_calls(others, called or offered)
        return ToolSupport(calls, "probed_tool" in offered or "probed_text" in called)

    def token(self, marker: str) -> int | None:
        """The id of `marker`, if it is a single token."""
        token: int | None = self.tokenizer.convert_tokens_to_ids(marker)
        return token if token is not None and self.tokenizer.convert_ids_to_tokens(token) == marker else None

    def tokens(self, markers: Iterable[str]) -> frozenset[int]:
        return frozenset(token for token in map(self.token, markers) if token is not None)

    def _find_thoughts(self) -> ThoughtFormat | None:
        if self._named_calls is formats.HARMONY:
            return formats.HARMONY_THINK
        template = self.tokenizer.chat_template or ""
        for thoughts in formats.ALL_THOUGHTS:
            if thoughts.channels and self._named_calls:
                continue  # channels leave no room for another format of calls
            if thoughts.opener in template or thoughts.closer in template or self.token(thoughts.closer) is not None:
                return thoughts
        return None

    def _find_calls(self, candidates: list[CallFormat], rendered: str) -> CallFormat | None:
        if "probed_text" in rendered:
            exact = (one for one in candidates if write_calls(one, [("probed_tool", _ARGUMENTS)]) in rendered)
            near = (one for one in candidates if _finds_call(one, rendered))
            return next(exact, None) or max(near, key=lambda one: _evidence(one, rendered.__contains__), default=None)
        # The template writes no calls. It may still tell the model how to, or the vocabulary may have their markers.
        template = self.tokenizer.chat_template or ""
        for shows in (rendered.__contains__, lambda text: self.token(text) is not None, template.__contains__):
            if possible := [one for one in candidates if shows(one.opener)]:
                return max(possible, key=lambda one: _evidence(one, shows))
        return None

    def _render_call(self) -> str:
        return self._render(_round_trip(_ARGUMENTS)) or self._render(_round_trip(json.dumps(_ARGUMENTS)))

    def _render(self, messages: list[dict[str, Any]]) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(messages, tools=[_TOOL], tokenize=False))
        except VLLMValidationError:
            return ""


def _finds_call(calls: CallFormat, text: str) -> bool:
    events = AnswerParser(AnswerFormat(calls, {"probed_tool": Tool(_PARAMETERS, False)})).feed(text, last=True)
    return any(isinstance(event, ArgumentsDelta) and "probed_text" in event.text for event in events)


def _evidence(calls: CallFormat, shows: Callable[[str], bool]) -> int:
    """How many of the format's own pieces of markup are shown."""
    tags = calls.arguments.parts if isinstance(calls.arguments, Tags) else []
    return sum(map(shows, {*calls.markers, *(part.strip() for part in (*calls.parts, *tags) if "<" in part)}))


def _round_trip(arguments: object) -> list[dict[str, Any]]:
    call = {"id": "123456789", "type": "function", "function": {"name": "probed_tool", "arguments": arguments}}
    result = {"role": "tool", "content": "D", "tool_call_id": "123456789", "name": "probed_tool"}
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
