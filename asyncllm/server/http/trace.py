"""Gives each request an id, which appears in its response's header and in every log line about it."""

import logging
import string
import time
import uuid
from collections.abc import Awaitable
from contextvars import ContextVar
from dataclasses import dataclass
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

MAX_REQUEST_ID_LENGTH = 256


@dataclass(slots=True)
class Trace:
    id: str
    status: int | None = None  # None until the response begins
    note: str = ""  # ends the request's log line, so it must never hold a user's text

    def __str__(self) -> str:
        return _printable(self.id)


current_trace: ContextVar[Trace] = ContextVar("current_trace")


class Tracing:
    """Middleware. With `log_requests`, it logs each POST as it ends. Probes and scrapes are too many to log."""

    def __init__(self, app: ASGIApp, log_requests: bool) -> None:
        self._app = app
        self._log_requests = log_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        trace = Trace(Headers(scope=scope).get("x-request-id", "")[:MAX_REQUEST_ID_LENGTH] or uuid.uuid4().hex)

        # Every token passes through this, so it is a plain function, which saves a coroutine each time.
        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                trace.status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", str(trace).encode())]
            return send(message)

        began = time.monotonic()
        current_trace.set(trace)
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if self._log_requests and scope["method"] == "POST":
                path, seconds = _printable(scope["path"][:MAX_REQUEST_ID_LENGTH]), time.monotonic() - began
                logger.info("Request %s: POST %s %s in %.3f s%s", trace, path, trace.status or "-", seconds, trace.note)


def _printable(text: str) -> str:
    """Escapes `text` to one word of ASCII, which can neither break a header nor pose as a line of the log."""
    return quote(text, safe=string.punctuation)
