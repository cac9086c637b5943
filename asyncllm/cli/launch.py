"""Starts the engine, or the replicas, and the HTTP server that a `ServePlan` describes."""

import gc
import logging
import os
import socket
from typing import TYPE_CHECKING

import uvloop

from asyncllm.cli.listener import bind, listen
from asyncllm.cli.serve_plan import ServePlan
from asyncllm.connectors.registry import display_name
from asyncllm.replicas.cluster import connect
from asyncllm.replicas.fleet import Fleet

if TYPE_CHECKING:
    from fastapi import FastAPI

logger = logging.getLogger(__name__)


def launch(plan: ServePlan) -> None:
    with bind(plan.host, plan.port) as listener:
        logger.info("Starting %s", plan.engine.model)  # the imports that follow take seconds
        if plan.ray_address:
            os.environ["RAY_ADDRESS"] = plan.ray_address  # where the engine looks for its ranks' cluster
        if plan.fleet is None:
            uvloop.run(_serve(plan, listener))
        else:
            _serve_replicas(plan, plan.fleet, listener)


async def _serve(plan: ServePlan, listener: socket.socket) -> None:
    # These imports make a few hundred thousand objects that are never freed. The garbage collector is kept from
    # scanning them, which would slow the start and would later stall every stream.
    gc.disable()
    from asyncllm.llm import AsyncLLM
    from asyncllm.server import create_app
    from asyncllm.server.reporting import reporting
    from asyncllm.server.run import run_server

    gc.freeze()
    gc.enable()
    async with AsyncLLM.from_engine_args(plan.engine) as llm:
        app = create_app(llm, **plan.app_options(plan.allowed_hosts(listener.getsockname()[0])))
        with reporting(app, llm, plan.traces, with_stats=not plan.engine.disable_log_stats):
            _start_listening(app, plan, listener)
            await run_server(app, llm, listener, plan.tls, plan.shutdown_timeout, proxy=plan.proxy)


def _serve_replicas(plan: ServePlan, fleet: Fleet, listener: socket.socket) -> None:
    args, (address, port) = plan.engine, listener.getsockname()[:2]
    args.check()
    sizes = [1]
    if args.tensor_parallel_size > 1:
        from asyncllm.replicas.rank_counts import check_rank_count

        sizes = check_rank_count(args)
    if all(url.startswith("mem:") for url in args.kv_stores):
        logger.warning("The replicas share no KV: give them a --kv-store that all can reach")
    # The Ray application is named for this address, so that a restart replaces what a killed server left on a cluster.
    name = f"asyncllm-{socket.gethostname()}-{port}"
    with connect(fleet) as nodes:
        from asyncllm.replicas.deployment import deploy
        from asyncllm.replicas.front import FrontProxy
        from asyncllm.replicas.shared_turns import share_turns
        from asyncllm.server.run import run_server

        options = plan.app_options(allowed_hosts=["*"])  # the front proxy has already checked the Host header
        share = fleet.resources_per_actor(nodes, args.device, sizes)
        with (
            share_turns(plan.server.response_store_bytes) as turns,
            deploy(name, fleet, share, args, options | {"response_store": turns}, plan.logs, plan.traces) as handle,
        ):
            stores, hosts = [display_name(url) for url in args.kv_stores], plan.allowed_hosts(address)
            front = FrontProxy(handle, turns, stores, plan.api_keys, hosts, plan.server.request_memory_bytes)
            _start_listening(front.app, plan, listener)
            uvloop.run(run_server(front.app, front, listener, plan.tls, plan.shutdown_timeout, proxy=plan.proxy))


def _start_listening(app: "FastAPI", plan: ServePlan, listener: socket.socket) -> None:
    from starlette.middleware import Middleware
    from starlette.middleware.cors import CORSMiddleware

    # CORS runs second: after the middleware that logs refusals, and before the key is checked, since a browser's
    # preflight request carries no key.
    if plan.cors["allow_origins"]:
        cors = Middleware(CORSMiddleware, **plan.cors, expose_headers=["X-Request-Id", "Retry-After"])
        app.user_middleware.insert(1, cors)
    gc.freeze()  # what the start has made also lives as long as the process
    model, scheme = plan.engine.served_model_names[0], "https" if plan.tls else "http"
    logger.info("Serving %s at %s://%s%s", model, scheme, listen(listener), plan.proxy.prefix)
