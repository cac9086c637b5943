"""Collects the rules of one Lark grammar.

llguidance's lexer takes the longest match and never backtracks, which decides how text is cut into lexemes here.
"""

import json
import re
from collections.abc import Callable

from asyncllm.chat.tools.markup import MARKER
from asyncllm.structured.lark import MAX_CHARACTERS, as_rule
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import StructuredOutputsParams

ANY = "/(?s:.*)/"
# A repeated rule adds nothing to the grammar, but takes as long to build. This bounds the time.
_MAX_WITH_REPEATS = 8 * MAX_CHARACTERS
_JSON_LEXEME = re.compile(r'"[^"]*"|.', re.DOTALL)


class Rules:
    """Each method returns an expression, and adds the rules that it names."""

    def __init__(self, token: Callable[[str], int | None]) -> None:
        self.lines: list[str] = []
        self.embedded: list[StructuredOutputsParams] = []
        self._token = token
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._size = self._size_with_repeats = 0

    def new_name(self, kind: str = "r") -> str:
        self._count += 1
        return f"{kind}{self._count}"

    def define(self, name: str, body: str) -> str:
        self._size += len(body)
        if self._size > MAX_CHARACTERS:  # now, as each argument may repeat a large part of its tool's schema
            message = f"The grammar for tools has over {MAX_CHARACTERS} characters, which is the most that is allowed"
            raise VLLMValidationError(message, parameter="tools")
        self.lines.append(f"{name}: {body or quoted('')}")
        return name

    def rule(self, body: str, kind: str = "r") -> str:
        """A name for `body`. In Lark, a name in capitals makes it one lexeme."""
        self._size_with_repeats += len(body)
        if self._size_with_repeats > _MAX_WITH_REPEATS:
            raise VLLMValidationError("tools has too many parameters that refer to large schemas", parameter="tools")
        if (kind, body) not in self._names:
            self._names[kind, body] = self.define(self.new_name(kind), body)
        return self._names[kind, body]

    def lexeme(self, body: str) -> str:
        return self.rule(body, "T")

    def embed(self, constraint: StructuredOutputsParams) -> str:
        self.embedded.append(constraint)
        return as_rule(constraint)

    def markup(self, text: str) -> str:
        """Matches `text`, with its markers as tokens where the vocabulary has them.

        The rest is cut into JSON's own lexemes, as a longer one would rule out other text that starts the same way.
        """
        items: list[str] = []
        for piece in self._pieces(text):
            items += [f"<[{piece}]>"] if isinstance(piece, int) else map(quoted, _JSON_LEXEME.findall(piece))
        return self.rule(" ".join(items)) if items else ""

    def text_through(self, end: str, text: str = ANY, unless: str = "") -> str:
        """`text`, if any, and then `end`. The text never spells the end, as the parser would stop there."""
        first, *_ = pieces = self._pieces(end)
        lexeme = text and f"({text} & {without(unless or end.strip())})"
        if isinstance(first, int):
            return f"{lexeme and self.lexeme(lexeme)} {self.markup(end)}"
        # The start of the end is in the same lexeme, or the lexer would take it for more of the text.
        first = first.rstrip() if len(pieces) == 1 else first
        return f"{self.lexeme(f'{lexeme} {quoted(first)}')} {self.markup(end[len(first) :])}"

    def _pieces(self, text: str) -> list[str | int]:
        pieces: list[str | int] = []
        for at, piece in enumerate(MARKER.split(text)):
            if at % 2 and (token := self._token(piece)) is not None:
                pieces.append(token)
            elif pieces and isinstance(pieces[-1], str):
                pieces[-1] += piece
            elif piece:
                pieces.append(piece)
        return pieces


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def without(marker: str) -> str:
    return f"~({ANY} {quoted(marker)} {ANY})"
