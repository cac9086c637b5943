"""Builds the ASGI app from the routes and the middleware."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI

from asyncllm.chat.encoder import ChatEncoder
from asyncllm.chat.planner import ChatPlanner
from asyncllm.chat.template_defaults import read_defaults
from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.tools.parser_names import check_parsers
from asyncllm.chat.turn_store import MemoryTurnStore, TurnStore
from asyncllm.config.server_settings import ServerSettings
from asyncllm.config.version import installed_version
from asyncllm.llm import AsyncLLM
from asyncllm.server.admin.adapters import add_adapter_routes
from asyncllm.server.admin.cache import add_cache_routes
from asyncllm.server.admin.status import add_status_routes
from asyncllm.server.admin.tokenize import add_tokenizer_routes
from asyncllm.server.anthropic.routes import add_anthropic_routes
from asyncllm.server.api.chats import ChatService
from asyncllm.server.http.admission import Admission
from asyncllm.server.http.auth import KeyCheck
from asyncllm.server.http.budget import Charging, MemoryBudget
from asyncllm.server.http.errors import add_error_handlers
from asyncllm.server.http.generation import GenerationRunner
from asyncllm.server.http.hosts import HostCheck
from asyncllm.server.http.limits import DEFAULT_LIMITS, HttpLimits
from asyncllm.server.http.routes import Routes
from asyncllm.server.http.trace import Tracing
from asyncllm.server.openai.routes import add_openai_routes
from asyncllm.server.openapi import add_docs
from asyncllm.server.page import add_page
from asyncllm.server.responses.routes import add_responses_routes
from asyncllm.server.scoring.routes import add_scoring_routes
from asyncllm.text.prompt_encoder import PromptEncoder
from asyncllm.types.errors import StartupError


def create_app(
    llm: AsyncLLM,
    *,
    api_keys: Sequence[str] = (),
    allowed_hosts: Sequence[str] | None = None,
    allow_lora_updates: bool = False,
    max_num_queued_reqs: int = ServerSettings.max_num_queued_reqs,
    request_memory_bytes: int = ServerSettings.request_memory_bytes,
    response_store_bytes: int = ServerSettings.response_store_bytes,
    response_store: TurnStore | None = None,
    enable_log_requests: bool = False,
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
    default_chat_template_kwargs: Mapping[str, Any] | str | None = None,
    disable_fastapi_docs: bool = False,
) -> FastAPI:
    """An ASGI app that serves `llm`, on the loop that `llm` runs on. The caller still owns `llm`, and closes it.

    The options are the flags of `asyncllm serve`. With `api_keys`, every route that computes or changes anything needs
    one, and so does any route that is added to the app later. Without them, a request that comes in
    on loopback must be for localhost, an address, or one of `allowed_hosts`.
    `response_store` takes the place of the app's own, for apps that must continue each other's responses.
    """
    if isinstance(api_keys, str) or not all(key and key.strip() for key in api_keys):
        raise StartupError("api_keys must be a list of keys, none of them empty")
    ServerSettings(  # made only to validate these
        max_num_queued_reqs=max_num_queued_reqs,
        request_memory_bytes=request_memory_bytes,
        response_store_bytes=response_store_bytes,
        allowed_hosts=allowed_hosts,
        default_chat_template_kwargs=default_chat_template_kwargs,
    )
    check_parsers(tool_call_parser, reasoning_parser)
    chat_format = ChatFormat(llm.tokenizer, tool_call_parser, reasoning_parser)
    admission, budget = Admission(max_num_queued_reqs), MemoryBudget(request_memory_bytes)
    turns = response_store or MemoryTurnStore(response_store_bytes)
    app = build_app(
        llm,
        chat_format,
        admission,
        budget,
        DEFAULT_LIMITS,
        turns,
        allow_lora_updates,
        bool(api_keys),
        template_defaults=read_defaults(default_chat_template_kwargs),
        with_docs=not disable_fastapi_docs,
    )
    # A request passes through the middleware in the reverse of this order.
    if api_keys:
        app.add_middleware(KeyCheck, keys=api_keys)
    if allowed_hosts is not None or not api_keys:
        app.add_middleware(HostCheck, names=allowed_hosts)
    app.add_middleware(Tracing, log_requests=enable_log_requests)
    return app


def build_app(
    llm: AsyncLLM,
    chat_format: ChatFormat,
    admission: Admission,
    budget: MemoryBudget,
    limits: HttpLimits,
    turns: TurnStore,
    allow_lora_updates: bool = False,
    with_keys: bool = False,
    *,
    template_defaults: Mapping[str, Any] | None = None,
    with_docs: bool = True,
) -> FastAPI:
    """Wires the routes. Tests call it with their own budget and limits. The caller must add `Tracing`."""
    app = FastAPI(title="asyncllm", version=installed_version(), openapi_url=None)
    app.state.chat_format = chat_format
    routes = Routes(app, limits)
    planner = ChatPlanner(ChatEncoder(PromptEncoder(llm.tokenizer, llm.max_model_len), chat_format))
    chats = ChatService(llm, planner, GenerationRunner(llm, limits.chunk_bytes), template_defaults or {})
    add_openai_routes(routes, chats, admission)
    add_responses_routes(routes, chats, admission, turns)
    add_anthropic_routes(routes, chats, admission)
    add_scoring_routes(routes, llm, admission)
    add_tokenizer_routes(routes, chats, admission)
    if allow_lora_updates:
        add_adapter_routes(routes, llm)
    add_cache_routes(routes, llm)
    add_status_routes(routes, llm, admission, app.version)
    if with_docs:
        add_docs(app, routes.operations, llm.served_model_names[0], with_keys=with_keys)
    add_page(app)
    add_error_handlers(app)
    app.add_middleware(Charging, budget=budget)
    return app
