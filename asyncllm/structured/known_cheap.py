"""Recognizes ordinary constraints, which have a lane of the sandbox to themselves. All else is unusual.

llguidance's costs run away where it intersects or copies schemas, unrolls a count, nests repeats or follows a long
chain. Without those, its time, memory and stack grow only with the size of a constraint, and that is bounded here.
"""

import re
from collections.abc import Callable
from typing import Any

from asyncllm.structured.lark import check_schema
from asyncllm.structured.narrow import MAX_EXACT
from asyncllm.types.sampling_params import StructuredOutputsParams

MAX_PARTS = 512  # schemas, choices and values of enums. A schema that leads to others takes stack, and counts twice
_MAX_TEXT = 256  # characters of a name, choice or value
_MAX_ITEMS = 100
_MAX_PATTERN = 64  # characters

# No group or Unicode class, and at most one repeat, of under 100, on each character.
_FLAT_PATTERN = re.compile(r"((\\[^pP]|[^\\(){}?*+])([?*+]|\{\d\d?(,\d{0,2})?\})?)*")
_LOCAL_REF = re.compile(r"#(/(\$defs|definitions)/[\w.-]+)?")
_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")

_NOTES = {"$comment", "$schema", "default", "deprecated", "description", "examples", "title"}
_DEFINITIONS = {"$defs", "definitions"}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"}
_ON_STRINGS = ({"pattern"}, {"format"}, {"minLength", "maxLength"}, {"const", "enum"})


class _Unusual(Exception):
    pass


def is_known_cheap(params: StructuredOutputsParams) -> bool:
    try:
        return sum(map(_parts, params._built_from or [params])) <= MAX_PARTS
    except _Unusual:
        return False


def _parts(params: StructuredOutputsParams) -> int:
    _need(params.grammar is None and not params.whitespace_pattern)
    if params.choice is not None:
        _need(all(map(_is_short, params.choice)))
        return len(params.choice)
    if params.regex is not None:
        _need(_is_flat(params.regex))
        return 1
    return _schema_parts(check_schema(params.json or {}, params._parameter))


def _schema_parts(schema: object) -> int:
    if isinstance(schema, bool):
        return 1
    if not isinstance(schema, dict):
        raise _Unusual
    keywords = schema.keys() - _NOTES
    _need(all(word in _PLAIN and _PLAIN[word](schema[word]) for word in keywords))
    # These are intersected with the keywords beside them.
    _need(not keywords & _COMBINING or len(keywords - _DEFINITIONS) == 1)
    _need(sum(bool(keywords & group) for group in _ON_STRINGS) <= 1)
    # Each other required name gets a copy of additionalProperties.
    _need(set(schema.get("required", ())) <= set(schema.get("properties", ())))

    inner = [schema[word] for word in ("items", "additionalProperties") if word in schema]
    for word in ("prefixItems", "allOf", "anyOf", "oneOf"):
        inner += schema.get(word, ())
    for word in ("properties", *_DEFINITIONS):
        inner += schema.get(word, {}).values()
    return 1 + bool(inner or "$ref" in schema) + len(schema.get("enum", ())) + sum(map(_schema_parts, inner))


def _need(holds: bool) -> None:
    if not holds:
        raise _Unusual


def _is_short(value: object) -> bool:
    """A number is compiled digit by digit."""
    if isinstance(value, str):
        return len(value) <= _MAX_TEXT
    return value is None or (isinstance(value, int | float) and (not value or 1e-6 <= abs(value) <= MAX_EXACT))


def _is_flat(pattern: object) -> bool:
    return isinstance(pattern, str) and len(pattern) <= _MAX_PATTERN and bool(_FLAT_PATTERN.fullmatch(pattern))


def _is_count(value: object) -> bool:
    return isinstance(value, int) and 0 <= value <= _MAX_ITEMS


def _are_types(value: object) -> bool:
    """A type that is listed twice is compiled twice."""
    listed = value if isinstance(value, list) else [value]
    return len(listed) == sum(name in listed for name in _TYPES)


def _are_bounds(value: object) -> bool:
    """A few schemas that have only a type and bounds, and so are quick to intersect."""
    if not isinstance(value, list) or len(value) > 4:
        return False
    return all(
        isinstance(one, dict) and one.keys() - _BOUNDS <= {"type"} and one.get("type", "null") in _TYPES
        for one in value
    )


_PLAIN: dict[str, Callable[[Any], bool]] = {
    "$ref": lambda value: isinstance(value, str) and bool(_LOCAL_REF.fullmatch(value)),
    "type": _are_types,
    "pattern": _is_flat,
    "enum": lambda value: isinstance(value, list) and all(map(_is_short, value)),
    "required": lambda value: isinstance(value, list) and all(isinstance(name, str) for name in value),
    **dict.fromkeys(("const", "format", *_BOUNDS), _is_short),
    **dict.fromkeys(("minItems", "maxItems", "multipleOf"), _is_count),
    **dict.fromkeys(("allOf", "oneOf"), _are_bounds),
    **dict.fromkeys(("anyOf", "prefixItems"), lambda value: isinstance(value, list)),
    **dict.fromkeys(("items", "additionalProperties"), lambda value: isinstance(value, dict | bool)),
    **dict.fromkeys(
        ("properties", *_DEFINITIONS), lambda value: isinstance(value, dict) and all(map(_is_short, value))
    ),
}
