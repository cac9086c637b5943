"""Tightens a JSON Schema wherever llguidance would let an invalid number, date or object through.

`lark.py` calls this before it puts a schema into a grammar. Each change only removes values that the schema allowed, so
an answer that fits the new schema also fits the one that the client sent. What can't be mended that way is refused.
"""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import invalid

MAX_EXACT_INTEGER = 2**53  # llguidance stores numbers as doubles, which round larger integers

# The keywords whose value is a schema or a list of schemas, and those whose value maps names to schemas.
_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
# An anchor's name, or a JSON Pointer that goes only through keywords which `_subschemas` follows.
_SAFE_POINTER = re.compile(r"[\w.-]*|(/(\$defs|definitions|properties)/[^/%]+|/items)*")

_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")

# llguidance's own formats allow the year 0, February 29 of every year, and second 60 of every minute.
# These patterns replace them.
_YEAR = r"(\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_FORMATS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}


def tighten_schema(root: dict[str, Any], parameter: str, disable_additional_properties: bool = False) -> None:
    """Changes `root` and its subschemas in place. Errors name the request's field `parameter`."""
    for schema in _reachable(root, parameter):
        _check_integers([schema.get("const"), schema.get("enum")], parameter)
        _tighten_bounds(schema, parameter)
        _tighten_format(schema, parameter)
        _check_property_count(schema, parameter)
        if disable_additional_properties and ("properties" in schema or "patternProperties" in schema):
            schema.setdefault("additionalProperties", False)


def _tighten_format(schema: dict[str, Any], parameter: str) -> None:
    if not (isinstance(name := schema.get("format"), str) and name in _FORMATS):
        return
    del schema["format"]
    if "pattern" not in schema:
        schema["pattern"] = _FORMATS[name]
    elif isinstance(others := schema.get("allOf", []), list):
        schema["allOf"] = [*others, {"pattern": _FORMATS[name]}]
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
    found = list(_subschemas(root))
    seen, num_nested = set(map(id, found)), len(found)
    for one in found:  # the loop also visits what it appends
        if isinstance(ref := one.get("$ref"), str) and id(target := _resolve_pointer(root, ref)) not in seen:
            new = [inner for inner in _subschemas(target) if id(inner) not in seen]
            seen.update(map(id, new))
            found += new
    # Below an inner `$id`, pointers start from that subschema and not from the root, so the loop above may have missed
    # their targets. Such a schema is accepted only if every target is one that `_subschemas` finds anyway.
    if any(isinstance(one.get("$id"), str) for one in found[1:]):
        pointers = (one["$ref"].partition("#")[2] for one in found if isinstance(one.get("$ref"), str))
        if len(found) > num_nested or not all(map(_SAFE_POINTER.fullmatch, pointers)):
            raise VLLMValidationError(
                f"{parameter} has a schema with an inner $id, so each $ref must point into $defs or properties",
                parameter=parameter,
            )
    return found


def _resolve_pointer(root: object, ref: str) -> object:
    """The object that the JSON Pointer after the `#` in `ref` points to, or None if there is none."""
    for part in unquote(ref.partition("#")[2]).split("/")[1:]:
        if isinstance(root, list):
            root = root[int(part)] if re.fullmatch(r"\+?[0-9]{1,9}", part) and int(part) < len(root) else None
        else:
            root = root.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root if isinstance(root, dict) else None


def _subschemas(schema: object) -> Iterator[dict[str, Any]]:
    """Yields the schema and all that are nested in it, without following `$ref`."""
    if isinstance(schema, list):
        for one in schema:
            yield from _subschemas(one)
    elif isinstance(schema, dict):
        yield schema
        yield from _subschemas([schema[word] for word in _SUBSCHEMAS if word in schema])
        for word in _NAMED_SUBSCHEMAS:
            if isinstance(schema.get(word), dict):
                yield from _subschemas(list(schema[word].values()))
