"""Translates values into JSON as they arrive. They may be in JSON, in Python, or in Gemma's notation."""

import json
import math
import re
import string
import sys
from contextlib import suppress

from asyncllm.chat.tools.reading.cursor import ParseStep, Sink
from asyncllm.chat.tools.reading.scanner import BLANK, Malformed, Scanner
from asyncllm.chat.tools.writer import to_json

MAX_DEPTH = 100  # each level takes room on Python's stack

_KEY = re.compile(r"[^:=,(){}\[\]<\n]+")
_WORD = re.compile(r"[\w.+-]+")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_IN_STRING = re.compile(r"[^\\'\"]+")
_SPACES = re.compile(" +")
_AFTER_STRING = ",:=)]}<\t\r\n"
_ESCAPES = dict(zip("\\/'\"bfnrt", "\\/'\"\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class LiteralReader:
    """The JSON goes to `sink`. The text that it stands for is then no longer held."""

    def __init__(self, scanner: Scanner, sink: Sink, quote: str = "") -> None:
        self._scanner, self._sink, self._quote = scanner, sink, quote

    def emit(self, text: str) -> None:
        self._scanner.held.clear()
        self._sink(text)

    def members(self, assign: str, closer: str, depth: int = 0) -> ParseStep[None]:
        """Read the keys and values that follow an opening bracket."""
        scanner, comma = self._scanner, ""
        self.emit("{")
        while not (yield from scanner.skip(closer)):
            key = yield from self._key()
            yield from scanner.expect(assign)
            self.emit(f"{comma}{key}: ")
            yield from self.value(depth + 1)
            comma = yield from self._comma(closer)
        self.emit("}")

    def value(self, depth: int = 0) -> ParseStep[None]:
        scanner = self._scanner
        if depth > MAX_DEPTH:
            raise Malformed
        if (yield from scanner.skip("{")):
            yield from self.members(":", "}", depth)
        elif (yield from scanner.take("[")):
            yield from self._items("]", depth)
        elif (yield from scanner.take("(")):
            yield from self._items(")", depth)
        elif not (yield from self._string()):
            self.emit(_scalar((yield from scanner.capture(scanner.span(_WORD)))))

    def text_until(self, *ends: str) -> ParseStep[None]:
        """Read a string that has no escapes, and the one of `ends` that follows it."""
        self.emit('"')
        with self._scanner.sending_to(self._emit_text):
            end = yield from self._scanner.until(*ends)
        if not (yield from self._scanner.take(end)):
            raise Malformed
        self.emit('"')

    def _items(self, closer: str, depth: int) -> ParseStep[None]:
        comma = ""
        self.emit("[")
        while not (yield from self._scanner.skip(closer)):
            self.emit(comma)
            yield from self.value(depth + 1)
            if closer == ")" and not comma and (yield from self._scanner.comes(closer)):
                raise Malformed  # (1) is no tuple, and the "[" that was sent can't be taken back
            comma = yield from self._comma(closer)
        self.emit("]")

    def _comma(self, closer: str) -> ParseStep[str]:
        if not ((yield from self._scanner.skip(",")) or (yield from self._scanner.sees(closer))):
            raise Malformed
        return ", "

    def _key(self) -> ParseStep[str]:
        scanner = self._scanner
        pieces: list[str] = []
        try:
            if (yield from LiteralReader(scanner, pieces.append, self._quote)._string()):
                scanner.held += pieces
                return "".join(pieces)
        except Malformed:
            scanner.held[:0] = pieces
            raise
        if not (key := (yield from scanner.capture(scanner.span(_KEY))).strip(BLANK)):
            raise Malformed
        return to_json(key)

    def _string(self) -> ParseStep[bool]:
        if (yield from self._scanner.take(self._quote)):
            yield from self.text_until(self._quote)
            return True
        for quote in ('"""', "'''", '"', "'"):
            if (yield from self._scanner.take(quote)):
                yield from self._escaped_text(quote)
                return True
        return False

    def _escaped_text(self, quote: str) -> ParseStep[None]:
        scanner = self._scanner
        self.emit('"')
        while True:
            with scanner.sending_to(self._emit_text):
                yield from scanner.span(_IN_STRING)
            if (yield from scanner.take(quote)):
                # Some models are trained without escapes. A quote that no value could end at is a part of the text.
                yield from scanner.span(_SPACES)
                if (yield from scanner.peek()) in _AFTER_STRING:
                    return self.emit('"')
            elif (yield from scanner.take("\\")):
                yield from self._escape()
            elif not (yield from scanner.take_any()):
                raise Malformed
            self._emit_text(scanner.release())

    def _escape(self) -> ParseStep[None]:
        """As in Python, a backslash that starts no escape stays held, to become text."""
        scanner, digits = self._scanner, ""
        if (letter := (yield from scanner.take_any())) in _ESCAPES:
            self._emit_text(_ESCAPES[letter])
        elif count := _HEX_DIGITS.get(letter):
            while len(digits) < count and (digit := (yield from scanner.peek())) and digit in string.hexdigits:
                digits += yield from scanner.take_any()
            if len(digits) == count and int(digits, 16) <= sys.maxunicode:
                self.emit(json.dumps(chr(int(digits, 16)))[1:-1])  # still escaped, as it may be half of a pair

    def _emit_text(self, text: str) -> None:
        self.emit(to_json(text)[1:-1])


def literal_as_json(text: str) -> str | None:
    """None unless all of `text` is one value."""
    scanner = Scanner()
    pieces: list[str] = []
    scanner.add(text.strip(), last=True)
    try:
        next(LiteralReader(scanner, pieces.append).value(), None)
    except Malformed:
        return None
    return "".join(pieces) if scanner.is_spent else None


def _scalar(word: str) -> str:
    if word in _WORDS or _NUMBER.fullmatch(word):
        return _WORDS.get(word, word)
    with suppress(ValueError):
        if "." in word and math.isfinite(number := float(word)):  # Python also has .5 and 5.
            return repr(number)
    raise Malformed
