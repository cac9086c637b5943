"""Splits one answer's text, as it is generated, into reasoning, plain text and tool calls."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import cast

from asyncllm.chat.events import (
    ArgumentsDelta,
    ChatEvent,
    Finish,
    FinishReason,
    ReasoningDelta,
    TextDelta,
    ToolCallStart,
)
from asyncllm.chat.tools.answer_format import AnswerFormat as AnswerFormat
from asyncllm.chat.tools.markup import Channels, ThoughtFormat
from asyncllm.chat.tools.reading.calls import CallReader
from asyncllm.chat.tools.reading.cursor import ParseStep
from asyncllm.chat.tools.reading.scanner import BLANK, Malformed, Scanner
from asyncllm.types.outputs import CompletionOutput

_Parsed = ReasoningDelta | TextDelta | ToolCallStart | ArgumentsDelta
# Matches as much of a message's header as was written before its text, or the end of the answer.
_HEADER = re.compile(r"(\s*(<\|\w+\|>\w*|to=[^\s<]*))*\s*")


class AnswerParser:
    """Turns an answer's outputs into events. Joined, they are the same however the text was split into outputs.

    Text that might be the markup of a call is held back, and is released as plain text if it is not.
    """

    def __init__(self, answer_format: AnswerFormat) -> None:
        self._format = answer_format
        self._events: list[_Parsed] = []
        self._blanks: list[str] = []  # white space that follows the plain text so far
        self._has_content = False
        self._scanner = Scanner()
        calls = answer_format.calls
        self._calls = CallReader(self._scanner, self._events.append, calls, answer_format) if calls else None
        self._steps = self._answer()

    def read(self, output: CompletionOutput) -> list[ChatEvent]:
        """The events that the answer's next output completes. It must be a delta, or the one final output."""
        events = self.feed(output.text, last=output.finished())
        if reason := output.finish_reason:
            if reason == "stop" and self.has_calls and self.calls_are_whole:
                reason = "tool_calls"
            events.append(Finish(cast(FinishReason, reason), output.stop_reason))
        return events

    def feed(self, text: str, *, last: bool = False) -> list[ChatEvent]:
        """The events that `text` completes, without a `Finish`. Neighbouring deltas of one kind are joined."""
        self._scanner.add(text, last=last)
        next(self._steps, None)
        events: list[ChatEvent] = _joined(self._events) if len(self._events) > 1 else [*self._events]
        self._events.clear()
        return events

    @property
    def has_calls(self) -> bool:
        return self._calls is not None and self._calls.started > 0

    @property
    def calls_are_whole(self) -> bool:
        return self._calls is None or self._calls.complete == self._calls.started

    def _answer(self) -> ParseStep[None]:
        if channels := self._format.channels:
            yield from self._messages(channels)
        else:
            if self._format.thoughts:
                yield from self._thought(self._format.thoughts)
            self._add_text(self._scanner.release())
            yield from self._text_and_calls()
        if not self.has_calls and (blanks := "".join(self._blanks)):
            self._events.append(TextDelta(blanks))

    def _thought(self, thoughts: ThoughtFormat) -> ParseStep[None]:
        scanner = self._scanner
        if (yield from scanner.skip(thoughts.opener)):
            yield from scanner.take(thoughts.padding)
        elif self._format.thinking:
            self._add_reasoning(scanner.release())
        else:
            return
        with scanner.sending_to(self._add_reasoning):
            yield from scanner.until(thoughts.closer)
        for literal in (thoughts.closer, "\n", "\n"):
            yield from scanner.take(literal)
        scanner.held.clear()

    def _text_and_calls(self) -> ParseStep[None]:
        scanner, calls = self._scanner, self._format.calls
        if calls and calls.bare:
            yield from self._try_calls()
        openers = [calls.opener] if calls else []
        if calls and self._format.json_or_calls and not self.has_calls and not (yield from scanner.sees(calls.opener)):
            openers = []
        while (yield from self._text_until(*openers)):
            yield from self._try_calls()

    def _try_calls(self) -> ParseStep[None]:
        """Read the calls that start here, if there are any."""
        assert self._calls
        with suppress(Malformed):
            yield from self._calls.read()
        self._add_text(self._scanner.release())

    def _messages(self, channels: Channels) -> ParseStep[None]:
        scanner, ends = self._scanner, (channels.end, *channels.stops)
        is_thought = self._format.thinking
        while (yield from scanner.peek()):
            if (yield from scanner.comes(channels.start, channels.channel, channels.recipient)):
                is_thought = yield from self._header(channels, ends)
            with scanner.sending_to(self._add_reasoning if is_thought else self._add_text):
                scanner.sink(scanner.release())
                end = yield from scanner.until(*ends, channels.start)
            if end in ends:
                yield from scanner.take(end)
                scanner.held.clear()
            is_thought = False

    def _header(self, channels: Channels, ends: tuple[str, ...]) -> ParseStep[bool]:
        """Read a header, and the arguments if it is a call's. Returns whether it is a thought's."""
        scanner = self._scanner
        header = yield from scanner.capture(scanner.until(channels.body, *ends))
        is_thought = channels.channel + channels.thought in header
        if not (yield from scanner.take(channels.body)):
            scanner.held[:] = [_HEADER.sub("", header, count=1)]
            return is_thought
        if "to=" not in header:
            scanner.held.clear()
            return is_thought
        if self._calls and (name := re.search(rf"{re.escape(channels.recipient)}([^\s<]+)", header)):
            with suppress(Malformed):
                yield from self._calls.read_json_arguments(name[1], (*ends, channels.start))
        return False

    def _text_until(self, *markers: str) -> ParseStep[str]:
        with self._scanner.sending_to(self._add_text):
            return (yield from self._scanner.until(*markers))

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._events.append(ReasoningDelta(text))

    def _add_text(self, text: str) -> None:
        """Trailing white space is held until more text follows. Next to a call it is only layout, and is dropped."""
        if not (words := text.rstrip(BLANK) if self._format.calls else text):
            self._blanks.append(text)
            return
        said = "".join(self._blanks) + words
        self._events.append(TextDelta(said.lstrip(BLANK) if self.has_calls and not self._has_content else said))
        self._blanks, self._has_content = [text[len(words) :]], True


def _joined(events: list[_Parsed]) -> list[ChatEvent]:
    joined: list[ChatEvent] = []
    for _, group in groupby(events, type):
        run = list(group)
        if deltas := [event for event in run if not isinstance(event, ToolCallStart)]:
            run = [replace(deltas[0], text="".join(delta.text for delta in deltas))]
        joined += run
    return joined
