"""Recognizes the common constraints that llguidance always handles quickly.

These get a sandbox worker to themselves, so that another request's slow grammar can't delay them. A constraint that is
not recognized still works: it only starts in a different mask queue.

llguidance becomes slow where it intersects or copies schemas, unrolls a large count, nests repetitions or follows a
long chain of references. Without those, its time, memory and stack grow only with the size of the constraint. So the
rules here allow none of them, and also bound the size.
"""

import re
from collections.abc import Callable
from typing import Any

from asyncllm.structured.json_schema import MAX_EXACT_INTEGER
from asyncllm.structured.lark import check_schema
from asyncllm.types.sampling_params import StructuredOutputsParams

# A part is a schema, a choice or a value of an enum. A schema that contains or refers to others counts twice, because
# it also takes stack.
MAX_PARTS = 512
_MAX_TEXT = 256  # characters of a name, choice or value
_MAX_ITEMS = 100
_MAX_PATTERN = 64  # characters

# Matches a regex that has no groups or Unicode classes, and gives each character at most one quantifier, under 100.
_FLAT_PATTERN = re.compile(r"((\\[^pP]|[^\\(){}?*+])([?*+]|\{\d\d?(,\d{0,2})?\})?)*")
_LOCAL_REF = re.compile(r"#(/(\$defs|definitions)/[\w.-]+)?")
_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")

_ANNOTATIONS = {"$comment", "$schema", "default", "deprecated", "description", "examples", "title"}
_DEFINITIONS = {"$defs", "definitions"}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"}
_STRING_CONSTRAINTS = ({"pattern"}, {"format"}, {"minLength", "maxLength"}, {"const", "enum"})


class _NotKnownCheapError(Exception):
    pass


def is_known_cheap(params: StructuredOutputsParams) -> bool:
    try:
        return sum(map(_constraint_parts, params._built_from or [params])) <= MAX_PARTS
    except _NotKnownCheapError:
        return False


def _constraint_parts(params: StructuredOutputsParams) -> int:
    _require(params.grammar is None and not params.whitespace_pattern)
    if params.choice is not None:
        _require(all(map(_is_short, params.choice)))
        return len(params.choice)
    if params.regex is not None:
        _require(_is_flat(params.regex))
        return 1
    return _schema_parts(check_schema(params.json or {}, params._parameter))


def _schema_parts(schema: object) -> int:
    if isinstance(schema, bool):
        return 1
    if not isinstance(schema, dict):
        raise _NotKnownCheapError
    keywords = schema.keys() - _ANNOTATIONS
    _require(all(word in _CHEAP_KEYWORDS and _CHEAP_KEYWORDS[word](schema[word]) for word in keywords))
    # llguidance would intersect a combining keyword with any other keyword beside it, and likewise two kinds of
    # constraint on one string.
    _require(not keywords & _COMBINING or len(keywords - _DEFINITIONS) == 1)
    _require(sum(bool(keywords & group) for group in _STRING_CONSTRAINTS) <= 1)
    # llguidance copies additionalProperties for each required name that is not among the properties.
    _require(set(schema.get("required", ())) <= set(schema.get("properties", ())))

    inner = [schema[word] for word in ("items", "additionalProperties") if word in schema]
    for word in ("prefixItems", "allOf", "anyOf", "oneOf"):
        inner += schema.get(word, ())
    for word in ("properties", *_DEFINITIONS):
        inner += schema.get(word, {}).values()
    return 1 + bool(inner or "$ref" in schema) + len(schema.get("enum", ())) + sum(map(_schema_parts, inner))


def _require(holds: bool) -> None:
    if not holds:
        raise _NotKnownCheapError


def _is_short(value: object) -> bool:
    """Numbers need a limit as strings do, because llguidance compiles them digit by digit."""
    if isinstance(value, str):
        return len(value) <= _MAX_TEXT
    return value is None or (isinstance(value, int | float) and (not value or 1e-6 <= abs(value) <= MAX_EXACT_INTEGER))


def _is_flat(pattern: object) -> bool:
    return isinstance(pattern, str) and len(pattern) <= _MAX_PATTERN and bool(_FLAT_PATTERN.fullmatch(pattern))


def _is_count(value: object) -> bool:
    return isinstance(value, int) and 0 <= value <= _MAX_ITEMS


def _are_types(value: object) -> bool:
    """Whether these are known types, each listed once. llguidance would compile a repeated one again."""
    listed = value if isinstance(value, list) else [value]
    return len(listed) == sum(name in listed for name in _TYPES)


def _are_bounds(value: object) -> bool:
    """Whether this is a short list of schemas with only a type and bounds, which are quick to intersect."""
    if not isinstance(value, list) or len(value) > 4:
        return False
    return all(
        isinstance(one, dict) and one.keys() - _BOUNDS <= {"type"} and one.get("type", "null") in _TYPES
        for one in value
    )


# The keywords that a cheap schema may have, each with a test of its value.
_CHEAP_KEYWORDS: dict[str, Callable[[Any], bool]] = {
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
