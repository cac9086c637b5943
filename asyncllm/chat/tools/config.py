"""Checks a chat's tools, and works out which of them the model may or must call."""

import re
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from asyncllm.structured.json_schema import tighten_schema
from asyncllm.structured.lark import TOOL_LABEL, check_schema
from asyncllm.types.errors import VLLMValidationError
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
    strict: bool  # whether a grammar enforces the schema: the client asked for that, or forces a call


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
    functions = [_read_function(tool) for tool in listed or ()]
    if choice.names is not None:
        if unknown := set(choice.names) - {function["name"] for function in functions}:
            raise invalid("tool_choice", "a function that is in tools", min(unknown))
        order = {name: index for index, name in enumerate(dict.fromkeys(choice.names))}
        functions = sorted((one for one in functions if one["name"] in order), key=lambda one: order[one["name"]])
    if choice.mode == "none" or (choice == AUTO and not functions):
        return ToolConfig("none", {}, parallel)
    # A tool that can't be called is only text in the prompt, so only the others' names and schemas matter.
    tools: dict[str, Tool] = {}
    for function in functions:
        if not _NAME.fullmatch(name := function["name"]):
            raise invalid("tools", "named with 1 to 128 letters, digits and _ . : / -", name)
        if name in tools:
            raise invalid("tools", "functions of different names", name)
        tools[name] = _read_tool(function, forced=choice.mode != "auto")
    if not tools:
        raise invalid("tool_choice", "none or auto when there is no tool to call", choice.mode)
    return ToolConfig(choice.mode, tools, parallel and choice.mode != "named")


def read_tool_choice(given: str | dict[str, Any] | None) -> ToolChoice:
    match given:
        case None | "auto":
            return AUTO
        case "none":
            return ToolChoice("none")
        case "required":
            return ToolChoice("required")
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            if not tools:
                raise invalid("tool_choice", "none or auto when there is no tool to call", given)
            names = tuple(function_name(tool, "tool_choice") for tool in tools)
            return ToolChoice("auto" if mode == "auto" else "required", names)
        case {"function": _}:
            return ToolChoice("named", (function_name(given, "tool_choice"),))
    raise invalid("tool_choice", "none, auto, required, a function or allowed_tools", given)


def function_name(tool: object, parameter: str) -> str:
    """The name of a tool. An error blames `parameter`."""
    match tool:
        case {"function": {"name": str(name)}, **rest} if rest.get("type", "function") == "function":
            return name
    raise invalid(parameter, 'of the form {"type": "function", "function": {"name": ...}}', tool)


def _read_function(tool: dict[str, Any]) -> dict[str, Any]:
    function_name(tool, "tools")
    function: dict[str, Any] = tool["function"]
    for key, kind, rule in (
        ("description", str, "string"),
        ("parameters", dict, "JSON Schema"),
        ("strict", bool, "bool"),
    ):
        if not isinstance(function.get(key), kind | None):
            raise invalid("tools", f"functions with a {rule} for {key}", function[key])
    return function


def _read_tool(function: dict[str, Any], forced: bool) -> Tool:
    """A schema's keywords are checked only if a grammar will enforce them."""
    label, strict = f"function {function['name']!r}", bool(function.get("strict"))
    try:
        schema = {"type": "object"} | check_schema(function.get("parameters") or _NO_PARAMETERS, "tools")
        if strict or forced:
            if "object" not in (types if isinstance(types := schema["type"], list) else [types]):
                raise invalid("tools", "functions whose parameters have the type 'object'", types)
            schema |= {"type": "object", TOOL_LABEL: label}
            tighten_schema(deepcopy(schema), "tools")  # the grammar does this again, but can't name the tool
    except VLLMValidationError as error:
        raise VLLMValidationError(f"{label}: {error}", parameter="tools") from None
    return Tool(schema, strict or forced)
