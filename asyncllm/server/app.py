"""The routes."""

import importlib.metadata
import reprlib
import time
from collections.abc import Sequence

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Send

from asyncllm.config.engine_args import MAX_NUM_QUEUED_REQS, REQUEST_MEMORY_BYTES, check_limits, check_parsers
from asyncllm.llm import AsyncLLM
from asyncllm.server.admin.adapters import add_adapter_routes
from asyncllm.server.admin.tokenize import detokenize, tokenize
from asyncllm.server.http.admission import Admission
from asyncllm.server.http.auth import KeyCheck
from asyncllm.server.http.budget import Charging, MemoryBudget
from asyncllm.server.http.errors import error_response
from asyncllm.server.http.hosts import HostCheck
from asyncllm.server.http.routes import METRICS_TYPE, Routes
from asyncllm.server.http.trace import Tracing
from asyncllm.server.openai import requests as protocol
from asyncllm.server.openai import responses as shapes
from asyncllm.server.openai.chat import Chats
from asyncllm.server.openai.choices import Json
from asyncllm.server.openai.completions import CompletionAnswer
from asyncllm.server.openai.embeddings import embed
from asyncllm.server.openai.generation import reply
from asyncllm.server.openapi import add_docs
from asyncllm.server.page import add_page
from asyncllm.types.errors import EngineDeadError, StartupError, VLLMValidationError
from asyncllm.types.lora_request import LoRARequest


def create_app(
    llm: AsyncLLM,
    *,
    api_keys: Sequence[str] = (),
    allowed_hosts: Sequence[str] | None = None,
    allow_lora_updates: bool = False,
    max_num_queued_reqs: int = MAX_NUM_QUEUED_REQS,
    request_memory_bytes: int = REQUEST_MEMORY_BYTES,
    enable_log_requests: bool = False,
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> FastAPI:
    """An ASGI app that serves `llm`, on the loop that `llm` runs on. The caller still owns `llm`, and closes it.

    The options are the flags of `asyncllm serve`. With `api_keys`, every route that computes or changes anything needs
    one as a bearer token, and so does any route that is added to the app later. Without them, a request that comes in
    on loopback must be for localhost, an address, or one of `allowed_hosts`.
    """
    if isinstance(api_keys, str) or not all(key and key.strip() for key in api_keys):
        raise StartupError("api_keys must be a list of keys, none of them empty")
    check_limits(max_num_queued_reqs, request_memory_bytes, allowed_hosts)
    check_parsers(tool_call_parser, reasoning_parser)
    chats = Chats(llm, tool_call_parser=tool_call_parser, reasoning_parser=reasoning_parser)

    app = FastAPI(title="asyncllm", version=_version(), openapi_url=None)
    routes, admission = Routes(app), Admission(max_num_queued_reqs)
    _add_model_routes(routes, llm, chats, admission)
    if allow_lora_updates:
        add_adapter_routes(routes, llm)
    _add_status_routes(routes, llm, admission, app.version)
    add_docs(app, routes.operations, with_keys=bool(api_keys))
    add_page(app)
    for kind in (HTTPException, VLLMValidationError, EngineDeadError, Exception):
        app.add_exception_handler(kind, _handle_error)
    app.state.budget = MemoryBudget(request_memory_bytes)
    app.add_middleware(Charging, budget=app.state.budget)
    if api_keys:
        app.add_middleware(KeyCheck, keys=api_keys)
    if allowed_hosts is not None or not api_keys:
        app.add_middleware(HostCheck, names=allowed_hosts)
    app.add_middleware(Tracing, log_requests=enable_log_requests)
    return app


def _add_model_routes(routes: Routes, llm: AsyncLLM, chats: Chats, admission: Admission) -> None:
    started = int(time.time())

    @routes.post("/v1/completions", protocol.CompletionRequest, shapes.Completion, streams=shapes.Completion)
    async def completions(body: protocol.CompletionRequest, send: Send) -> Json | None:
        """Continue a prompt, or each of several."""
        model, adapter = _find_model(llm, body.model)
        answer = CompletionAnswer(body, model, llm)
        with admission.hold(len(answer.prompts) * body.n):
            return await reply(llm, answer, adapter, send)

    @routes.post("/v1/chat/completions", protocol.ChatRequest, shapes.Chat, streams=shapes.ChatChunk)
    async def chat_completions(body: protocol.ChatRequest, send: Send) -> Json | None:
        """Write the assistant's next message."""
        model, adapter = _find_model(llm, body.model)
        with admission.hold(body.n):
            return await reply(llm, await chats.answer(body, model), adapter, send)

    @routes.post("/v1/embeddings", protocol.EmbeddingRequest, shapes.Embeddings)
    async def embeddings(body: protocol.EmbeddingRequest, _: Send) -> Json:
        """Turn each input into a vector."""
        model, adapter = _find_model(llm, body.model)
        prompts = protocol.read_prompts("input", body.input, body.cache_salt)
        with admission.hold(len(prompts)):
            return await embed(llm, body, prompts, model, adapter)

    @routes.post("/tokenize", protocol.TokenizeRequest, shapes.Tokens)
    async def tokens(body: protocol.TokenizeRequest, _: Send) -> Json:
        """The token ids of a prompt or of a chat."""
        _find_model(llm, body.model)
        with admission.hold(1):
            return await tokenize(llm, chats, body)

    @routes.post("/detokenize", protocol.DetokenizeRequest, shapes.Text)
    async def text(body: protocol.DetokenizeRequest, _: Send) -> Json:
        """The text of token ids."""
        _find_model(llm, body.model)
        with admission.hold(1):
            return await detokenize(llm, body)

    @routes.get("/v1/models", shapes.Models)
    async def models() -> Json:
        """The model's names, and its adapters."""
        card = {"object": "model", "created": started, "owned_by": "asyncllm", "max_model_len": llm.max_model_len}
        names = llm.served_model_names
        cards = [{"id": name, **card, "root": names[0], "parent": None} for name in names]
        for name, adapter in llm.loras.items():
            cards.append({"id": name, **card, "root": adapter.lora_path, "parent": adapter.base_model_name or names[0]})
        return {"object": "list", "data": cards}


def _add_status_routes(routes: Routes, llm: AsyncLLM, admission: Admission, release: str) -> None:
    @routes.get("/ping", also_post=True)
    @routes.get("/health")
    async def health() -> None:
        """200 while the engine runs, and then 503."""
        await llm.check_health()

    @routes.get("/load", shapes.Load)
    async def load() -> Json:
        """How many requests are open."""
        return {"server_load": admission.requests}

    @routes.get("/metrics", str)
    async def metrics() -> Response:
        """The engine's Prometheus metrics."""
        text = prometheus_client.generate_latest(llm.registry)
        return Response(text, media_type=METRICS_TYPE)

    @routes.get("/version", shapes.Version)
    async def version() -> Json:
        """The release of asyncllm."""
        return {"version": release}


def _find_model(llm: AsyncLLM, asked: str | None) -> tuple[str, LoRARequest | None]:
    names = llm.served_model_names
    if not asked or asked in names:
        return asked or names[0], None
    if adapter := llm.loras.get(asked):
        return asked, adapter
    others = " and the adapters in /v1/models" if llm.loras else ""
    raise HTTPException(404, f"The model {reprlib.repr(asked)} does not exist; this server has {names}{others}")


def _version() -> str:
    try:
        return importlib.metadata.version("asyncllm")
    except importlib.metadata.PackageNotFoundError:  # run from a checkout that is not installed
        return "unknown"


async def _handle_error(request: Request, error: Exception) -> Response:
    return error_response(error)
