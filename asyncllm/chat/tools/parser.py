"""One answer's text, split as it comes into reasoning, content and tool calls."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from asyncllm.chat.tools.cursor import Cursor, Step
from asyncllm.chat.tools.formats import ARGS, CALL_ID, CallFormat, ThoughtFormat

_BLANK = " \t\r\n"
_SPACE = re.compile(f"[{_BLANK}]+")
_WORD = re.compile(r"[\w.:/-]+")
_IN_STRING = re.compile(r'[^"\\]+')
_BETWEEN_STRINGS = re.compile(r'[^"{}<\[]+')  # every marker starts with < or [


class CallDelta(NamedTuple):
    number: int
    name: str | None  # only in a call's first delta
    arguments: str


class Delta(NamedTuple):
    reasoning: str
    content: str
    calls: list[CallDelta]


@dataclass(frozen=True)
class Expected:
    """What an answer may hold besides content."""

    calls: CallFormat | None = None
    names: Collection[str] = ()
    parallel: bool = True  # if not, calls after the first are dropped
    thoughts: ThoughtFormat | None = None
    thinking: bool = False  # the prompt has opened a thought
    json_or_calls: bool = False  # a grammar allows only these two, and what a JSON reply quotes is no call

    @property
    def markers(self) -> list[str]:
        """What the parser must see, even where it is a special token."""
        thoughts = [self.thoughts.opener, self.thoughts.closer] if self.thoughts else []
        return thoughts + (self.calls.markers if self.calls else [])


@dataclass
class _Unsent:
    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: dict[int, tuple[str | None, list[str]]] = field(default_factory=dict)


class _Malformed(Exception):
    pass


class AnswerParser:
    """A call begins once it has the name of an offered tool and the start of its arguments, which then stream.

    Markup is held until it is known to belong to a call; if it turns out not to, it becomes content.
    """

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._unsent = _Unsent()
        self._held: list[str] = []
        self._blanks: list[str] = []  # after the content so far
        self._has_content = False
        self._begun = self._whole = 0  # calls
        self._wanted = True  # whether the latest call is reported
        self._cursor = Cursor(self._held.append)
        self._steps = self._answer()

    def feed(self, text: str, *, last: bool = False) -> Delta:
        """What `text` releases. A whole answer is one piece that is the last."""
        self._cursor.add(text, last=last)
        next(self._steps, None)
        unsent, self._unsent = self._unsent, _Unsent()
        calls = [CallDelta(number, name, "".join(pieces)) for number, (name, pieces) in unsent.calls.items()]
        return Delta("".join(unsent.reasoning), "".join(unsent.content), calls)

    @property
    def has_calls(self) -> bool:
        return self._begun > 0

    @property
    def calls_are_whole(self) -> bool:
        return self._whole == self._begun

    def _answer(self) -> Step[None]:
        cursor, calls = self._cursor, self._expected.calls
        if self._expected.thoughts:
            yield from self._thought(self._expected.thoughts)
        self._release()
        if calls and calls.bare:
            yield from self._attempt(calls)
        cursor.sink = self._say
        if calls and self._expected.json_or_calls and not self._begun and not (yield from cursor.sees(calls.opener)):
            calls = None
        while (yield from cursor.until(calls.opener if calls else "")) and calls:
            yield from self._attempt(calls)
        if not self._begun:
            self._unsent.content += self._blanks

    def _thought(self, thoughts: ThoughtFormat) -> Step[None]:
        cursor = self._cursor
        yield from cursor.span(_SPACE)
        if not (yield from cursor.take(thoughts.opener)):
            if not self._expected.thinking:
                return
            self._unsent.reasoning += self._held
        cursor.sink = lambda text: self._unsent.reasoning.append(text)
        yield from cursor.until(thoughts.closer)
        cursor.sink = self._held.append
        for literal in (thoughts.closer, "\n", "\n"):
            yield from cursor.take(literal)
        self._held.clear()

    def _attempt(self, calls: CallFormat) -> Step[None]:
        """Read the calls that start here, if there are any."""
        self._cursor.sink = self._held.append
        with suppress(_Malformed):
            yield from self._calls(calls)
        self._release()
        self._cursor.sink = self._say

    def _calls(self, calls: CallFormat) -> Step[None]:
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

    def _objects(self, calls: CallFormat, separator: str) -> Step[None]:
        yield from self._object(calls)
        while (yield from self._take(separator)) or (yield from self._cursor.sees("{")):
            yield from self._object(calls)

    def _object(self, calls: CallFormat) -> Step[None]:
        """`{"name": ..., "arguments": ...}`, in either order."""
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
        elif arguments is None and self._expected.json_or_calls:
            raise _Malformed
        else:
            yield from self._expect("}")
            self._begin(name)
            self._add_arguments(arguments or "{}")
            self._whole += self._wanted

    def _name_first(self, calls: CallFormat) -> Step[None]:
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

    def _stream_call(self, calls: CallFormat, name: str) -> Step[None]:
        self._begin(name)
        self._cursor.sink = self._add_arguments
        closed = yield from self._braces(calls)
        self._cursor.sink = self._held.append
        self._whole += closed and self._wanted

    def _whole_arguments(self, calls: CallFormat) -> Step[str]:
        """Arguments that can't be streamed: they come before the name, or as null, or as JSON in a string."""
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

    def _braces(self, calls: CallFormat) -> Step[bool]:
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

    def _string(self) -> Step[str]:
        yield from self._expect('"')
        start = len(self._held)
        yield from self._rest_of_string()
        try:
            value: str = json.loads('"' + "".join(self._held[start:]), strict=False)
            value.encode()  # an escape can spell half of a surrogate pair, which no response can carry
        except ValueError:
            raise _Malformed from None
        return value

    def _rest_of_string(self) -> Step[bool]:
        while True:
            yield from self._cursor.span(_IN_STRING)
            if (character := (yield from self._cursor.take_any())) != "\\":
                return character == '"'
            yield from self._cursor.take_any()

    def _take(self, literal: str) -> Step[bool]:
        yield from self._cursor.span(_SPACE)
        return (yield from self._cursor.take(literal))

    def _expect(self, literal: str) -> Step[None]:
        if not (yield from self._take(literal)):
            raise _Malformed

    def _close(self, literal: str) -> Step[None]:
        """Models leave these out now and then, and the call is none the worse."""
        if (yield from self._take(literal)):
            self._held.clear()

    def _begin(self, name: str | None) -> None:
        if name not in self._expected.names:
            raise _Malformed
        self._held.clear()
        self._wanted = self._expected.parallel or not self._begun
        if self._wanted:
            self._unsent.calls[self._begun] = (name, [])
            self._begun += 1

    def _add_arguments(self, text: str) -> None:
        if self._wanted:
            self._unsent.calls.setdefault(self._begun - 1, (None, []))[1].append(text)

    def _release(self) -> None:
        self._say("".join(self._held))
        self._held.clear()

    def _say(self, text: str) -> None:
        """Blanks wait for more content: beside a call, those that start or end the content are only layout."""
        if not (words := text.rstrip(_BLANK) if self._expected.calls else text):
            self._blanks.append(text)
            return
        said = "".join(self._blanks) + words
        self._unsent.content.append(said.lstrip(_BLANK) if self._begun and not self._has_content else said)
        self._blanks, self._has_content = [text[len(words) :]], True
