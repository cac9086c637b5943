"""Moves past JSON without checking it, so that arguments are streamed as the model wrote them."""

import json
import re

from asyncllm.chat.tools.reading.cursor import ParseStep
from asyncllm.chat.tools.reading.scanner import Malformed, Scanner

_IN_STRING = re.compile(r'[^"\\]+')
_BETWEEN_STRINGS = re.compile(r'[^"{}<\[]+')  # stops at < and [, which every marker starts with


def pass_object(scanner: Scanner, ends: tuple[str, ...]) -> ParseStep[bool]:
    """Move past the object that starts here. False if the text ends first, or one of `ends` comes outside a string."""
    depth = 0
    while True:
        for end in ends:
            if (yield from scanner.sees(end)):
                return False
        character = yield from scanner.take_any()
        if not character or (character == '"' and not (yield from _rest_of_string(scanner))):
            return False
        depth += (character == "{") - (character == "}")
        if not depth:
            return True
        yield from scanner.span(_BETWEEN_STRINGS)


def read_string(scanner: Scanner) -> ParseStep[str]:
    yield from scanner.expect('"')
    rest = yield from scanner.capture(_rest_of_string(scanner))
    try:
        value: str = json.loads('"' + rest, strict=False)
        value.encode()  # an escape can spell half of a surrogate pair, which no response can carry
    except ValueError:
        raise Malformed from None
    return value


def _rest_of_string(scanner: Scanner) -> ParseStep[bool]:
    while True:
        yield from scanner.span(_IN_STRING)
        if (character := (yield from scanner.take_any())) != "\\":
            return character == '"'
        yield from scanner.take_any()
