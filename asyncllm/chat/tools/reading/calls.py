"""Reads the markup of calls, as their format describes it."""

import re
from collections.abc import Callable

from asyncllm.chat.events import ArgumentsDelta, ToolCallStart
from asyncllm.chat.tools.answer_format import AnswerFormat
from asyncllm.chat.tools.config import Tool
from asyncllm.chat.tools.formats import variants
from asyncllm.chat.tools.markup import CallFormat, Literals, Tags, markers_in
from asyncllm.chat.tools.reading.cursor import ParseStep
from asyncllm.chat.tools.reading.json_text import pass_object, read_string
from asyncllm.chat.tools.reading.literals import LiteralReader
from asyncllm.chat.tools.reading.scanner import Malformed, Scanner
from asyncllm.chat.tools.reading.tags import TagReader

_NAME = re.compile(r"[\w.:/-]+")


class CallReader:
    """A call starts once the name of an allowed tool and the start of its arguments have been read.

    Until then its text is held, and a step raises `Malformed` if it is no call. The arguments are streamed.
    """

    def __init__(
        self,
        scanner: Scanner,
        report: Callable[[ToolCallStart | ArgumentsDelta], None],
        calls: CallFormat,
        expected: AnswerFormat,
    ) -> None:
        self.started = self.complete = 0
        self._scanner, self._report, self._calls, self._expected = scanner, report, calls, expected
        self._is_reported = True  # false while reading a call that is dropped because only one is allowed
        tails = [calls.parts[-1].strip()] if calls.arguments else markers_in(calls.parts[-1])
        self._ends = tuple(filter(None, (calls.opener, calls.closer, *tails)))  # these end arguments that are broken

    def read(self) -> ParseStep[None]:
        """Read from an opener to its closer."""
        scanner = self._scanner
        yield from scanner.skip(self._calls.opener)
        is_object = any(one.is_object for one in variants(self._calls)) and (yield from scanner.comes("[", "{"))
        if not (calls := next((one for one in variants(self._calls) if one.is_object == is_object), None)):
            raise Malformed
        yield from self._objects() if is_object else self._group(calls)
        yield from scanner.close(calls.closer)

    def read_json_arguments(self, name: str, ends: tuple[str, ...] = ()) -> ParseStep[None]:
        if not (yield from self._scanner.comes("{")):
            raise Malformed
        self._start(name)
        with self._scanner.sending_to(self._add):
            closed = yield from pass_object(self._scanner, ends or self._ends)
        self.complete += closed and self._is_reported

    def _group(self, calls: CallFormat) -> ParseStep[None]:
        scanner, (start, end) = self._scanner, calls.group_parts
        yield from scanner.expect(start)
        yield from self._call(calls)
        while calls.group:
            yield from scanner.skip(calls.separator)
            if (yield from scanner.comes(end, calls.closer)) or not (yield from scanner.peek()):
                break
            yield from self._call(calls)
        yield from scanner.close(end)

    def _call(self, calls: CallFormat) -> ParseStep[None]:
        scanner, (head, middle, tail) = self._scanner, calls.parts
        yield from scanner.expect(head)
        yield from scanner.skip_space()
        name = yield from scanner.capture(scanner.span(_NAME))
        if (yield from scanner.comes(calls.id_marker)):
            yield from scanner.take(calls.id_marker)
            yield from scanner.span(_NAME)
        yield from scanner.skip(middle)
        match calls.arguments:
            case None:
                yield from self.read_json_arguments(name)
            case Literals() as literals:
                yield from scanner.expect(literals.opener)
                self._start(name)
                reader = LiteralReader(scanner, self._add, literals.quote)
                yield from self._translate(reader.members(literals.assign, literals.closer))
            case Tags() as tags:
                if not (yield from scanner.comes(tags.parts[0], tail, calls.closer)):
                    raise Malformed
                tool = self._start(name)
                yield from self._translate(TagReader(scanner, self._add, tags, tool).arguments(tail, calls.closer))
        yield from scanner.close(tail)

    def _translate(self, arguments: ParseStep[None]) -> ParseStep[None]:
        """What can't be translated stays in the arguments. They are then not JSON, so no tool runs on a guess."""
        try:
            yield from arguments
            self.complete += self._is_reported
        except Malformed:
            yield from self._scanner.until(*self._ends)
            self._add(self._scanner.release().strip())

    def _objects(self) -> ParseStep[None]:
        scanner = self._scanner
        is_list = yield from scanner.take("[")
        yield from self._object()
        while (yield from scanner.skip("," if is_list else ";")) or (yield from scanner.sees("{")):
            yield from self._object()
        if is_list:
            yield from scanner.close("]")

    def _object(self) -> ParseStep[None]:
        """Read one call of the form `{"name": ..., "arguments": ...}`, with its keys in either order."""
        scanner = self._scanner
        name = arguments = None
        begun = False
        yield from scanner.expect("{")
        while True:
            key = yield from read_string(scanner)
            yield from scanner.expect(":")
            yield from scanner.skip_space()
            if key == "name" and name is None:
                name = yield from read_string(scanner)
            elif key in ("id", "type"):
                yield from read_string(scanner)
            elif key not in ("arguments", "parameters") or begun or arguments is not None:
                raise Malformed
            elif name is not None and (yield from scanner.sees("{")):
                yield from self.read_json_arguments(name)
                begun = True
            else:
                arguments = yield from self._whole_arguments()
            if not (yield from scanner.skip(",")):
                break
        if begun:
            yield from scanner.close("}")
        elif name is None or (arguments is None and self._expected.json_or_calls):
            raise Malformed
        else:
            yield from scanner.expect("}")
            self._start(name)
            self._add(arguments or "{}")
            self.complete += self._is_reported

    def _whole_arguments(self) -> ParseStep[str]:
        """Read arguments that can't be streamed, because they precede the name, are null, or are JSON in a string."""
        scanner = self._scanner
        start = len(scanner.held)
        if (yield from scanner.take("null")):
            return ""
        if not (yield from scanner.sees("{")):
            quoted = yield from read_string(scanner)
            if quoted and not quoted.lstrip().startswith("{"):
                raise Malformed
            return quoted
        if not (yield from pass_object(scanner, self._ends)):
            raise Malformed
        return "".join(scanner.held[start:])

    def _start(self, name: str) -> Tool:
        if name not in self._expected.tools:
            raise Malformed
        self._scanner.held.clear()
        self._is_reported = self._expected.parallel or not self.started
        if self._is_reported:
            self._report(ToolCallStart(self.started, self._calls.new_id(), name))
            self.started += 1
        return self._expected.tools[name]

    def _add(self, text: str) -> None:
        if text and self._is_reported:
            self._report(ArgumentsDelta(self.started - 1, text))
