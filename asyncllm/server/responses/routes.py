"""POST /v1/responses, and the routes that read and delete a stored response."""

import reprlib
from typing import Literal, TypedDict, cast

import anyio.to_thread
from starlette.exceptions import HTTPException
from starlette.types import Send

from asyncllm.chat.turn_store import TurnStore
from asyncllm.server.api.chats import ChatService
from asyncllm.server.http.admission import Admission
from asyncllm.server.http.body import parse_object
from asyncllm.server.http.model_names import find_model
from asyncllm.server.http.routes import Routes
from asyncllm.server.responses.chat_input import read_chat_input
from asyncllm.server.responses.history import History
from asyncllm.server.responses.request import ResponsesRequest
from asyncllm.server.responses.writer import ResponseEvent, ResponseObject, ResponseObjectWriter


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


def add_responses_routes(routes: Routes, chats: ChatService, admission: Admission, store: TurnStore) -> None:
    @routes.post("/v1/responses", event_type=ResponseEvent)
    async def create(body: ResponsesRequest, send: Send) -> ResponseObject | None:
        """Write the assistant's next items, in the format of OpenAI's Responses."""
        model = find_model(chats.llm, body.model)
        with admission.hold(1):
            history = History(store, body)
            chat, toolbox = await anyio.to_thread.run_sync(read_chat_input, body, await history.read_items())
            plan = await chats.plan(body, chat)
            writer = ResponseObjectWriter(body, model.name, plan, toolbox, history, chats.llm.tokenizer)
            return await chats.answer(body, model, plan, writer, send)

    @routes.get("/v1/responses/{response_id}")
    async def retrieve(response_id: str) -> ResponseObject:
        """A stored response."""
        if (turn := await store.get(response_id)) is None:
            raise _not_found(response_id)
        return cast(ResponseObject, await parse_object(turn.response))

    @routes.delete("/v1/responses/{response_id}")
    async def delete(response_id: str) -> DeletedResponse:
        """Forget a stored response. Those that go on from it can then no longer be continued."""
        if not await store.delete(response_id):
            raise _not_found(response_id)
        return {"id": response_id, "object": "response", "deleted": True}


def _not_found(response_id: str) -> HTTPException:
    return HTTPException(404, f"The response {reprlib.repr(response_id)} is not stored")
