"""Translates arguments that are in tags into JSON, with the types that the tool's schema gives them."""

from asyncllm.chat.tools.config import Tool
from asyncllm.chat.tools.markup import Tags
from asyncllm.chat.tools.parameters import Parameters
from asyncllm.chat.tools.reading.cursor import ParseStep, Sink
from asyncllm.chat.tools.reading.literals import LiteralReader, literal_as_json
from asyncllm.chat.tools.reading.scanner import Malformed, Scanner
from asyncllm.chat.tools.writer import to_json

_TYPE_BY_FIRST = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_JSON = {"object", "array", "number", "boolean", "null"}


class TagReader:
    def __init__(self, scanner: Scanner, sink: Sink, tags: Tags, tool: Tool) -> None:
        self._scanner, self._tags, self._is_enforced = scanner, tags, tool.strict
        self._parameters = Parameters(tool.schema)
        self._literals = LiteralReader(scanner, sink)
        self._ends = tags.parts[-1].rstrip(), tags.value_end  # with the line break before it, and without

    def arguments(self, *ends: str) -> ParseStep[None]:
        """Read arguments until one of `ends` is next."""
        scanner, emit, comma = self._scanner, self._literals.emit, ""
        before_key, after_key = self._tags.parts[:2]
        emit("{")
        while not (yield from scanner.comes(*ends)):
            yield from scanner.expect(before_key)
            key = yield from scanner.capture(scanner.until(after_key[0], "\n"))
            yield from scanner.expect(after_key)
            types = yield from self._types(key)
            if self._tags.parts[-2].endswith("\n"):
                yield from scanner.take("\n")
            emit(f"{comma}{to_json(key)}: ")
            yield from self._value(types)
            comma = ", "
        emit("}")

    def _types(self, key: str) -> ParseStep[set[str]]:
        """The types that the value may have. "string" among them means text without quotes."""
        if self._tags.states_type:
            if not (is_string := (yield from self._scanner.take("true"))):
                yield from self._scanner.expect("false")
            yield from self._scanner.expect(self._tags.parts[2])
            return {"string"} if is_string else _JSON
        if not self._is_enforced:
            return self._parameters.types_of(key) or {"string", *_JSON}
        # The grammar leaves out the quotes only where it can enforce the schema without them.
        text = self._parameters.text(self._parameters.schema_of(key))
        return _JSON if text is None else {"string", "null"} if text.nullable else {"string"}

    def _value(self, types: set[str]) -> ParseStep[None]:
        scanner = self._scanner
        if types == {"string"}:
            yield from self._literals.text_until(*self._ends)
        elif "string" not in types and (yield from scanner.comes("{", "[", '"')):
            yield from self._literals.value()
            yield from scanner.expect(self._tags.value_end)
            scanner.held.clear()
        else:
            text = yield from scanner.capture(scanner.until(*self._ends))
            if not (yield from scanner.skip(self._tags.value_end)):
                raise Malformed
            self._literals.emit(_typed(text, types))


def _typed(text: str, types: set[str]) -> str:
    """A value that fits no type is passed on all the same, for the tool to refuse."""
    literal = literal_as_json(text)
    if not literal or "string" not in types:
        return literal or to_json(text)
    kind = _TYPE_BY_FIRST.get(literal[0], "number")
    # Python would also read 01.5, +1.5 and 5. as numbers, but a model that means a number does not write those.
    is_respelt = kind == "number" and literal != text.strip()
    return literal if kind in types - {"string"} and not is_respelt else to_json(text)
