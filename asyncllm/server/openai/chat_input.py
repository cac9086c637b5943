"""Translates OpenAI's chat request into the `ChatInput` that `asyncllm.chat` takes."""

from asyncllm.chat.input import ChatInput
from asyncllm.chat.tools.config import read_tool_choice
from asyncllm.server.api.chats import on_thread_if
from asyncllm.server.openai.requests import ChatRequest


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
