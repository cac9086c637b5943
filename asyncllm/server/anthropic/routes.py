"""POST /v1/messages and /v1/messages/count_tokens."""

from typing import TypedDict

import anyio.to_thread
from starlette.types import Send

from asyncllm.server.anthropic.chat_input import read_chat_input
from asyncllm.server.anthropic.request import MessagesRequest
from asyncllm.server.anthropic.writer import Message, MessageEvent, MessageWriter
from asyncllm.server.api.chats import ChatService
from asyncllm.server.http.admission import Admission
from asyncllm.server.http.model_names import find_model
from asyncllm.server.http.routes import Routes


class TokenCount(TypedDict):
    input_tokens: int


def add_anthropic_routes(routes: Routes, chats: ChatService, admission: Admission) -> None:
    @routes.post("/v1/messages", event_type=MessageEvent)
    async def messages(body: MessagesRequest, send: Send) -> Message | None:
        """Write the assistant's next message, in Anthropic's format."""
        model = find_model(chats.llm, body.model)
        with admission.hold(1):
            chat = await anyio.to_thread.run_sync(read_chat_input, body)
            plan = await chats.plan(body, chat, stop=body.stop_sequences)
            return await chats.answer(body, model, plan, MessageWriter(body, model.name, plan.answer_format), send)

    @routes.post("/v1/messages/count_tokens")
    async def count_tokens(body: MessagesRequest, _: Send) -> TokenCount:
        """The number of tokens in the prompt of such a request."""
        find_model(chats.llm, body.model)
        with admission.hold(1):
            chat = await anyio.to_thread.run_sync(read_chat_input, body)
            return {"input_tokens": len(await chats.render(body, chat))}
