"""One engine and its app, in a process that Ray Serve supervises."""

import asyncio
import gc
import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import anyio
import ray
from prometheus_client import Metric
from ray import serve
from ray.serve._private import replica as ray_replica
from starlette.types import Message, Scope

from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.config.log_settings import LogSettings
from asyncllm.config.logs import start_server_logging
from asyncllm.config.trace_settings import TraceSettings
from asyncllm.llm import AsyncLLM
from asyncllm.ops.host import usable_cores
from asyncllm.ranks.ray_group import bundles_on_this_node
from asyncllm.replicas.fleet import memory_shares_on_node
from asyncllm.replicas.shared_turns import current_route
from asyncllm.server import create_app
from asyncllm.server.reporting import reporting
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.outputs import CacheReset

logger = logging.getLogger(__name__)

CLOSE_SECONDS = 15  # well over what the stores get for their flush


@dataclass
class ForwardedRequest:
    """An HTTP request on its way to a replica. Ray's prefix router looks for an attribute named `prompt`."""

    scope: Scope
    body: bytes
    prompt: str


class Replica:
    """Ray constructs this, and calls its methods, on one event loop that is already running."""

    def __init__(
        self,
        args: AsyncEngineArgs,
        app_options: Mapping[str, Any],
        logs: LogSettings,
        traces: TraceSettings,
        threads: int,
        max_replicas: int,
    ) -> None:
        self._id = serve.get_replica_context().replica_id.unique_id
        start_server_logging(logs, replica=self._id)
        _listen_on_the_nodes_address()
        engines = memory_shares_on_node(usable_cores(), threads, bundles_on_this_node(), max_replicas)
        os.environ["ASYNCLLM_NUM_ENGINES"] = str(engines)
        os.environ["ASYNCLLM_NUM_THREADS"] = str(threads)
        # With one seed for all, every replica would draw the same samples. The command has already applied
        # kv_transfer_config, and with None in its place the engine would warn that LMCache's variables have no effect.
        self._llm = AsyncLLM.from_engine_args(replace(args, seed=None, kv_transfer_config={}))
        self._app = create_app(self._llm, **app_options)
        self._reporting = ExitStack()
        self._reporting.enter_context(reporting(self._app, self._llm, traces, with_stats=not args.disable_log_stats))
        gc.freeze()
        logger.info("Replica %s is process %d, on %d cores", self._id, os.getpid(), usable_cores())

    async def respond(self, request: ForwardedRequest) -> AsyncIterator[Message]:
        """Runs a request through the app, and yields the ASGI messages. Cancelling this aborts the request."""
        # The channel has no buffer, so tokens that arrive while Ray is sending one message are merged into the next.
        sender, messages = anyio.create_memory_object_stream[Message]()
        unread = [{"type": "http.request", "body": request.body}]
        left = asyncio.Event()

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await left.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-replica", self._id.encode())]
            else:
                message["body"] = bytes(message.get("body", b""))  # Ray can't pickle a memoryview
            with suppress(anyio.BrokenResourceError):  # the client has left
                await sender.send(message)

        async def run() -> None:
            current_route.set(request.prompt)
            with sender:
                await self._app(request.scope, receive, send)

        running = asyncio.create_task(run())
        try:
            async for message in messages:
                yield message
            await running
        finally:
            left.set()
            messages.close()

    async def metrics(self) -> list[Metric]:
        families = list(self._llm.registry.collect())
        for family in families:
            family.samples = [each._replace(labels=each.labels | {"replica": self._id}) for each in family.samples]
        return families

    async def reset(
        self, running_requests: bool, connector: bool, salt: str | None
    ) -> CacheReset | VLLMValidationError:
        """A refusal is returned, since Ray would log one that is raised, and its message may quote the salt."""
        try:
            return await self._llm.reset_prefix_cache(running_requests, connector, cache_salt=salt)
        except VLLMValidationError as refusal:
            return refusal

    async def check_health(self) -> None:
        """Ray replaces a replica that keeps failing this."""
        await self._llm.check_health()

    async def close(self) -> None:
        with self._reporting:
            await self._llm.aclose()

    async def __del__(self) -> None:
        """Ray awaits this once the replica has drained, even if it failed to start, and then kills the process."""
        if hasattr(self, "_reporting"):
            # A step may be waiting for a rank whose machine has vanished. The replacement needs our devices.
            with anyio.move_on_after(CLOSE_SECONDS):
                await self.close()


def _listen_on_the_nodes_address() -> None:
    """Patches Ray to open this replica's gRPC port on the node's address. It would open it on every interface."""
    add_port = vars(ray_replica)["add_port_to_grpc_server"]
    host = ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    vars(ray_replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, address)
