"""Calls the app's routes within this process, with no socket. Batch jobs and the C API get HTTP's answers by it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from starlette.types import Message

from asyncllm.llm import AsyncLLM
from asyncllm.server.app import create_app
from asyncllm.server.http.error_shapes import Failure
from asyncllm.server.http.trace import current_trace


class Reply(NamedTuple):
    body: bytes  # JSON; empty for a stream
    request_id: str
    failure: Failure | None  # also for a stream that has failed after it began


class LocalClient:
    def __init__(self, llm: AsyncLLM, **app_options: Any) -> None:
        """`app_options` are those of `create_app`."""
        app_options.update(allowed_hosts=["*"], disable_fastapi_docs=True)
        self._app = create_app(llm, **app_options)

    async def post(self, path: str, body: bytes, on_event: Callable[[bytes], None] = lambda event: None) -> Reply:
        """`on_event` gets the JSON of each event, if the route streams. Cancelling this aborts the request."""
        unread, received, is_stream = [{"type": "http.request", "body": body}], bytearray(), False

        async def receive() -> Message:
            return unread.pop() if unread else await asyncio.Future[Message]()  # this client never disconnects

        async def send(message: Message) -> None:
            nonlocal is_stream
            if message["type"] == "http.response.start":
                is_stream = dict(message["headers"]).get(b"content-type", b"").startswith(b"text/event-stream")
            received.extend(message.get("body", b""))
            if is_stream and b"\n" in message.get("body", b""):
                *lines, received[:] = bytes(received).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        on_event(line.removeprefix(b"data: "))

        headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
        with suppress(Exception):  # the app raises an unforeseen error again, after it has logged it and sent a 500
            await self._app(scope, receive, send)
        trace = current_trace.get()
        # Only a redirect, as for a path that ends in a slash, has another status and no failure.
        failure = trace.failure or (
            None if trace.status == 200 else Failure(trace.status or 500, f"{path!r:.80} is no route")
        )
        return Reply(bytes(received), trace.id, failure)
