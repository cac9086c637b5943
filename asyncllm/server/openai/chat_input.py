"""Translates OpenAI's chat request into the `ChatInput` that `asyncllm.chat` takes."""

from typing import Any

from asyncllm.chat.input import ChatInput
from asyncllm.chat.tools.config import AUTO, ToolChoice, function_name
from asyncllm.server.api.chats import on_thread_if
from asyncllm.server.openai.requests import ChatRequest
from asyncllm.types.sampling_params import invalid


async def read_chat_input(request: ChatRequest) -> ChatInput:
    return ChatInput(
        messages=request.messages,
        tools=request.tools,
        tool_choice=await on_thread_if(
            isinstance(request.tool_choice, dict), lambda: read_tool_choice(request.tool_choice)
        ),
        parallel_tool_calls=request.parallel_tool_calls,
        documents=request.documents,
        reasoning_effort=request.reasoning_effort,
        continue_final_message=request.continue_final_message,
        add_generation_prompt=request.add_generation_prompt,
        chat_template_kwargs=request.chat_template_kwargs,
    )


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
