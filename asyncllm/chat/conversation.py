"""Reads a conversation from any of the forms that clients send, and writes it in the one that templates expect."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from asyncllm.chat.json_limit import JsonLimit
from asyncllm.chat.tools.markup import CallFormat
from asyncllm.text.chat_template import read_messages
from asyncllm.text.template_sandbox import plain_data
from asyncllm.types.sampling_params import invalid

Json = dict[str, Any]
_Value = TypeVar("_Value")

SYSTEM_ROLES = ("system", "developer")


class ToolCall(NamedTuple):
    id: str | None
    name: str
    arguments: Json | str  # a string if they are not a valid JSON object, as when max_tokens cut them off


@dataclass(frozen=True)
class ChatMessage:
    role: str
    texts: tuple[str, ...] = ()
    name: str | None = None
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # in a tool's result: the id and the name of the call that it answers
    call_name: str | None = None
    rest: Json = field(default_factory=dict)  # its reasoning, and any other keys, which go to the template unchanged


@dataclass(frozen=True)
class Conversation:
    messages: list[ChatMessage]
    tools: list[Json]
    documents: list[Json]
    call_format: CallFormat
    may_call: bool = True
    has_tool_turns: bool = True  # if not, the model has never seen the role "tool", even if its template copies it
    arguments_as_text: bool = False

    @classmethod
    def read(cls, messages: object, tools: object, documents: object, call_format: CallFormat) -> "Conversation":
        limit = JsonLimit()
        read = [_read_message(message, index, limit) for index, message in enumerate(read_messages(messages))]
        listed = read_dicts("tools", tools, limit), read_dicts("documents", documents, limit)
        return cls(_in_call_order(_paired(read)), *listed, call_format)

    def names_matter(self) -> list[bool]:
        """For each message, whether its speaker's name must reach the prompt.

        A lone assistant's name need not: it tells the model nothing, and the model would copy it into its answer.
        """
        several = len({one.name for one in self.messages if one.role == "assistant" and one.name}) > 1
        return [bool(one.name) and one.role != "tool" and (several or one.role != "assistant") for one in self.messages]

    def for_template(self) -> Json:
        """The conversation as arguments of `Tokenizer.apply_chat_template`."""
        messages = [self._written(message) for message in self.messages]
        return {"conversation": messages, "tools": self.tools or None, "documents": self.documents or None}

    def _written(self, message: ChatMessage) -> Json:
        written = {"role": message.role, "content": message.texts, "name": message.name} | message.rest
        if message.calls:
            written["tool_calls"] = [self._written_call(call) for call in message.calls]
        if message.role == "tool" or message.call_id is not None:
            written["tool_call_id"] = self._written_id(message.call_id)
        return written

    def _written_call(self, call: ToolCall) -> Json:
        arguments = call.arguments
        if self.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        written = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return written if (call_id := self._written_id(call.id)) is None else {"id": call_id} | written

    def _written_id(self, call_id: str | None) -> str | None:
        return self.call_format.accepted_id(call_id or "") if self.call_format.short_ids else call_id


def _read_message(given: Json, index: int, limit: JsonLimit) -> ChatMessage:
    """Removes the keys that we know from `given`. The others are kept for the template."""
    for media in ("audio", "images"):
        if given.get(media):
            raise invalid("messages", f"text only, with no {media}", given[media])
    role, texts, refusal = given.pop("role"), given.pop("content"), _pop_text(given, "refusal")
    calls = given.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise invalid("messages", "given tool_calls as a list", calls)
    if "function_call" in given:  # OpenAI's older form, which has no ids
        calls.append({"id": f"call_{index}", "function": given.pop("function_call")})
    return ChatMessage(
        role,
        (*texts, refusal) if refusal else tuple(texts),
        _pop_text(given, "name"),
        tuple(_read_call(call, limit) for call in calls),
        _pop_text(given, "tool_call_id"),
        rest=given,
    )


def _pop_text(given: Json, key: str) -> str | None:
    if not isinstance(value := given.pop(key, None), str | None):
        raise invalid("messages", f"given a string for {key}", value)
    return value


def _read_call(call: object, limit: JsonLimit) -> ToolCall:
    function = call.get("function", call) if isinstance(call, dict) else None  # a call may lack the "function" key
    if isinstance(call, dict) and isinstance(function, dict) and isinstance(function.get("name"), str):
        arguments = _read_arguments(function.get("arguments"), limit)
        limit.count("messages", arguments)
        return ToolCall(_pop_text(call, "id"), function["name"], arguments)
    raise invalid("messages", 'given tool_calls of the form {"function": {"name": ..., "arguments": ...}}', call)


def _read_arguments(given: object, limit: JsonLimit) -> Json | str:
    if isinstance(given, dict | None):
        return _checked_json("messages", given or {})
    if not isinstance(given, str):
        raise invalid("messages", "given tool_calls whose arguments are a JSON object, or its text", given)
    limit.count_text(given)
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(given.strip() or "null"), dict | None):
            json.dumps(arguments, ensure_ascii=False).encode()  # half a surrogate pair fails here, and so stays escaped
            return arguments or {}
    return given


def _paired(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Gives each tool result the name of the call that it answers."""
    names: dict[str | None, str] = {}
    latest_id = None
    for message in messages:
        for call in message.calls:
            names[latest_id := call.id] = call.name
        if message.role == "function":  # the result of the latest function_call
            message = replace(message, role="tool", call_id=message.call_id or latest_id)
        if message.role == "tool":
            message = replace(message, call_name=message.name or (message.call_id and names.get(message.call_id)))
        yield message


def _in_call_order(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    """Sorts tool results in the order of their calls. Most templates show no ids, so only the order matches them."""
    ordered: list[ChatMessage] = []
    places: dict[str | None, int] = {}
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            ordered += sorted(run, key=lambda result: places.get(result.call_id, len(places)))
        else:
            ordered += (others := list(run))
            ids = (call.id for message in others for call in message.calls)
            places = {call_id: place for place, call_id in enumerate(dict.fromkeys(ids))}
    return ordered


def read_dicts(name: str, given: object, limit: JsonLimit) -> list[Json]:
    listed = [] if given is None else plain_data(given)
    if not isinstance(listed, list) or not all(isinstance(one, dict) for one in listed):
        raise invalid(name, "a list of dicts", given)
    limit.count(name, listed)
    return _checked_json(name, listed)


def _checked_json(name: str, value: _Value) -> _Value:
    try:
        json.dumps(value)
    except TypeError:
        raise invalid(name, "made of JSON's types", value) from None
    return value
