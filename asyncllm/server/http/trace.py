"""Gives each request an id, which appears in its response's header and in every log line about it."""

import logging
import time
import uuid
from collections.abc import Awaitable
from contextvars import ContextVar
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asyncllm.server.http.error_shapes import Failure, route_path
from asyncllm.server.http.redaction import printable, redact_path
from asyncllm.server.http.refusals import RefusalLog, reason_for

logger = logging.getLogger(__name__)

MAX_REQUEST_ID_LENGTH = 256

# Starlette's CORS middleware writes its own 400, so no failure is recorded for it.
_REFUSED_PREFLIGHT = Failure(400, "CORS does not allow this origin, method or header")


@dataclass(slots=True)
class Trace:
    id: str
    status: int | None = None  # None until the response begins
    note: str = ""  # ends the request's log line, so it must never hold a user's text
    failure: Failure | None = None  # its message may hold a user's text

    def __str__(self) -> str:
        return printable(self.id)

    @property
    def log_fields(self) -> dict[str, object]:
        """The `extra` of a log line about this request."""
        return {"request_id": str(self)}


current_trace: ContextVar[Trace] = ContextVar("current_trace")


class Tracing:
    """Middleware. It logs each refusal, and with `log_requests` each POST. Probes and scrapes are too many to log."""

    def __init__(self, app: ASGIApp, log_requests: bool, refusals: RefusalLog | None = None) -> None:
        self._app = app
        self._log_requests = log_requests
        self._refusals = refusals or RefusalLog()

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

        # The path is read now, since a mounted router moves the root path.
        began, method, path = time.monotonic(), scope["method"], route_path(scope)
        current_trace.set(trace)
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if (method, trace.status) == ("OPTIONS", 400):
                trace.failure = trace.failure or _REFUSED_PREFLIGHT
            if self._log_requests and method == "POST":
                line, fields = _describe(trace, method, path, began)
                logger.info("%s", line, extra=fields)
            elif trace.failure and self._refusals.has_room():
                self._refusals.write(*_describe(trace, method, path, began))


def _describe(trace: Trace, method: str, path: str, began: float) -> tuple[str, dict[str, object]]:
    path, seconds = redact_path(path), round(time.monotonic() - began, 3)
    ending = f", {reason_for(trace.failure)}" if trace.failure else trace.note
    line = f"Request {trace}: {method} {path} {trace.status or '-'} in {seconds:.3f} s{ending}"
    return line, trace.log_fields | {"method": method, "path": path, "status": trace.status, "seconds": seconds}
