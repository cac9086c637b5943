"""Splits one answer's text, as it is generated, into reasoning, plain text and tool calls."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import cast

import msgspec

from asyncllm.chat.events import (
    ArgumentsDelta,
    ChatEvent,
    Finish,
    FinishReason,
    ReasoningDelta,
    TextDelta,
    ToolCallStart,
)
from asyncllm.chat.tools.cursor import Cursor, ParseStep
from asyncllm.chat.tools.formats import ARGS, CALL_ID, CallFormat, ThoughtFormat
from asyncllm.types.outputs import CompletionOutput

_BLANK = " \t\r\n"
_SPACE = re.compile(f"[{_BLANK}]+")
_WORD = re.compile(r"[\w.:/-]+")
_IN_STRING = re.compile(r'[^"\\]+')
_BETWEEN_STRINGS = re.compile(r'[^"{}<\[]+')  # stops at < and [, which every marker starts with

_Parsed = ReasoningDelta | TextDelta | ToolCallStart | ArgumentsDelta


@dataclass(frozen=True)
class AnswerFormat:
    """The tool calls and thoughts that an answer may have besides plain text."""

    calls: CallFormat | None = None
    names: Collection[str] = ()  # of the tools that may be called
    parallel: bool = True  # if not, calls after the first are dropped
    thoughts: ThoughtFormat | None = None
    thinking: bool = False  # the prompt has opened a thought, so the answer starts inside it
    # A grammar allows either a JSON reply or calls. So a marker that is quoted inside a JSON reply starts no call.
    json_or_calls: bool = False

    @property
    def markers(self) -> list[str]:
        """The strings that the parser looks for. They must stay in the text even if they are special tokens."""
        thoughts = [self.thoughts.opener, self.thoughts.closer] if self.thoughts else []
        return thoughts + (self.calls.markers if self.calls else [])


class _Malformed(Exception):
    pass


class AnswerParser:
    """Turns an answer's outputs into events. Joined, they are the same however the text was split into outputs.

    A call starts once the name of an allowed tool and the start of its arguments have been read; the arguments are
    then streamed. Text that might be the markup of a call is held back, and is released as plain text if it is not.
    """

    def __init__(self, answer_format: AnswerFormat) -> None:
        self._format = answer_format
        self._events: list[_Parsed] = []
        self._held: list[str] = []
        self._blanks: list[str] = []  # white space that follows the plain text so far
        self._has_content = False
        self._started_calls = self._complete_calls = 0
        self._reports_call = True  # false while reading a call that is dropped because only one is allowed
        self._cursor = Cursor(self._held.append)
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
        self._cursor.add(text, last=last)
        next(self._steps, None)
        events, self._events = self._events, []
        return _joined(events) if len(events) > 1 else [*events]

    @property
    def has_calls(self) -> bool:
        return self._started_calls > 0

    @property
    def calls_are_whole(self) -> bool:
        return self._complete_calls == self._started_calls

    def _answer(self) -> ParseStep[None]:
        cursor, calls = self._cursor, self._format.calls
        if self._format.thoughts:
            yield from self._thought(self._format.thoughts)
        self._release()
        if calls and calls.bare:
            yield from self._try_calls(calls)
        cursor.sink = self._add_text
        if (
            calls
            and self._format.json_or_calls
            and not self._started_calls
            and not (yield from cursor.sees(calls.opener))
        ):
            calls = None
        while (yield from cursor.until(calls.opener if calls else "")) and calls:
            yield from self._try_calls(calls)
        if not self._started_calls and (blanks := "".join(self._blanks)):
            self._events.append(TextDelta(blanks))

    def _thought(self, thoughts: ThoughtFormat) -> ParseStep[None]:
        cursor = self._cursor
        yield from cursor.span(_SPACE)
        if not (yield from cursor.take(thoughts.opener)):
            if not self._format.thinking:
                return
            self._events += map(ReasoningDelta, self._held)
        cursor.sink = lambda text: self._events.append(ReasoningDelta(text))
        yield from cursor.until(thoughts.closer)
        cursor.sink = self._held.append
        for literal in (thoughts.closer, "\n", "\n"):
            yield from cursor.take(literal)
        self._held.clear()

    def _try_calls(self, calls: CallFormat) -> ParseStep[None]:
        """Read the calls that start here, if there are any."""
        self._cursor.sink = self._held.append
        with suppress(_Malformed):
            yield from self._calls(calls)
        self._release()
        self._cursor.sink = self._add_text

    def _calls(self, calls: CallFormat) -> ParseStep[None]:
        cursor = self._cursor
        yield from self._take(calls.opener)
        if (yield from self._take("[")):
            yield from self._objects(calls, ",")
            yield from self._close("]")
        elif (yield from cursor.sees("{")):
            yield from self._objects(calls, ";")
        elif ARGS in calls.inner_markers:
            yield from self._name_first(calls)
        else:
            raise _Malformed
        yield from self._close(calls.closer)

    def _objects(self, calls: CallFormat, separator: str) -> ParseStep[None]:
        yield from self._object(calls)
        while (yield from self._take(separator)) or (yield from self._cursor.sees("{")):
            yield from self._object(calls)

    def _object(self, calls: CallFormat) -> ParseStep[None]:
        """Read one call of the form `{"name": ..., "arguments": ...}`, with its keys in either order."""
        name = arguments = None
        begun = False
        yield from self._expect("{")
        while True:
            key = yield from self._string()
            yield from self._expect(":")
            yield from self._cursor.span(_SPACE)
            if key == "name" and name is None:
                name = yield from self._string()
            elif key in ("id", "type"):
                yield from self._string()
            elif key not in ("arguments", "parameters") or begun or arguments is not None:
                raise _Malformed
            elif name is not None and (yield from self._cursor.sees("{")):
                yield from self._stream_call(calls, name)
                begun = True
            else:
                arguments = yield from self._whole_arguments(calls)
            if not (yield from self._take(",")):
                break
        if begun:
            yield from self._close("}")
        elif arguments is None and self._format.json_or_calls:
            raise _Malformed
        else:
            yield from self._expect("}")
            self._start_call(calls, name)
            self._add_arguments(arguments or "{}")
            self._complete_calls += self._reports_call

    def _name_first(self, calls: CallFormat) -> ParseStep[None]:
        start = len(self._held)
        yield from self._cursor.span(_WORD)
        name = "".join(self._held[start:])
        if (yield from self._take(CALL_ID)):
            yield from self._cursor.span(_WORD)
        yield from self._take(ARGS)
        yield from self._cursor.span(_SPACE)
        if not (yield from self._cursor.sees("{")):
            raise _Malformed
        yield from self._stream_call(calls, name)

    def _stream_call(self, calls: CallFormat, name: str) -> ParseStep[None]:
        self._start_call(calls, name)
        self._cursor.sink = self._add_arguments
        closed = yield from self._braces(calls)
        self._cursor.sink = self._held.append
        self._complete_calls += closed and self._reports_call

    def _whole_arguments(self, calls: CallFormat) -> ParseStep[str]:
        """Read arguments that can't be streamed, because they precede the name, are null, or are JSON in a string."""
        start = len(self._held)
        if (yield from self._cursor.take("null")):
            return ""
        if not (yield from self._cursor.sees("{")):
            quoted = yield from self._string()
            if quoted and not quoted.lstrip().startswith("{"):
                raise _Malformed
            return quoted
        if not (yield from self._braces(calls)):
            raise _Malformed
        return "".join(self._held[start:])

    def _braces(self, calls: CallFormat) -> ParseStep[bool]:
        """Move past the object that starts here. False if the text ends first, or a marker outside a string comes."""
        cursor = self._cursor
        depth = 0
        while not ((yield from cursor.sees(calls.opener)) or (yield from cursor.sees(calls.closer))):
            character = yield from cursor.take_any()
            if not character or (character == '"' and not (yield from self._rest_of_string())):
                break
            depth += (character == "{") - (character == "}")
            if not depth:
                return True
            yield from cursor.span(_BETWEEN_STRINGS)
        return False

    def _string(self) -> ParseStep[str]:
        yield from self._expect('"')
        start = len(self._held)
        yield from self._rest_of_string()
        try:
            value: str = json.loads('"' + "".join(self._held[start:]), strict=False)
            value.encode()  # an escape can spell half of a surrogate pair, which no response can carry
        except ValueError:
            raise _Malformed from None
        return value

    def _rest_of_string(self) -> ParseStep[bool]:
        while True:
            yield from self._cursor.span(_IN_STRING)
            if (character := (yield from self._cursor.take_any())) != "\\":
                return character == '"'
            yield from self._cursor.take_any()

    def _take(self, literal: str) -> ParseStep[bool]:
        yield from self._cursor.span(_SPACE)
        return (yield from self._cursor.take(literal))

    def _expect(self, literal: str) -> ParseStep[None]:
        if not (yield from self._take(literal)):
            raise _Malformed

    def _close(self, literal: str) -> ParseStep[None]:
        """Move past a closing bracket or marker, if it is there. Models sometimes omit it from a valid call."""
        if (yield from self._take(literal)):
            self._held.clear()

    def _start_call(self, calls: CallFormat, name: str | None) -> None:
        if name is None or name not in self._format.names:
            raise _Malformed
        self._held.clear()
        self._reports_call = self._format.parallel or not self._started_calls
        if self._reports_call:
            self._events.append(ToolCallStart(self._started_calls, calls.new_id(), name))
            self._started_calls += 1

    def _add_arguments(self, text: str) -> None:
        if self._reports_call:
            self._events.append(ArgumentsDelta(self._started_calls - 1, text))

    def _release(self) -> None:
        self._add_text("".join(self._held))
        self._held.clear()

    def _add_text(self, text: str) -> None:
        """Trailing white space is held until more text follows. Next to a call it is only layout, and is dropped."""
        if not (words := text.rstrip(_BLANK) if self._format.calls else text):
            self._blanks.append(text)
            return
        said = "".join(self._blanks) + words
        self._events.append(TextDelta(said.lstrip(_BLANK) if self._started_calls and not self._has_content else said))
        self._blanks, self._has_content = [text[len(words) :]], True


def _joined(events: list[_Parsed]) -> list[ChatEvent]:
    joined: list[ChatEvent] = []
    for _, group in groupby(events, type):
        run = list(group)
        if deltas := [event for event in run if not isinstance(event, ToolCallStart)]:
            run = [msgspec.structs.replace(deltas[0], text="".join(delta.text for delta in deltas))]
        joined += run
    return joined
