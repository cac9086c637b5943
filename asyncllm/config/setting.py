"""Declares a setting once, as a field of a dataclass:

    block_size: Annotated[int, Setting("KV cache", "Tokens in a block.", positive(up_to=4096))] = 16

`check_settings` enforces that line, and `asyncllm.cli.setting_flags` turns it into `--block-size`.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from asyncllm.types.errors import StartupError


class Constraint(NamedTuple):
    wording: str  # completes "block_size must be ..." in an error message
    accepts: Callable[[Any], bool]


class Setting(NamedTuple):
    panel: str  # the heading in `--help` that the flag is listed under
    help: str
    constraint: Constraint | None = None  # without one, only the field's type is checked
    envvar: str | None = None  # an environment variable that sets the flag too


class SettingField(NamedTuple):
    """What a field's declaration says, read back from its dataclass."""

    name: str
    flag_type: Any
    is_optional: bool
    is_json: bool
    default: Any
    setting: Setting


def positive(up_to: int) -> Constraint:
    return Constraint(f"an integer from 1 to {up_to}", lambda value: type(value) is int and 1 <= value <= up_to)


def at_least(low: int) -> Constraint:
    return Constraint(f"an integer from {low}", lambda value: type(value) is int and value >= low)


def one_of(*choices: str) -> Constraint:
    return Constraint(f"{', '.join(choices[:-1])} or {choices[-1]}", lambda value: value in choices)


def json_object(value: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """The value of a `JSON_OBJECT` setting, which is text if it came from a flag."""
    return dict((json.loads(value) if isinstance(value, str) else value) or {})


def _is_json_object(value: object) -> bool:
    try:
        return isinstance(json.loads(value) if isinstance(value, str) else value, Mapping)
    except (ValueError, RecursionError):
        return False


JSON_OBJECT = Constraint("a JSON object", _is_json_object)
POSITIVE = at_least(1)._replace(wording="a positive integer")
UNCHECKED = Constraint("anything", lambda _: True)  # for a value that the code which uses it checks

# The types that a flag can have. A field that allows several gets the first of them that is listed here.
_FLAG_TYPES: dict[Any, Constraint] = {
    list[str]: Constraint("a string or a list of strings", lambda value: isinstance(value, str | list | tuple)),
    str: Constraint("a string", lambda value: isinstance(value, str)),
    float: Constraint("a number", lambda value: isinstance(value, int | float)),
    int: Constraint("an integer", lambda value: type(value) is int),
    bool: UNCHECKED,  # programs written for vLLM pass None, 0 and 1 for switches
}


def setting_fields(cls: Any) -> Iterator[SettingField]:
    """The fields of a dataclass that are annotated with a `Setting`, in their order."""
    for field in fields(cls):
        if get_origin(field.type) is Annotated:
            annotation, setting = get_args(field.type)
            types = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
            flag_type = min(_FLAG_TYPES.keys() & types, key=list(_FLAG_TYPES).index)
            is_json = any(get_origin(one) is Mapping for one in types)
            yield SettingField(field.name, flag_type, NoneType in types, is_json, field.default, setting)


def check_settings(settings: object) -> None:
    """Raise a StartupError for the first field of a dataclass whose value breaks its declaration."""
    for field in setting_fields(type(settings)):
        value, constraint = getattr(settings, field.name), field.setting.constraint or _FLAG_TYPES[field.flag_type]
        if not (value is None and field.is_optional) and not constraint.accepts(value):
            raise bad_setting(field.name, constraint.wording, value)


def bad_setting(name: str, wording: str, value: object) -> StartupError:
    return StartupError(f"{name} must be {wording}, got {value!r}")
