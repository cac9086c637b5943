"""Makes a route of a function: reads its body, writes its result, and cancels it if its client disconnects."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from types import NoneType
from typing import NamedTuple, get_args, get_type_hints

import anyio
from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from asyncllm.server.http.body import Body, RequestBody, read_body
from asyncllm.server.http.budget import current_charge
from asyncllm.server.http.errors import ErrorResponse
from asyncllm.server.http.json_writer import in_chunks, json_pieces
from asyncllm.server.http.limits import HttpLimits
from asyncllm.server.http.trace import current_trace

CLIENT_LEFT = 499  # nginx's status for a client that disconnected before the response
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# A route returns JSON as a TypedDict, or plain text. None is an empty response to a GET; from a POST route, it means
# that the route has sent its own response.
Result = Mapping[str, object] | str | PlainTextResponse | None
PathRoute = Callable[..., Awaitable[Result]]  # it has no body, and takes the parameters in its path
PostRoute = Callable[[Body, Send], Awaitable[Result]]


class Operation(NamedTuple):
    """A route, as OpenAPI describes it."""

    method: str
    path: str
    summary: str
    body_type: type[RequestBody] | None
    response_type: type | None
    event_type: type | None = None


class Routes:
    """Decorators that add routes. OpenAPI shows a route's docstring, and the types that its annotations name."""

    def __init__(self, app: FastAPI, limits: HttpLimits) -> None:
        self.operations: list[Operation] = []
        self._app = app
        self._limits = limits

    def get(self, path: str, *, also_post: bool = False) -> Callable[[PathRoute], PathRoute]:
        return self._without_body(path, ["GET", "POST"] if also_post else ["GET"])

    def delete(self, path: str) -> Callable[[PathRoute], PathRoute]:
        return self._without_body(path, ["DELETE"])

    def _without_body(self, path: str, methods: list[str]) -> Callable[[PathRoute], PathRoute]:
        def add(route: PathRoute) -> PathRoute:
            async def endpoint(request: Request) -> Response:
                return await self._respond(route(**request.path_params)) or Response()

            self._app.add_route(path, endpoint, methods)
            self.operations.append(Operation(methods[0], path, route.__doc__ or "", None, _response_type(route)))
            return route

        return add

    def post(self, path: str, *, event_type: type | None = None) -> Callable[[PostRoute[Body]], None]:
        """The route's first parameter must be named `body`. `event_type` is the data of its events, if it streams."""

        def add(route: PostRoute[Body]) -> None:
            body_type: type[Body] = get_type_hints(route)["body"]

            async def endpoint(request: Request) -> Response:
                body = await read_body(request, body_type, self._limits.body_patience_seconds)
                trace = current_trace.get()
                trace.id = body.chosen_id() or trace.id
                return _WhileConnected(lambda send: self._respond(route(body, send)), body.parameter_aliases())

            self._app.add_route(path, endpoint, ["POST"])
            summary = route.__doc__ or ""
            self.operations.append(Operation("POST", path, summary, body_type, _response_type(route), event_type))

        return add

    async def _respond(self, running: Awaitable[Result]) -> Response | None:
        """Large JSON is sent in chunks, each made when the client has room for it."""
        result = await running
        if isinstance(result, Mapping):
            chunks = in_chunks(json_pieces(result), self._limits.chunk_bytes)
            first, more = await anext(chunks)
            if more:
                return _ChunkedJson(first, chunks)
            await chunks.aclose()
            return Response(first, media_type="application/json")
        return PlainTextResponse(result) if isinstance(result, str) else result


def _response_type(route: Callable[..., object]) -> type | None:
    returned = get_type_hints(route)["return"]
    kind = next((one for one in get_args(returned) or [returned] if one is not NoneType), None)
    return str if kind is PlainTextResponse else kind


class _WhileConnected(Response):
    """Runs a route while it is being sent, so that a disconnect cancels the route and closes what it has opened."""

    def __init__(self, work: Callable[[Send], Awaitable[Response | None]], parameter_aliases: dict[str, str]) -> None:
        self._work = work
        self._own_names = parameter_aliases

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(cancel_on_disconnect, receive, group.cancel_scope)
            try:
                response = await self._work(send)
                current_charge.get().has_ended_well = True
            except Exception as error:
                response = ErrorResponse(error, self._own_names)
            if response is not None:
                await response(scope, receive, send)
            group.cancel_scope.cancel()
        if current_trace.get().status is None:  # the client has left, but an outer app's middleware expects a response
            await Response(status_code=CLIENT_LEFT)(scope, receive, send)


class _ChunkedJson(Response):
    def __init__(self, first: bytes, rest: AsyncGenerator[tuple[bytes, bool], None]) -> None:
        self._first = first
        self._rest = rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest) as rest:
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": self._first, "more_body": True})
            async for chunk, more in rest:
                await send({"type": "http.response.body", "body": chunk, "more_body": more})


async def cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
