"""Adds deadlines and limits to uvicorn's connections, which would wait for ever for a client that has stalled.

They also decline upgrades, and take the root path off a request whose proxy has left it on.
"""

import asyncio
import logging
import resource
import time
from typing import Any

import httptools
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from asyncllm.server.http.admission import unavailable
from asyncllm.server.http.errors import ErrorResponse
from asyncllm.server.http.limits import HttpLimits
from asyncllm.server.http.refusals import RefusalLog
from asyncllm.server.http.trace import Tracing
from asyncllm.server.http.upgrade import asks_for_websocket, head_without_offer, no_websocket

logger = logging.getLogger(__name__)

MAX_HEAD_BYTES = 2**15  # a request's head is its first line and its headers
MAX_HEADERS = 128
MAX_PIPELINED = 16
MAX_AWAITED = 8192  # connections whose next request has not fully arrived
MAX_AWAITED_BYTES = 2**24  # in the incomplete heads of those connections together
SPARE_FILES = 96  # for stores, adapters and the libraries
SPARE_CONNECTIONS = 16  # kept for probes
PROBES = (b"/health", b"/ping", b"/load", b"/metrics")
WARNING_SECONDS = 60.0  # between warnings about dropped connections


class ConnectionLimiter:
    """Keeps a server within its limit on open files.

    It makes room by dropping the connection that has waited longest without completing a request, so silent clients
    can't lock out the others.
    """

    def __init__(self) -> None:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.most = 2**20 if files == resource.RLIM_INFINITY else max(files - SPARE_FILES, 2 * SPARE_CONNECTIONS)
        self.open: set[HttpConnection] = set()
        # The connections that are serving a request other than a probe, from its head to the end of its response.
        self._admitted: set[HttpConnection] = set()
        self._awaited: dict[HttpConnection, int] = {}  # the oldest first, with the bytes of its head so far
        self._awaited_bytes = 0
        self._warned_at = -WARNING_SECONDS
        self.refusals = RefusalLog()  # of the requests that never reach the app

    def mark_waiting(self, connection: "HttpConnection", head_bytes: int = 0) -> None:
        self._admitted.discard(connection)
        self._awaited_bytes += head_bytes - self._awaited.get(connection, 0)
        self._awaited[connection] = head_bytes
        while self._awaited and self._is_crowded():
            self._drop(next(iter(self._awaited)))

    def admit(self, connection: "HttpConnection") -> bool:
        """Lets a request begin, dropping a slow upload if need be. False if only the room kept for probes is left."""
        if connection not in self._admitted and len(self._admitted) >= self.most - SPARE_CONNECTIONS:
            if (uploading := next((one for one in self._awaited if one in self._admitted), None)) is None:
                return False
            self._drop(uploading)
        self._admitted.add(connection)
        return True

    def request_received(self, connection: "HttpConnection") -> None:
        self._awaited_bytes -= self._awaited.pop(connection, 0)

    def remove(self, connection: "HttpConnection") -> None:
        self.request_received(connection)
        self._admitted.discard(connection)
        self.open.discard(connection)

    def _is_crowded(self) -> bool:
        too_many = len(self.open) > self.most or len(self._awaited) > MAX_AWAITED
        return too_many or self._awaited_bytes > MAX_AWAITED_BYTES

    def _drop(self, connection: "HttpConnection") -> None:
        self.remove(connection)
        connection.transport.abort()
        if (now := time.monotonic()) > self._warned_at + WARNING_SECONDS:
            self._warned_at = now
            message = "Dropping connections that are idle or slow to send: %d are open, and `ulimit -n` has room for %d"
            logger.warning(message, len(self.open), self.most)


class _LimitError(Exception):
    """A request's head breaks a limit. The message is ours, so it may be logged."""


class HttpConnection(HttpToolsProtocol):
    """A connection that is closed if a request's head comes late, or if the client stops reading a response.

    That aborts its request, as any disconnect does.
    """

    def __init__(self, *arguments: Any, limiter: ConnectionLimiter, limits: HttpLimits, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._limiter = limiter
        self._limits = limits
        self._head_deadline: asyncio.TimerHandle | None = None
        self._stall_deadline: asyncio.TimerHandle | None = None
        self._unparsed_bytes = 0  # since the last head or piece of a body; the parser may be holding them all
        self._header_bytes = 0
        self._is_between_requests = False  # one has fully arrived, and no byte of the next
        self._wants_websocket = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._limiter.open.add(self)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._head_deadline)
        _cancel(self._stall_deadline)
        self._limiter.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unparsed_bytes += len(data)
        self._parse(data)
        if self._unparsed_bytes and not self.transport.is_closing():
            if self._unparsed_bytes > MAX_HEAD_BYTES:
                self._refuse_unparsed(f"The headers are over the limit of {MAX_HEAD_BYTES} bytes")
            elif self._head_deadline:
                self._limiter.mark_waiting(self, self._unparsed_bytes)

    def timeout_keep_alive_handler(self) -> None:
        """Does nothing. Uvicorn's timer would end for good at any byte, so `_expect_head` sets one of ours."""

    # The parser calls the `on_` methods, and answers an exception from one with a 400.

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        if self._is_between_requests:
            self._is_between_requests = False
            if self._head_deadline:
                self._expect_head()
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes += len(name) + len(value)
        if self._header_bytes + len(self.url) > MAX_HEAD_BYTES or len(self.headers) >= MAX_HEADERS:
            raise _LimitError(f"The headers are over the limit of {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} lines")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED:
            raise _LimitError(f"More than {MAX_PIPELINED} requests are pipelined")
        if self.parser.get_method() == b"CONNECT":  # the parser treats it as an upgrade that can't be declined
            raise _LimitError("This server is not a proxy")
        if self.parser.should_upgrade():  # the head is about to be parsed again
            return
        _cancel(self._head_deadline)
        self._head_deadline, self._unparsed_bytes = None, 0
        # Uvicorn puts the root path before each URL, which is right only if the proxy has taken it off.
        root, path = self.root_path.encode(), self.url.partition(b"?")[0]
        if path.startswith(root + b"/"):
            self.url = self.url.removeprefix(root)
        self.app = self._choose_app(lacks_slash=path == root)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._unparsed_bytes, self._is_between_requests = 0, True
        if self._head_deadline:  # the response ended before its request did
            self._expect_head()
        else:
            self._limiter.request_received(self)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        is_idle = not self.pipeline
        super().on_response_complete()
        if is_idle and not self.transport.is_closing():
            self._expect_head()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_for_a_stall()

    def resume_writing(self) -> None:
        _cancel(self._stall_deadline)
        super().resume_writing()

    def _parse(self, data: bytes) -> None:
        while data:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                method, version = self.parser.get_method(), self.parser.get_http_version()
                data = head_without_offer(method, self.url, version, self.headers) + data[offer.args[0] :]
                self._wants_websocket = asks_for_websocket(self.headers)
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets its own
            except httptools.HttpParserCallbackError as error:  # the error for a bad URL would quote it
                cause = error.__context__
                return self._refuse_unparsed(str(cause) if isinstance(cause, _LimitError) else "The URL is not valid")
            except httptools.HttpParserError as error:  # these messages are fixed texts of the parser's
                return self._refuse_unparsed(f"The request is not valid HTTP/1.1: {error}")

    def _choose_app(self, lacks_slash: bool) -> Any:
        if self.url not in PROBES and not self._limiter.admit(self):
            return self._refusal(unavailable("The server has all the connections that `ulimit -n` allows"))
        if self._wants_websocket:
            return self._refusal(no_websocket())
        # The page's links are relative, so they need the slash after the root path.
        return RedirectResponse(f"{self.root_path}/") if lacks_slash else self.config.loaded_app

    def _refusal(self, error: HTTPException) -> ASGIApp:
        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            await ErrorResponse(error)(scope, receive, send)  # made here, so that it is recorded in this trace

        return Tracing(respond, log_requests=False, refusals=self._limiter.refusals)

    def _refuse_unparsed(self, reason: str) -> None:
        if self._limiter.refusals.has_room():
            self._limiter.refusals.write(f"A connection got a 400 and was closed. {reason}", {"status": 400})
        self.send_400_response(reason)

    def _expect_head(self) -> None:
        _cancel(self._head_deadline)
        seconds = self.timeout_keep_alive if self._is_between_requests else self._limits.head_seconds
        self._head_deadline = self.loop.call_later(seconds, self.transport.close)
        self._limiter.mark_waiting(self)

    def _watch_for_a_stall(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._stall_deadline = self.loop.call_later(self._limits.stall_seconds, self._check_progress, unsent)

    def _check_progress(self, unsent: int) -> None:
        if self.transport.get_write_buffer_size() < unsent:
            self._watch_for_a_stall()
        else:
            self.transport.abort()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
