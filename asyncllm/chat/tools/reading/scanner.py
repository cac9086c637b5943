"""A cursor for markup. It holds back what it moves past, as that may yet turn out to be plain text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from asyncllm.chat.tools.reading.cursor import Cursor, ParseStep, Sink

BLANK = " \t\r\n"
_SPACE = re.compile(f"[{BLANK}]+")


class Malformed(Exception):
    pass


class Scanner(Cursor):
    def __init__(self) -> None:
        self.held: list[str] = []
        super().__init__(self.held.append)

    def release(self) -> str:
        """Returns the text that was held, and forgets it."""
        text = "".join(self.held)
        self.held.clear()
        return text

    @contextmanager
    def sending_to(self, sink: Sink) -> Iterator[None]:
        before, self.sink = self.sink, sink
        try:
            yield
        finally:
            self.sink = before

    def capture(self, step: ParseStep[object]) -> ParseStep[str]:
        """The text that `step` moves past."""
        start = len(self.held)
        yield from step
        return "".join(self.held[start:])

    def skip_space(self) -> ParseStep[None]:
        return self.span(_SPACE)

    def comes(self, *markups: str) -> ParseStep[bool]:
        """Move past white space, and say whether one of `markups` starts there."""
        yield from self.skip_space()
        for markup in markups:
            if (pieces := _pieces(markup)) and (yield from self.sees(pieces[0])):
                return True
        return False

    def skip(self, markup: str) -> ParseStep[bool]:
        """Move past `markup` if it is next, with any white space before it and between its tags."""
        for piece in _pieces(markup):
            yield from self.skip_space()
            if not (yield from self.take(piece)):
                return False
        return True

    def expect(self, markup: str) -> ParseStep[None]:
        if not (yield from self.skip(markup)):
            raise Malformed

    def close(self, markup: str) -> ParseStep[None]:
        """Move past a closing bracket or marker, if it is there. Models sometimes omit it from a valid call."""
        if (yield from self.skip(markup)):
            self.held.clear()


@cache
def _pieces(markup: str) -> list[str]:
    return [piece for line in re.split(r"\n|(?<=>)(?=<)", markup) if (piece := line.strip())]
