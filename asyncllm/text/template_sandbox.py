"""The Jinja environment in which chat templates run.

A template comes with a downloaded model, so it is untrusted code. It gets only plain data, which it can't change, and
the same few functions that `transformers` offers it.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.exceptions
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.utils
import numpy as np
from jinja2 import nodes


def plain_data(value: Any) -> Any:
    """A copy made of JSON's types, since the sandbox can't tell which methods of other objects are safe to call.

    An object that can't be converted becomes Jinja's `StrictUndefined`, so the template fails only if it uses it.
    """
    if value is None or type(value) in (str, int, float, bool, jinja2.StrictUndefined):
        return value
    if isinstance(value, Mapping):
        return {plain_data(key) if _is_scalar(key) else repr(key): plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item) for item in value]
    if _is_scalar(value):  # an instance of a subclass of str, int or float, such as an enum
        return json.loads(json.dumps(value))
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return float(value) if isinstance(value, np.floating) else value.item()
    if not isinstance(value, type):
        if dataclasses.is_dataclass(value):
            return {field.name: plain_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
        if hasattr(value, "model_dump"):  # pydantic
            return plain_data(value.model_dump())
    return jinja2.StrictUndefined(hint=f"it was given a {type(value).__name__}, which is not JSON data")


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | int | float | None)


class _Dict:
    """Replaces `dict` in templates. With the real class, `dict.update(message, ...)` could change a message."""

    def __call__(self, *pairs: Any, **items: Any) -> dict[Any, Any]:
        return dict(*pairs, **items)

    def fromkeys(self, keys: Iterable[Any], value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _Namespace(jinja2.utils.Namespace):
    """Refuses names that start with `_`. Jinja would call an attribute such as `__html__` outside the sandbox."""

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise jinja2.exceptions.SecurityError(f"the name {name!r} is unsafe in a namespace")
        super().__setitem__(name, value)


def _namespace(*pairs: Any, **items: Any) -> _Namespace:
    namespace = _Namespace()
    for name, value in dict(*pairs, **items).items():
        namespace[name] = value
    return namespace


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it just renders its body."""

    def __init__(self, environment: jinja2.Environment) -> None:
        super().__init__(environment)
        self.tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


SANDBOX = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
SANDBOX.filters["tojson"] = _to_json
SANDBOX.globals.update(
    dict=_Dict(), namespace=_namespace, raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form)
)
