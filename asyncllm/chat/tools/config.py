"""The tools that a request offers, and what it lets the model do with them."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from asyncllm.structured.lark import check_schema
from asyncllm.types.sampling_params import invalid

MAX_TOOLS = 1024

_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

Mode = Literal["none", "auto", "required", "named"]


@dataclass(frozen=True)
class Tool:
    schema: dict[str, Any]  # of an object
    strict: bool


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


def read_offer(listed: list[dict[str, Any]] | None, choice: str | dict[str, Any] | None, parallel: bool) -> ToolConfig:
    """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""
    if len(listed or ()) > MAX_TOOLS:
        raise invalid("tools", f"a list of at most {MAX_TOOLS}", len(listed or ()))
    tools: dict[str, Tool] = {}
    for given in listed or ():
        if (name := _name(given, "tools")) in tools:
            raise invalid("tools", "functions of different names", name)
        tools[name] = _read_function(given["function"])
    mode: Mode
    match choice:
        case None | "auto":
            mode = "auto" if tools else "none"
        case "none":
            mode, tools = "none", {}
        case "required":
            mode = "required"
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as wanted, "tools": list(some)}}:
            mode, tools = "auto" if wanted == "auto" else "required", _chosen(some, tools)
        case {"function": _}:
            mode, tools, parallel = "named", _chosen([choice], tools), False
        case _:
            raise invalid("tool_choice", "none, auto, required, a function or allowed_tools", choice)
    if mode != "none" and not tools:
        raise invalid("tool_choice", "none or auto when there is no tool to call", choice)
    return ToolConfig(mode, tools, parallel)


def _name(tool: object, parameter: str) -> str:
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


def _chosen(listed: list[Any], tools: dict[str, Tool]) -> dict[str, Tool]:
    names = [_name(tool, "tool_choice") for tool in listed]
    if unknown := set(names) - tools.keys():
        raise invalid("tool_choice", "a function that is in tools", min(unknown))
    return {name: tools[name] for name in names}
