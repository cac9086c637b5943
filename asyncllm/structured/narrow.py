"""Narrows a schema where llguidance would let an invalid number, date or object through."""

from typing import Any

from asyncllm.types.sampling_params import invalid

MAX_EXACT = 2**53  # llguidance holds each number as a double

_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")

# llguidance's own formats allow the year 0, February 29 of every year, and second 60 of every minute.
_YEAR = r"(\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_FORMATS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}


def narrow(schema: dict[str, Any], parameter: str) -> None:
    """In place, and not in the schemas inside it. What is valid afterwards was valid before."""
    _check_integers([schema.get("const"), schema.get("enum")], parameter)
    _narrow_bounds(schema, parameter)
    _narrow_format(schema, parameter)
    _check_property_count(schema, parameter)


def _narrow_format(schema: dict[str, Any], parameter: str) -> None:
    if not (isinstance(name := schema.get("format"), str) and name in _FORMATS):
        return
    del schema["format"]
    if "pattern" not in schema:
        schema["pattern"] = _FORMATS[name]
    elif isinstance(others := schema.get("allOf", []), list):
        schema["allOf"] = [*others, {"pattern": _FORMATS[name]}]
    else:
        raise invalid(parameter, "a schema whose allOf is a list", others)


def _narrow_bounds(schema: dict[str, Any], parameter: str) -> None:
    bounds = {word: schema[word] for word in _LOWER + _UPPER if type(schema.get(word)) in (int, float)}
    for word, bound in bounds.items():
        if abs(bound) > MAX_EXACT:
            if (bound > 0) == (word in _LOWER):
                raise invalid(parameter, "a schema whose bounds allow a number within ±2**53", bound)
            bounds[word] = MAX_EXACT if bound > 0 else -MAX_EXACT
    schema |= bounds
    # llguidance allows a whole exclusive bound itself if the other bound is less than 1 away.
    for word, others in (("exclusiveMinimum", _UPPER), ("exclusiveMaximum", _LOWER)):
        if word in bounds and bounds[word] % 1 == 0:
            gap = min((bounds[other] - bounds[word] for other in others if other in bounds), key=abs, default=1)
            if abs(gap) < 1:
                schema[word] += gap / 1e6


def _check_property_count(schema: dict[str, Any], parameter: str) -> None:
    """llguidance counts a name again each time that it is repeated, and a reader keeps it once."""
    least, required = schema.get("minProperties"), schema.get("required")
    names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else ()
    if isinstance(least, int | float) and least > len(names) + 1:
        raise invalid(parameter, "a schema whose minProperties is at most one more than it has required names", least)


def _check_integers(value: object, parameter: str) -> None:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _check_integers(inner, parameter)
    elif isinstance(value, int) and abs(value) > MAX_EXACT:
        raise invalid(parameter, "a schema whose const and enum integers are within ±2**53", value)
