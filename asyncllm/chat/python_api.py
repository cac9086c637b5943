"""Chats for the Python API: reads its keyword options as a `ChatInput`, and parses each output into a message."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from asyncllm.chat.conversation import read_dicts
from asyncllm.chat.input import ChatInput
from asyncllm.chat.json_limit import JsonLimit
from asyncllm.chat.message import AssistantMessage, add_events, new_message
from asyncllm.chat.tools.answer_format import AnswerFormat
from asyncllm.chat.tools.config import read_tool_choice
from asyncllm.chat.tools.parser import AnswerParser
from asyncllm.types.outputs import RequestOutput


def read_chat_options(messages: Sequence[Any], cache_salt: str | None, options: Mapping[str, Any]) -> ChatInput:
    """Options that are not the planner's own go on to the template, as they are."""
    others = dict(options)
    choice = others.pop("tool_choice", None)
    own = ("parallel_tool_calls", "reasoning_effort", "continue_final_message", "add_generation_prompt")
    return ChatInput(
        messages=messages,
        tools=read_dicts("tools", others.pop("tools", None), JsonLimit()) or None,
        tool_choice=read_tool_choice(choice),
        must_parse_calls=choice not in (None, "auto"),
        # A caller who asks for nothing but structured output parses the whole `text` as that.
        thinks_before_constraint=bool(options.get("tools") or options.get("reasoning_effort")),
        cache_salt=cache_salt,
        **{name: value for name in own if (value := others.pop(name, None)) is not None},
        template_options=others,
    )


class MessageParser:
    """Gives each answer of a request's outputs its `message`."""

    def __init__(self, answer_format: AnswerFormat, is_delta: bool) -> None:
        self._is_delta = is_delta
        self._parsers: defaultdict[int, AnswerParser] = defaultdict(partial(AnswerParser, answer_format))
        self._messages: defaultdict[int, AssistantMessage] = defaultdict(new_message)
        self._parsed: defaultdict[int, int] = defaultdict(int)  # characters
        self._finished: set[int] = set()

    def parse(self, output: RequestOutput) -> None:
        for answer in output.outputs:
            index, message = answer.index, self._messages[answer.index]
            if index not in self._finished:  # a cumulative output repeats the answers that have ended
                parser = self._parsers[index]
                events = parser.read(replace(answer, text=answer.text[self._parsed[index] :]))
                add_events(message, events, is_delta=self._is_delta, has_calls=parser.has_calls)
            if answer.finished():
                self._finished.add(index)
            if self._is_delta:
                answer.message, self._messages[index] = message, {}
            else:
                answer.message, self._parsed[index] = deepcopy(message), len(answer.text)
