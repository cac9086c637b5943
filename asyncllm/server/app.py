"""The routes."""

import hashlib
import hmac
import reprlib
import time
from collections.abc import Sequence

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from asyncllm.async_llm import AsyncLLM
from asyncllm.errors import EngineDeadError, VLLMValidationError
from asyncllm.lora.request import LoRARequest
from asyncllm.server.adapters import add_adapter_routes
from asyncllm.server.chat import Chats
from asyncllm.server.completions import CompletionAnswer
from asyncllm.server.embeddings import embed
from asyncllm.server.errors import JsonResponse, error_response
from asyncllm.server.page import add_page
from asyncllm.server.protocol import ChatRequest, CompletionRequest, EmbeddingRequest, read_request
from asyncllm.server.reply import Reply, WhileConnected


def create_app(
    llm: AsyncLLM,
    *,
    api_keys: Sequence[str] = (),
    allow_lora_updates: bool = False,
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> FastAPI:
    """An ASGI app that serves `llm`, on the loop that `llm` runs on. The caller still owns `llm`, and closes it.

    With `api_keys`, the routes under /v1 need one of them as a bearer token. With `allow_lora_updates`, clients can
    load adapters from this machine's folders and from the hub, and unload them.
    """
    app = FastAPI(title="asyncllm", openapi_url=None)
    tokenizer = llm.get_tokenizer()
    defaults = llm.generation_defaults
    authorize = _KeyCheck(api_keys)
    chats = Chats(llm, tool_call_parser=tool_call_parser, reasoning_parser=reasoning_parser)
    started = int(time.time())

    if allow_lora_updates:
        add_adapter_routes(app, llm, authorize)

    def find_model(asked: str | None) -> tuple[str, LoRARequest | None]:
        names = llm.served_model_names
        if not asked or asked in names:
            return asked or names[0], None
        if adapter := llm.loras.get(asked):
            return asked, adapter
        others = " and the adapters in /v1/models" if llm.loras else ""
        raise HTTPException(404, f"The model {reprlib.repr(asked)} does not exist; this server has {names}{others}")

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        authorize(request)
        body = await read_request(request, CompletionRequest)
        model, adapter = find_model(body.model)
        return Reply(llm, CompletionAnswer(body, model, tokenizer, defaults), adapter)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        authorize(request)
        body = await read_request(request, ChatRequest)
        model, adapter = find_model(body.model)
        return Reply(llm, await chats.answer(body, model), adapter)

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        authorize(request)
        body = await read_request(request, EmbeddingRequest)
        model, adapter = find_model(body.model)
        return WhileConnected(lambda _: embed(llm, body, model, adapter))

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        authorize(request)
        card = {"object": "model", "created": started, "owned_by": "asyncllm", "max_model_len": llm.max_model_len}
        names = llm.served_model_names
        cards = [{"id": name, **card, "root": names[0], "parent": None} for name in names]
        for name, adapter in llm.loras.items():
            cards.append({"id": name, **card, "root": adapter.lora_path, "parent": adapter.base_model_name or names[0]})
        return JsonResponse({"object": "list", "data": cards})

    @app.get("/health")
    async def health() -> Response:
        await llm.check_health()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(llm.registry)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    add_page(app)
    for kind in (HTTPException, VLLMValidationError, EngineDeadError, Exception):
        app.add_exception_handler(kind, _handle_error)
    return app


class _KeyCheck:
    """Compares digests, so that the time taken tells nothing of a key, not even its length."""

    def __init__(self, keys: Sequence[str]) -> None:
        if isinstance(keys, str) or not all(keys):
            raise ValueError("api_keys must be a list of keys, none of them empty")
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    def __call__(self, request: Request) -> None:
        if not self._digests:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = hashlib.sha256(token.encode("latin-1")).digest()
        matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        if not matches or scheme.lower() != "bearer":
            raise HTTPException(401, "Send a valid key as 'Authorization: Bearer KEY'", {"WWW-Authenticate": "Bearer"})


async def _handle_error(request: Request, error: Exception) -> Response:
    return error_response(error, error.headers if isinstance(error, HTTPException) else None)
