"""The HTTP endpoint in front of all the replicas.

It replaces Ray's own HTTP proxy, for two reasons. That proxy picks a replica before it has read the prompt, so it can't
route by prefix. And when a replica dies, it can only cut the stream, whereas this one ends it with an error event.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

import anyio
import prometheus_client
from fastapi import FastAPI
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from asyncllm.replicas.replica import ForwardedRequest
from asyncllm.replicas.reset import FleetReset
from asyncllm.replicas.routing import RoutingFields
from asyncllm.replicas.shared_turns import SharedTurnStore
from asyncllm.server.admin.cache import add_cache_routes
from asyncllm.server.http.admission import unavailable
from asyncllm.server.http.auth import KeyCheck
from asyncllm.server.http.body import receive_body
from asyncllm.server.http.budget import Charging, MemoryBudget, current_charge
from asyncllm.server.http.error_shapes import error_shape, route_path
from asyncllm.server.http.errors import ErrorResponse, add_error_handlers, describe_failure
from asyncllm.server.http.hosts import HostCheck
from asyncllm.server.http.limits import DEFAULT_LIMITS
from asyncllm.server.http.response_writer import event_pieces
from asyncllm.server.http.routes import METRICS_TYPE, Routes, cancel_on_disconnect
from asyncllm.server.http.trace import Tracing, current_trace

POLL_SECONDS = 5  # how long /health and /metrics wait for the replicas
BODY_COPIES = 3  # of a request's body in memory: ours, and those that Ray makes to send it

_SCOPE_KEYS = (
    "type",
    "http_version",
    "method",
    "scheme",
    "root_path",
    "path",
    "query_string",
    "headers",
    "client",
    "server",
)
_EVENTS = b"text/event-stream"


class FrontProxy:
    """Answers for the whole fleet at /health, /ping, /load, /metrics and /reset_prefix_cache, and relays the rest."""

    def __init__(
        self,
        handle: DeploymentHandle[Any],
        turns: SharedTurnStore,
        store_names: Sequence[str],
        api_keys: Sequence[str],
        hosts: Sequence[str],
        request_memory_bytes: int,
    ) -> None:
        self._handle = handle
        self._turns = turns
        self._respond: Any = handle.options(method_name="respond", stream=True)
        self._open: set[anyio.CancelScope] = set()
        self.app = FastAPI(openapi_url=None, redirect_slashes=False)
        self.app.add_route("/health", self._health)
        self.app.add_route("/ping", self._health, ["GET", "POST"])
        self.app.add_route("/load", self._load)
        self.app.add_route("/metrics", self._metrics)
        add_cache_routes(Routes(self.app, DEFAULT_LIMITS), FleetReset(handle, store_names))
        add_error_handlers(self.app)
        self.app.router.default = self._forward
        self.app.add_middleware(Charging, budget=MemoryBudget(request_memory_bytes))
        # The replicas check keys too. This check keeps a stranger's prompt out of Ray and its router's memory.
        if api_keys:
            self.app.add_middleware(KeyCheck, keys=api_keys)
        self.app.add_middleware(HostCheck, names=hosts)
        self.app.add_middleware(Tracing, log_requests=False)

    async def aclose(self) -> None:
        """Ends the open requests, each with an error."""
        for request in self._open:
            request.cancel()

    async def _health(self, _: Request) -> Response:
        with anyio.move_on_after(POLL_SECONDS):
            while True:
                check: Any = self._handle.check_health.remote()
                try:
                    await check
                    return Response()
                except (RayError, RayServeException):
                    await anyio.sleep(0.05)  # then ask again, which may reach another replica
                except asyncio.CancelledError:
                    check.cancel()
                    raise
        return ErrorResponse(unavailable("No replica is healthy"))

    async def _load(self, _: Request) -> Response:
        return JSONResponse({"server_load": len(self._open)})

    async def _metrics(self, _: Request) -> Response:
        try:
            asked = self._handle.broadcast("metrics")
            results = await asked.results_async(timeout_s=POLL_SECONDS, return_exceptions=True)
        except (TimeoutError, RayServeException):
            return ErrorResponse(unavailable(f"The replicas did not all report within {POLL_SECONDS} seconds"))
        merged = _MergedMetrics([result for result in results if not isinstance(result, BaseException)])
        text = await asyncio.to_thread(prometheus_client.generate_latest, merged)
        return Response(text, media_type=METRICS_TYPE)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await receive_body(Request(scope, receive))
            charge = current_charge.get()
            charge.resize(charge.body_size + BODY_COPIES * len(body))
            charge.end_receiving()
            route = await self._route(body)
        except HTTPException as refusal:
            return await ErrorResponse(refusal)(scope, receive, send)
        forwarded = ForwardedRequest({key: scope[key] for key in _SCOPE_KEYS}, body, route)
        async with anyio.create_task_group() as group:
            group.start_soon(cancel_on_disconnect, receive, group.cancel_scope)
            await self._relay(forwarded, receive, send)
            charge.has_ended_well = True
            group.cancel_scope.cancel()

    async def _route(self, body: bytes) -> str:
        """A request that continues a response has little of its prompt in its body, so it takes that one's route."""
        fields = RoutingFields.read(body)
        earlier = await self._turns.route(fields.previous_response_id) if fields.previous_response_id else None
        return earlier or fields.text()

    async def _relay(self, forwarded: ForwardedRequest, receive: Receive, send: Send) -> None:
        cause, streaming, has_begun = "The server was shut down", False, False
        with anyio.CancelScope() as request:
            self._open.add(request)
            try:
                async with aclosing(self._messages(forwarded)) as messages:
                    # Unless this is a stream, the status line is held back until the body arrives. A replica that
                    # fails in between can then still be reported as a 503.
                    held = []
                    async for message in messages:
                        if message["type"] == "http.response.start":
                            message = _adopt_request_id(message)
                            streaming = dict(message["headers"]).get(b"content-type", b"").startswith(_EVENTS)
                        held.append(message)
                        if streaming or message["type"] == "http.response.body":
                            has_begun = True
                            while held:
                                await send(held.pop(0))
                        if _is_last(message):
                            return
            except BackPressureError:
                cause = "The queue is full, and no replica is taking requests"
            except (RayError, RayServeException):
                cause = "The replica that had this request has failed; send it again"
            finally:
                self._open.remove(request)
        if streaming:
            last = error_shape(route_path(forwarded.scope)).last_events(describe_failure(unavailable(cause)))
            await send({"type": "http.response.body", "body": b"".join(event_pieces(last))})
        elif not has_begun:  # once half a body is sent, only cutting the connection can tell the client
            await ErrorResponse(unavailable(cause))(forwarded.scope, receive, send)

    async def _messages(self, forwarded: ForwardedRequest) -> AsyncGenerator[Message, None]:
        response = self._respond.remote(forwarded)
        ended = False
        try:
            async for message in response:
                ended = _is_last(message)
                yield message
        finally:
            if not ended:
                response.cancel()


class _MergedMetrics:
    """The replicas' metrics as one collector: a scrape may list each metric family only once."""

    def __init__(self, reports: list[list[prometheus_client.Metric]]) -> None:
        self._reports = reports

    def collect(self) -> list[prometheus_client.Metric]:
        families: dict[str, prometheus_client.Metric] = {}
        for report in self._reports:
            for family in report:
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        return list(families.values())


def _is_last(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")


def _adopt_request_id(start: Message) -> Message:
    """Makes the replica's request id ours, so that the client gets one id, and it is the one in the replica's log."""
    current_trace.get().id = dict(start["headers"]).get(b"x-request-id", b"").decode() or current_trace.get().id
    return {**start, "headers": [header for header in start["headers"] if header[0] != b"x-request-id"]}
