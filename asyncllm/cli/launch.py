"""Starts the engine and the server that the flags of `asyncllm serve` describe."""

import asyncio
import gc
import json
import logging
import socket
import ssl
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import uvloop

from asyncllm.args import AsyncEngineArgs
from asyncllm.cli.listener import bind, listen, tls_context
from asyncllm.errors import StartupError

logger = logging.getLogger(__name__)

Flags = Mapping[str, Any]

_APP_FLAGS = (
    "allow_lora_updates",
    "max_num_queued_reqs",
    "enable_log_requests",
    "tool_call_parser",
    "reasoning_parser",
)


def launch(flags: Flags) -> None:
    if not all(flags["api_key"] or ()):
        raise StartupError("--api-key is empty: give a key, or leave the flag out")
    settings = {field.name: flags[field.name] for field in fields(AsyncEngineArgs)}
    settings |= {name: list(value) or None for name, value in settings.items() if isinstance(value, tuple | list)}
    cors = _cors_options(flags)
    tls = tls_context(flags["ssl_certfile"], flags["ssl_keyfile"], flags["ssl_ca_certs"], flags["ssl_cert_reqs"])
    with bind(flags["host"], flags["port"]) as listener:
        uvloop.run(_serve(AsyncEngineArgs(**settings), flags, listener, tls, cors))


async def _serve(
    args: AsyncEngineArgs, flags: Flags, listener: socket.socket, tls: ssl.SSLContext | None, cors: Flags
) -> None:
    # Importing makes a few hundred thousand objects that live for ever. Collecting among them slows the start,
    # and later would stall every stream.
    gc.disable()
    from starlette.middleware.cors import CORSMiddleware

    from asyncllm.async_llm import AsyncLLM
    from asyncllm.server import create_app
    from asyncllm.server.run import run_server
    from asyncllm.server.stats import log_stats

    gc.freeze()
    gc.enable()
    async with AsyncLLM.from_engine_args(args) as llm:
        app = create_app(llm, api_keys=flags["api_key"] or (), **{name: flags[name] for name in _APP_FLAGS})
        if cors["allow_origins"]:  # outermost, as a browser's preflight brings no key
            app.add_middleware(CORSMiddleware, **cors, expose_headers=["X-Request-Id", "Retry-After"])
        gc.freeze()  # the engine's objects too
        logger.info("Serving %s at %s://%s", llm.served_model_names[0], "https" if tls else "http", listen(listener))
        stats = None if args.disable_log_stats else asyncio.create_task(log_stats(llm))
        try:
            await run_server(app, llm, listener, tls, flags["shutdown_timeout"])
        finally:
            if stats:
                stats.cancel()


def _cors_options(flags: Flags) -> Flags:
    options = {"allow_credentials": flags["allow_credentials"]}
    for name in ("origins", "methods", "headers"):
        text = flags[f"allowed_{name}"]
        try:
            options[f"allow_{name}"] = values = json.loads(text)
        except ValueError:
            values = None
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise StartupError(f"""--allowed-{name} must be a JSON list of strings, as in '["*"]', got {text!r}""")
    return options
