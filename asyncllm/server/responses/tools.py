"""Presents the API's tools to the model as plain functions, and maps its calls back."""

from contextlib import suppress
from typing import NamedTuple

import msgspec

from asyncllm.chat.tools.config import ToolChoice
from asyncllm.server.api.fields import Json
from asyncllm.server.api.transcript import function_tool, paragraphs
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import invalid

MAX_NAMESPACE_LENGTH = 128  # its name is copied into that of each member, so a long one could fill the memory

# A custom tool takes free text. Models are trained to call functions, so it becomes one with a single string.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class ToolName(NamedTuple):
    name: str
    namespace: str | None
    is_custom: bool


class Toolbox:
    def __init__(self, tools: list[Json]) -> None:
        self.functions: list[Json] = []
        self.names: dict[str, ToolName] = {}  # by the name that the model sees
        for index, tool in enumerate(tools):
            match tool:
                case {"type": "namespace", "name": str(name), "tools": list(members)}:
                    if len(name) > MAX_NAMESPACE_LENGTH:
                        raise invalid(f"tools[{index}].name", f"at most {MAX_NAMESPACE_LENGTH} characters", name)
                    for number, member in enumerate(members):
                        self._add(member, tool, f"tools[{index}].tools[{number}]")
                case _:
                    self._add(tool, {}, f"tools[{index}]")

    def _add(self, tool: object, namespace: Json, place: str) -> None:
        match tool:
            case {"type": "function", "input_schema": dict()}:
                raise invalid(place, "given its schema as parameters", "input_schema")
            case {"type": "function", "name": str(name), **rest}:
                schema, strict, rules = rest.get("parameters"), rest.get("strict"), None
            case {"type": "custom", "name": str(name), **rest}:
                schema, strict, rules = _CUSTOM_PARAMETERS, None, _describe_format(rest.get("format"), place)
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                remedy = ' In Codex, set web_search = "disabled".' * kind.startswith("web_search")
                message = f"{place} is of the type {kind!r:.64}, but this server has no hosted or built-in tools."
                raise VLLMValidationError(f"{message} Send functions and custom tools only.{remedy}", parameter="tools")
            case _:
                raise invalid(place, 'of the form {"type": "function", "name": ..., "parameters": ...}', tool)
        shown = function_name(name, namespace.get("name"))
        self.names[shown] = ToolName(name, namespace.get("name"), schema is _CUSTOM_PARAMETERS)
        # A namespace's description is said once, with its first tool.
        is_first = bool(namespace) and tool is namespace["tools"][0]
        description = paragraphs(namespace.get("description") if is_first else None, rest.get("description"), rules)
        self.functions.append(function_tool(shown, description, schema, strict))


def function_name(name: str, namespace: object) -> str:
    return f"{namespace}.{name}" if namespace else name


def custom_arguments(text: str) -> Json:
    return {"input": text}


def custom_input(arguments: str) -> str:
    """If the model has not written the one string that it should, the tool gets all that it wrote."""
    with suppress(msgspec.DecodeError, RecursionError):
        match msgspec.json.decode(arguments):
            case {"input": str(text)}:
                return text
    return arguments


def read_tool_choice(given: str | Json) -> ToolChoice:
    match given:
        case "auto":
            return ToolChoice("auto")
        case "none":
            return ToolChoice("none")
        case "required":
            return ToolChoice("required")
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [_, *_] as tools}:
            return ToolChoice("auto" if mode == "auto" else "required", tuple(map(_chosen_name, tools)))
    return ToolChoice("named", (_chosen_name(given),))


def _chosen_name(tool: object) -> str:
    match tool:
        case {"type": "function" | "custom", "name": str(name), **rest}:
            return function_name(name, rest.get("namespace"))
    raise invalid("tool_choice", "none, auto, required, a function, a custom tool or allowed_tools", tool)


def _describe_format(given: object, place: str) -> str | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
            return f"The input must match this {syntax} grammar:\n{definition}"
    raise invalid(f"{place}.format", "of the type text, or a grammar with its syntax and definition", given)
