"""Reads text that arrives in pieces.

Each parse step is a generator, which yields when it needs more text to decide. So a result never depends on where the
pieces were cut. No text is scanned twice, except for what might be the start of a marker.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from asyncllm.text.detokenizer import partial_match

_Result = TypeVar("_Result")
ParseStep = Generator[None, None, _Result]
Sink = Callable[[str], None]


class Cursor:
    """A position in the text. All text that it moves past is given to `sink`, which the parser switches."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self._text = ""
        self._at = 0
        self._ended = False

    def add(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    @property
    def is_spent(self) -> bool:
        return self._at == len(self._text)

    def sees(self, literal: str) -> ParseStep[bool]:
        """Whether `literal` is next. An empty one never is."""
        while not self._text.startswith(literal, self._at):
            if self._ended or not literal.startswith(self._text[self._at : self._at + len(literal)]):
                return False
            yield
        return bool(literal)

    def take(self, literal: str) -> ParseStep[bool]:
        """Move past `literal`, if it is next."""
        if found := (yield from self.sees(literal)):
            self._move(self._at + len(literal))
        return found

    def peek(self) -> ParseStep[str]:
        """The next character. At the end of the text, an empty string."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def take_any(self) -> ParseStep[str]:
        """Move past the next character, and return it."""
        character = yield from self.peek()
        self._move(self._at + len(character))
        return character

    def span(self, characters: re.Pattern[str]) -> ParseStep[None]:
        """Move past a run, which may be empty, of a pattern like `[abc]+`."""
        while True:
            if run := characters.match(self._text, self._at):
                self._move(run.end())
            if self._at < len(self._text) or self._ended:
                return
            yield

    def until(self, *markers: str) -> ParseStep[str]:
        """Move up to the first of `markers`, and return it. If none comes, move to the end and return nothing."""
        while True:
            found = _any_of(markers).search(self._text, self._at) if markers else None
            if self._ended or not markers:
                undecided = len(self._text)
            else:
                undecided = max(min(partial_match(self._text, marker) for marker in markers), self._at)
            if found and found.start() < undecided:
                self._move(found.start())
                return found[0]
            self._move(undecided)
            if self._ended:
                return ""
            yield

    def _move(self, to: int) -> None:
        if to > self._at:
            self.sink(self._text[self._at : to])
            self._at = to


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
