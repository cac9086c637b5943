"""Writes calls as the model would, for a template that can't."""

import json
import re
from collections.abc import Iterable
from typing import Any

from asyncllm.chat.tools.markup import CallFormat, Literals, Tags

BARE_KEY = r"[^\s:=,(){}\[\]<>\x22\x27]+"  # among literals, any other key needs quotes


def write_calls(calls: CallFormat, called: Iterable[tuple[str, Any]]) -> str:
    """Each call is a name and its arguments. Those are a string if they were cut off."""
    head, middle, tail = calls.parts
    written = [head + name + middle + _arguments(calls.arguments, arguments) + tail for name, arguments in called]
    opener, closer = ("", "") if calls.usually_bare else (calls.opener, calls.closer)
    if calls.group:
        return opener + calls.separator.join(written).join(calls.group_parts) + closer
    return calls.separator.join(opener + call + closer for call in written)


def write_key(key: str) -> str:
    return key if re.fullmatch(BARE_KEY, key) else to_json(key)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _arguments(syntax: Tags | Literals | None, arguments: Any) -> str:
    if syntax is None:
        return to_json(arguments)
    if isinstance(arguments, str):
        return arguments if isinstance(syntax, Tags) else syntax.opener + arguments + syntax.closer
    if isinstance(syntax, Tags):
        return "".join(_tagged(syntax, str(key), value) for key, value in arguments.items())
    return _members(syntax, arguments)


def _tagged(tags: Tags, key: str, value: object) -> str:
    is_string = [to_json(isinstance(value, str))] if tags.states_type else []
    blanks = [key, *is_string, value if isinstance(value, str) else _json_or_word(tags, value), ""]
    return "".join(part + blank for part, blank in zip(tags.parts, blanks, strict=True))


def _members(literals: Literals, members: dict[Any, Any]) -> str:
    keys = sorted(members, key=lambda key: str(key).lower()) if literals.quote else members
    written = (write_key(str(key)) + literals.assign + _literal(literals, members[key]) for key in keys)
    return literals.opener + literals.separator.join(written) + literals.closer


def _literal(literals: Literals, value: object) -> str:
    if literals.quote:
        match value:
            case str() if literals.quote not in value:
                return literals.quote + value + literals.quote
            case dict():
                return _members(literals, value)
            case list():
                return f"[{literals.separator.join(_literal(literals, item) for item in value)}]"
    return _json_or_word(literals, value)


def _json_or_word(syntax: Tags | Literals, value: object) -> str:
    return str(value) if syntax.python_words and isinstance(value, bool | None) else to_json(value)
