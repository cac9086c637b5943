"""A client's messages, with earlier calls, results and reasoning in the shapes that templates expect."""

import json
from typing import Any

from asyncllm.sampling_params import invalid
from asyncllm.text.chat_template import read_texts
from asyncllm.tools.dialect import Dialect
from asyncllm.tools.formats import PLAIN, CallFormat

Message = dict[str, Any]


def for_template(messages: list[Message], dialect: Dialect) -> list[Message]:
    prepared = []
    for given in messages:
        # Templates ask whether a key is there, and clients send back every field of an answer, null or not.
        message = {key: value for key, value in given.items() if value is not None}
        if (reasoning := message.get("reasoning", message.get("reasoning_content"))) is not None:
            if not isinstance(reasoning, str):
                raise invalid("messages", "given reasoning as a string", reasoning)
            message["reasoning"] = message["reasoning_content"] = reasoning
        if (call_id := message.get("tool_call_id")) is not None:
            message["tool_call_id"] = _read_id(call_id, dialect.tools.calls or PLAIN)
        calls = message.pop("tool_calls", [])
        if not isinstance(calls, list):
            raise invalid("messages", "given tool_calls as a list", calls)
        prepared += _with_calls(message, calls, dialect) if calls else [message]
    return prepared


def _with_calls(message: Message, given: list[Any], dialect: Dialect) -> list[Message]:
    form = dialect.tools.calls or PLAIN
    calls = [_read_call(call, form) for call in given]
    if not dialect.tools.shows_calls:  # or the model would see a result, and not what it had asked
        written = form.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
        return [message | {"content": [*filter(None, read_texts(message.get("content"))), written]}]
    if form.one_a_message:
        rest = [{"role": message.get("role"), "tool_calls": [call]} for call in calls[1:]]
        return [message | {"tool_calls": calls[:1]}, *rest]
    return [message | {"tool_calls": calls}]


def _read_call(call: Any, form: CallFormat) -> Message:
    match call:
        case {"function": {"name": str(name)} as function}:
            read = {"name": name, "arguments": _read_arguments(function.get("arguments"))}
            return {"id": _read_id(call.get("id") or "", form), "type": "function", "function": read}
    raise invalid("messages", 'given tool_calls of the form {"function": {"name": ..., "arguments": ...}}', call)


def _read_arguments(given: object) -> dict[str, Any]:
    try:
        arguments = json.loads(given.strip() or "null") if isinstance(given, str) else given
    except (ValueError, RecursionError):
        arguments = given
    if not isinstance(arguments, dict | None):
        raise invalid("messages", "given tool_calls whose arguments are a JSON object", given)
    return arguments or {}


def _read_id(given: object, form: CallFormat) -> str:
    if not isinstance(given, str):
        raise invalid("messages", "given the ids of tool calls as strings", given)
    return form.accepted_id(given)
