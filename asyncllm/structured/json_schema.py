"""Tightens a JSON Schema wherever llguidance would let an invalid number, date or object through.

`lark.py` calls this before it puts a schema into a grammar. Each change only removes values that the schema allowed, so
an answer that fits the new schema also fits the one that the client sent. What can't be mended that way is refused.
"""

import re
from typing import Any

from asyncllm.structured.rewrites import rewrite_schema
from asyncllm.structured.string_rules import DATE_PATTERNS
from asyncllm.structured.subschemas import resolve_pointer, subschemas
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import invalid

MAX_EXACT_INTEGER = 2**53  # llguidance stores numbers as doubles, which round larger integers

# An anchor's name, or a JSON Pointer that goes only through keywords which `subschemas` follows.
_SAFE_POINTER = re.compile(r"[\w.-]*|(/(\$defs|definitions|properties)/[^/%]+|/items)*")

_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")


def tighten_schema(root: dict[str, Any], parameter: str, disable_additional_properties: bool = False) -> None:
    """Changes `root` and its subschemas in place. Errors name the request's field `parameter`."""
    rewrite_schema(root, parameter)
    for schema in _reachable(root, parameter):
        _check_integers([schema.get("const"), schema.get("enum")], parameter)
        _tighten_bounds(schema, parameter)
        _tighten_date(schema, parameter)
        _check_property_count(schema, parameter)
        if disable_additional_properties and ("properties" in schema or "patternProperties" in schema):
            schema.setdefault("additionalProperties", False)


def _tighten_date(schema: dict[str, Any], parameter: str) -> None:
    if not (isinstance(name := schema.get("format"), str) and name in DATE_PATTERNS):
        return
    del schema["format"]
    if "pattern" not in schema:
        schema["pattern"] = DATE_PATTERNS[name]
    elif isinstance(others := schema.get("allOf", []), list):
        schema["allOf"] = [*others, {"pattern": DATE_PATTERNS[name]}]
    else:
        raise invalid(parameter, "a schema whose allOf is a list", others)


def _tighten_bounds(schema: dict[str, Any], parameter: str) -> None:
    bounds = {word: schema[word] for word in _LOWER + _UPPER if type(schema.get(word)) in (int, float)}
    for word, bound in bounds.items():
        if abs(bound) > MAX_EXACT_INTEGER:
            if (bound > 0) == (word in _LOWER):
                raise invalid(parameter, "a schema whose bounds allow a number within ±2**53", bound)
            bounds[word] = MAX_EXACT_INTEGER if bound > 0 else -MAX_EXACT_INTEGER
    schema |= bounds
    # If an exclusive bound is an integer and the other bound is less than 1 away, llguidance wrongly allows the bound
    # itself. Moving it inwards a little avoids that.
    for word, others in (("exclusiveMinimum", _UPPER), ("exclusiveMaximum", _LOWER)):
        if word in bounds and bounds[word] % 1 == 0:
            gap = min((bounds[other] - bounds[word] for other in others if other in bounds), key=abs, default=1)
            if abs(gap) < 1:
                schema[word] += gap / 1e6


def _check_property_count(schema: dict[str, Any], parameter: str) -> None:
    """llguidance lets an answer reach minProperties by repeating one name, which a JSON parser then counts once."""
    least, required = schema.get("minProperties"), schema.get("required")
    names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else ()
    if isinstance(least, int | float) and least > len(names) + 1:
        raise invalid(parameter, "a schema whose minProperties is at most one more than it has required names", least)


def _check_integers(value: object, parameter: str) -> None:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _check_integers(inner, parameter)
    elif isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER:
        raise invalid(parameter, "a schema whose const and enum integers are within ±2**53", value)


def _reachable(root: dict[str, Any], parameter: str) -> list[dict[str, Any]]:
    """Every subschema, and every target of a `$ref`, which may be anywhere, such as in OpenAPI's `components`."""
    found = list(subschemas(root))
    seen, num_nested = set(map(id, found)), len(found)
    for one in found:  # the loop also visits what it appends
        if isinstance(ref := one.get("$ref"), str) and id(target := resolve_pointer(root, ref)) not in seen:
            new = [inner for inner in subschemas(target) if id(inner) not in seen]
            seen.update(map(id, new))
            found += new
    # Below an inner `$id`, pointers start from that subschema and not from the root, so the loop above may have missed
    # their targets. Such a schema is accepted only if every target is one that `subschemas` finds anyway.
    if any(isinstance(one.get("$id"), str) for one in found[1:]):
        pointers = (one["$ref"].partition("#")[2] for one in found if isinstance(one.get("$ref"), str))
        if len(found) > num_nested or not all(map(_SAFE_POINTER.fullmatch, pointers)):
            raise VLLMValidationError(
                f"{parameter} has a schema with an inner $id, so each $ref must point into $defs or properties",
                parameter=parameter,
            )
    return found
