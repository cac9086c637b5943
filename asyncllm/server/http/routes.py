"""How a function becomes a route: its body is read, its result is written, and it ends if its client leaves."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, NamedTuple

import anyio
from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from asyncllm.server.http.body import Body, read_body
from asyncllm.server.http.budget import current_charge
from asyncllm.server.http.errors import error_response
from asyncllm.server.http.json_writer import in_chunks, json_pieces
from asyncllm.server.http.trace import current_trace
from asyncllm.server.openai.requests import ModelRequest

CLIENT_LEFT = 499  # nginx's status for it
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# JSON, plain text, a response, or None from a route that has sent its own.
Result = dict[str, Any] | str | Response | None
Getter = Callable[[], Awaitable[Result]]
Poster = Callable[[Body, Send], Awaitable[Result]]


class Operation(NamedTuple):
    """What OpenAPI is told."""

    method: str
    path: str
    summary: str
    takes: type | None
    gives: type | None
    streams: type | None = None


class Routes:
    """Decorators. A route's docstring is its summary at /docs."""

    def __init__(self, app: FastAPI) -> None:
        self.operations: list[Operation] = []
        self._app = app

    def get(self, path: str, gives: type | None = None, *, also_post: bool = False) -> Callable[[Getter], Getter]:
        def add(route: Getter) -> Getter:
            async def endpoint(_: Request) -> Response:
                return await _written(await route()) or Response()

            self._app.add_route(path, endpoint, ["GET", "POST"] if also_post else ["GET"])
            self.operations.append(Operation("GET", path, route.__doc__ or "", None, gives))
            return route

        return add

    def post(
        self, path: str, takes: type[Body], gives: type, streams: type | None = None
    ) -> Callable[[Poster[Body]], None]:
        def add(route: Poster[Body]) -> None:
            async def endpoint(request: Request) -> Response:
                body, own_names = await read_body(request, takes), {}
                if isinstance(body, ModelRequest):
                    trace, own_names = current_trace.get(), body.own_names()
                    trace.id = body.request_id = body.request_id or trace.id
                return _WhileConnected(lambda send: route(body, send), own_names)

            self._app.add_route(path, endpoint, ["POST"])
            self.operations.append(Operation("POST", path, route.__doc__ or "", takes, gives, streams))

        return add


class _WhileConnected(Response):
    """Does its work as it is sent, so that whatever the work opens is closed however the response ends."""

    def __init__(self, work: Callable[[Send], Awaitable[Result]], own_names: dict[str, str]) -> None:
        self._work = work
        self._own_names = own_names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(cancel_on_disconnect, receive, group.cancel_scope)
            try:
                whole = await _written(await self._work(send))
                current_charge.get().has_ended_well = True
            except Exception as error:
                whole = error_response(error, self._own_names)
            if whole is not None:
                await whole(scope, receive, send)
            group.cancel_scope.cancel()
        if current_trace.get().status is None:  # nobody reads it, but an outer app's middleware expects a response
            await Response(status_code=CLIENT_LEFT)(scope, receive, send)


class _Chunked(Response):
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


async def _written(result: Result) -> Response | None:
    """Large JSON is sent in chunks, each made when the client has room for it."""
    if isinstance(result, dict):
        chunks = in_chunks(json_pieces(result))
        first, more = await anext(chunks)
        if more:
            return _Chunked(first, chunks)
        await chunks.aclose()
        return Response(first, media_type="application/json")
    return PlainTextResponse(result) if isinstance(result, str) else result


async def cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
