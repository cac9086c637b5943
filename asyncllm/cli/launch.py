"""Starts the engine and the server that the flags of `asyncllm serve` describe."""

import asyncio
import gc
import importlib.util
import ipaddress
import json
import logging
import socket
import ssl
from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import uvloop

from asyncllm.cli.engine_flags import engine_args
from asyncllm.cli.listener import bind, listen, tls_context
from asyncllm.config.engine_args import AsyncEngineArgs, check_limits, check_parsers
from asyncllm.replicas.cluster import connect
from asyncllm.replicas.fleet import Fleet
from asyncllm.types.errors import StartupError

if TYPE_CHECKING:
    from fastapi import FastAPI

logger = logging.getLogger(__name__)

Flags = Mapping[str, Any]

_APP_FLAGS = (
    "allow_lora_updates",
    "max_num_queued_reqs",
    "request_memory_bytes",
    "enable_log_requests",
    "tool_call_parser",
    "reasoning_parser",
)


def launch(flags: Flags) -> None:
    check_parsers(flags["tool_call_parser"], flags["reasoning_parser"])
    check_limits(flags["max_num_queued_reqs"], flags["request_memory_bytes"], flags["allowed_hosts"])
    cors = _cors_options(flags)
    tls = tls_context(flags["ssl_certfile"], flags["ssl_keyfile"], flags["ssl_ca_certs"], flags["ssl_cert_reqs"])
    args, fleet = engine_args(flags), _fleet(flags)
    with bind(flags["host"], flags["port"]) as listener:
        if fleet is None:
            uvloop.run(_serve(args, flags, listener, tls, cors))
        else:
            _serve_replicas(fleet, args, flags, listener, tls, cors)


async def _serve(
    args: AsyncEngineArgs, flags: Flags, listener: socket.socket, tls: ssl.SSLContext | None, cors: Flags
) -> None:
    # Importing makes a few hundred thousand objects that live for ever. Collecting among them slows the start,
    # and later would stall every stream.
    gc.disable()
    from asyncllm.llm import AsyncLLM
    from asyncllm.server import create_app
    from asyncllm.server.admin.stats import log_stats
    from asyncllm.server.run import run_server

    gc.freeze()
    gc.enable()
    async with AsyncLLM.from_engine_args(args) as llm:
        app = create_app(llm, **_app_options(flags), allowed_hosts=_allowed_hosts(flags, listener))
        _open(app, llm.served_model_names[0], listener, tls, cors)
        stats = None if args.disable_log_stats else asyncio.create_task(log_stats(llm))
        try:
            await run_server(app, llm, listener, tls, flags["shutdown_timeout"])
        finally:
            if stats:
                stats.cancel()


def _serve_replicas(
    fleet: Fleet, args: AsyncEngineArgs, flags: Flags, listener: socket.socket, tls: ssl.SSLContext | None, cors: Flags
) -> None:
    args.check()
    if all(url.startswith("mem:") for url in args.kv_stores):
        logger.warning("The replicas share no KV: give them a --kv-store that all can reach")
    # Named for its address, so that a restart replaces what a killed server left on a cluster.
    name = f"asyncllm-{socket.gethostname()}-{listener.getsockname()[1]}"
    with connect(fleet) as nodes:
        from asyncllm.replicas.deployment import deploy
        from asyncllm.replicas.front import Front
        from asyncllm.server.run import run_server

        options = _app_options(flags) | {"allowed_hosts": ["*"]}  # the front checks them
        with deploy(name, fleet, fleet.share(nodes, args.device), args, options) as handle:
            front = Front(handle, flags["api_key"], _allowed_hosts(flags, listener), flags["request_memory_bytes"])
            _open(front.app, args.served_model_names[0], listener, tls, cors)
            uvloop.run(run_server(front.app, front, listener, tls, flags["shutdown_timeout"]))


def _open(app: "FastAPI", model: str, listener: socket.socket, tls: ssl.SSLContext | None, cors: Flags) -> None:
    from starlette.middleware.cors import CORSMiddleware

    if cors["allow_origins"]:  # outermost, as a browser's preflight brings no key
        app.add_middleware(CORSMiddleware, **cors, expose_headers=["X-Request-Id", "Retry-After"])
    gc.freeze()  # all that starting has made
    logger.info("Serving %s at %s://%s", model, "https" if tls else "http", listen(listener))


def _app_options(flags: Flags) -> dict[str, Any]:
    return {"api_keys": flags["api_key"]} | {name: flags[name] for name in _APP_FLAGS}


def _allowed_hosts(flags: Flags, listener: socket.socket) -> list[str]:
    """Only a server that has no key, and that no other machine can reach, refuses strange names by default."""
    is_guarded = not flags["api_key"] and ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    return [flags["host"], *(flags["allowed_hosts"] or (() if is_guarded else ["*"]))]


def _fleet(flags: Flags) -> Fleet | None:
    if flags["replicas"] is None:
        for field in fields(Fleet):
            if flags[field.name] not in (None, field.default):
                raise StartupError(f"--{field.name.replace('_', '-')} needs --replicas")
        return None
    if flags["allow_lora_updates"]:
        raise StartupError("--allow-lora-updates would change only one of the --replicas: use --lora-modules")
    if flags["device"].startswith("cuda:"):
        raise StartupError("Ray gives each of the --replicas its GPU: use --device cuda, and CUDA_VISIBLE_DEVICES")
    fleet = Fleet(**{field.name: flags[field.name] for field in fields(Fleet)})
    if importlib.util.find_spec("ray") is None:
        raise StartupError(
            "--replicas needs Ray Serve: install asyncllm with its ray extra, as in pip install '.[ray]'"
        )
    return fleet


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
