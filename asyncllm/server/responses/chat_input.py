"""Translates a request for a response into the `ChatInput` that `asyncllm.chat` takes."""

from asyncllm.chat.input import ChatInput
from asyncllm.server.api.fields import MAX_MESSAGES, Json
from asyncllm.server.api.transcript import Transcript
from asyncllm.server.responses.request import ResponsesRequest
from asyncllm.server.responses.tools import Toolbox, custom_arguments, function_name, read_tool_choice
from asyncllm.types.sampling_params import invalid

_CALLS = ("function_call", "custom_tool_call")
_ITEM_TYPES = ("message", "reasoning", *_CALLS, *(f"{call}_output" for call in _CALLS))


def read_chat_input(request: ResponsesRequest, items: list[Json]) -> tuple[ChatInput, Toolbox]:
    """`items` are those of earlier responses, then the request's own. This takes long, so call it on a thread."""
    request.check_include()
    if not items or len(items) > MAX_MESSAGES:
        raise invalid("input", f"from 1 to {MAX_MESSAGES} items, with those of earlier responses", len(items))
    transcript, toolbox = Transcript(), Toolbox(request.tools)
    if request.instructions:
        transcript.add_text("system", [request.instructions])
    for item in items:
        _add_item(transcript, item)
    chat = ChatInput(
        messages=transcript.messages(),
        tools=toolbox.functions or None,
        tool_choice=read_tool_choice(request.tool_choice),
        parallel_tool_calls=request.parallel_tool_calls,
        reasoning_effort=request.reasoning.effort,
        chat_template_kwargs=request.chat_template_kwargs,
    )
    return chat, toolbox


def _add_item(transcript: Transcript, item: Json) -> None:
    match item.get("type") or "message", item:
        case "message", {"tool_calls": [_, *_]}:
            raise invalid("input", "given calls as function_call items", "tool_calls")
        case "message", {"role": "system" | "developer" | "user" | "assistant" as role, "content": content}:
            transcript.add_text(role, _texts(content))
        case "reasoning", _:  # a summary stands in only where the reasoning itself is missing
            transcript.add_reasoning("\n\n".join(_texts(item.get("content") or item.get("summary") or [])))
        case "function_call", {"call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
            transcript.add_call(call_id, function_name(name, item.get("namespace")), arguments)
        case "custom_tool_call", {"call_id": str(call_id), "name": str(name), "input": str(text)}:
            transcript.add_call(call_id, function_name(name, item.get("namespace")), custom_arguments(text))
        case "function_call_output" | "custom_tool_call_output", {"output": output}:
            transcript.add_result(item.get("call_id"), _texts(output))
        case kind, _ if kind not in _ITEM_TYPES:
            raise invalid("input", f"made of items of the types {', '.join(_ITEM_TYPES)}", kind)
        case kind, _:
            raise invalid("input", f"given each field that a {kind} needs, with a value that fits it", item)


def _texts(content: object) -> list[str]:
    return [*map(_text, content if isinstance(content, list) else [content])]


def _text(part: object) -> str:
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if not kind.endswith("text"):
            raise invalid("input", "text: this server takes no images, files or audio", kind)
    raise invalid("input", 'given content as a string, or as parts like {"type": "input_text", "text": ...}', part)
