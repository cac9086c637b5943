"""Checks a chat's tools, and works out which of them the model may or must call."""

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from asyncllm.structured.lark import check_schema
from asyncllm.types.sampling_params import invalid

MAX_TOOLS = 1024

_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

Mode = Literal["none", "auto", "required", "named"]


class ToolChoice(NamedTuple):
    """The mode "required" forces at least one call, and "named" exactly one."""

    mode: Mode
    names: tuple[str, ...] | None = None  # if given, only these tools may be called


AUTO = ToolChoice("auto")


@dataclass(frozen=True)
class Tool:
    schema: dict[str, Any]  # the JSON Schema of its arguments, which are an object
    strict: bool  # whether a grammar enforces the schema even when no call is forced


@dataclass(frozen=True)
class ToolConfig:
    mode: Mode
    tools: dict[str, Tool]  # those that may be called, by name
    parallel: bool

    @property
    def forced(self) -> bool:
        return self.mode in ("required", "named")

    @property
    def strict(self) -> bool:
        return any(tool.strict for tool in self.tools.values())


def read_tools(listed: list[dict[str, Any]] | None, choice: ToolChoice, parallel: bool) -> ToolConfig:
    if len(listed or ()) > MAX_TOOLS:
        raise invalid("tools", f"a list of at most {MAX_TOOLS}", len(listed or ()))
    tools: dict[str, Tool] = {}
    for given in listed or ():
        if (name := function_name(given, "tools")) in tools:
            raise invalid("tools", "functions of different names", name)
        tools[name] = _read_function(given["function"])
    if choice.names is not None:
        if unknown := set(choice.names) - tools.keys():
            raise invalid("tool_choice", "a function that is in tools", min(unknown))
        tools = {name: tools[name] for name in choice.names}
    if choice.mode == "none" or (choice == AUTO and not tools):
        return ToolConfig("none", {}, parallel)
    if not tools:
        raise invalid("tool_choice", "none or auto when there is no tool to call", choice.mode)
    return ToolConfig(choice.mode, tools, parallel and choice.mode != "named")


def function_name(tool: object, parameter: str) -> str:
    """The checked name of a tool. An error blames `parameter`."""
    match tool:
        case {"function": {"name": str(name)}, **rest} if rest.get("type", "function") == "function":
            if not _NAME.fullmatch(name):
                raise invalid(parameter, "named with 1 to 128 letters, digits and _ . : / -", name)
            return name
    raise invalid(parameter, 'of the form {"type": "function", "function": {"name": ...}}', tool)


def _read_function(function: dict[str, Any]) -> Tool:
    for key, kind, rule in (
        ("description", str, "string"),
        ("parameters", dict, "JSON Schema"),
        ("strict", bool, "bool"),
    ):
        if not isinstance(function.get(key), kind | None):
            raise invalid("tools", f"functions with a {rule} for {key}", function[key])
    schema = {"type": "object"} | check_schema(function.get("parameters") or _NO_PARAMETERS, "tools")
    if schema["type"] != "object":
        raise invalid("tools", "functions whose parameters have the type 'object'", schema["type"])
    return Tool(schema, bool(function.get("strict")))
