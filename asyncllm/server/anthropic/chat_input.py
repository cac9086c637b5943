"""Translates a request for a message into the `ChatInput` that `asyncllm.chat` takes."""

import json
from itertools import groupby

from asyncllm.chat.input import ChatInput
from asyncllm.chat.tools.config import ToolChoice
from asyncllm.server.anthropic.request import InputMessage, MessagesRequest, MessagesToolChoice
from asyncllm.server.anthropic.signature import hidden_thinking
from asyncllm.server.api.fields import MAX_MESSAGES, Json
from asyncllm.server.api.transcript import Transcript, function_tool, paragraphs
from asyncllm.types.sampling_params import invalid

_NOT_TEXT = ("thinking", "redacted_thinking", "tool_use", "tool_result")


def read_chat_input(request: MessagesRequest) -> ChatInput:
    """This takes long for a large request, so call it on a thread."""
    for edit in request.context_management.edits:
        # Claude Code always sends this one. The chat template already decides which earlier thoughts the model sees.
        if not str(edit.get("type")).startswith("clear_thinking"):
            raise invalid("context_management", "without edits, other than clear_thinking", edit.get("type"))
    transcript = Transcript()
    if request.system:
        transcript.add_text("system", _texts(request.system, "system"))
    last_from_user = max((index for index, one in enumerate(request.messages) if one.role == "user"), default=0)
    for index, message in enumerate(request.messages):
        if message.tool_calls:
            raise invalid(f"messages[{index}]", "given its calls as tool_use blocks", "tool_calls")
        has_expired = message.clear_at == "next_user_message" and index < last_from_user
        if message.role != "system" or (message.content and not has_expired):
            _add_message(transcript, message, f"messages[{index}].content")
    if len(messages := transcript.messages()) > MAX_MESSAGES:
        raise invalid("messages", f"at most {MAX_MESSAGES}, with each tool_result counted as one", len(messages))
    last = messages[-1] if messages else {}
    thinking = request.thinking.type if request.thinking else None
    return ChatInput(
        messages=messages,
        tools=[_read_tool(tool, f"tools[{index}]") for index, tool in enumerate(request.tools)] or None,
        tool_choice=_read_tool_choice(request.tool_choice),
        parallel_tool_calls=not request.tool_choice.disable_parallel_tool_use,
        reasoning_effort="none" if thinking == "disabled" else request.effort(),
        # In this API, a final message from the assistant is the start of the answer.
        continue_final_message=last.get("role") == "assistant" and "tool_calls" not in last,
        chat_template_kwargs=_thinking_variables(thinking) | request.chat_template_kwargs,
    )


def _thinking_variables(thinking: str | None) -> Json:
    """The type "adaptive" leaves it to the model whether to think, and so to its template's default."""
    return {"enable_thinking": True, "thinking": True} if thinking == "enabled" else {}


def _add_message(transcript: Transcript, message: InputMessage, place: str) -> None:
    if isinstance(message.content, str) or not message.content:
        return transcript.add_text(message.role, _texts(message.content, place))
    for are_texts, blocks in groupby(message.content, lambda block: block.get("type") not in _NOT_TEXT):
        if are_texts:
            transcript.add_text(message.role, _texts([*blocks], place))
        else:
            for block in blocks:
                _add_block(transcript, message.role, block, place)


def _add_block(transcript: Transcript, role: str, block: Json, place: str) -> None:
    match role, block:
        case "assistant", {"type": "thinking", "thinking": str(thinking)}:
            transcript.add_reasoning(thinking or hidden_thinking(block.get("signature")))
        case "assistant", {"type": "redacted_thinking"}:
            pass  # only Anthropic's own models can read it
        case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
            transcript.add_call(call_id, name, arguments)
        case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
            if (status := block.get("status")) not in (None, "completed", "failed"):
                raise invalid(place, "made of results whose status is completed or failed", status)
            texts, has_failed = _texts(block.get("content") or "", place), block.get("is_error") or status == "failed"
            # Chat templates have no field for a failure, so it is said in words.
            transcript.add_result(call_id, ["Error: " + "\n".join(texts)] if has_failed else texts)
        case _:
            raise invalid(place, f"made of blocks that the {role} can send, each with all of its fields", block)


def _texts(content: object, place: str) -> list[str]:
    return [_text(block, place) for block in (content if isinstance(content, list) else [content])]


def _text(block: object, place: str) -> str:
    match block:
        case str(text) | {"type": "text", "text": str(text)} | {"type": "tool_reference", "tool_name": str(text)}:
            return text
        case {"type": "document", "citations": {"enabled": True}}:
            raise invalid(place, "without citations, which this server can't give", "citations")
        case {"type": "document", "source": {"type": "text", "data": str(text)}, **rest}:
            return "\n\n".join(one for one in (rest.get("title"), rest.get("context"), text) if isinstance(one, str))
        case {"type": str(kind)} if kind != "text":
            raise invalid(place, "text: this server takes no images, PDFs, tool changes or hosted tools", kind)
    raise invalid(place, 'a string, or blocks of the form {"type": "text", "text": ...}', block)


def _read_tool(tool: Json, place: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise invalid(place, "your own tool, with an input_schema: this server has no built-in tools", tool["type"])
    if tool.get("parameters"):
        raise invalid(place, "given its schema as input_schema", "parameters")
    examples = tool.get("input_examples")
    shown = f"Examples of its input: {json.dumps(examples, ensure_ascii=False)}" if examples else None
    description = paragraphs(tool.get("description"), shown)
    if not isinstance(name := tool.get("name"), str):
        raise invalid(f"{place}.name", "a string", name)
    return function_tool(name, description, tool.get("input_schema"), tool.get("strict"))


def _read_tool_choice(choice: MessagesToolChoice) -> ToolChoice:
    if choice.type != "tool":
        return ToolChoice("required" if choice.type == "any" else choice.type)
    if choice.name is None:
        raise invalid("tool_choice.name", "given when the type is tool", None)
    return ToolChoice("named", (choice.name,))
