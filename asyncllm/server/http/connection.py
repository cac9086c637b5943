"""Adds deadlines and limits to uvicorn's connections, which would wait for ever for a client that has stalled."""

import asyncio
import logging
import resource
import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from asyncllm.server.http.admission import unavailable
from asyncllm.server.http.errors import ErrorResponse
from asyncllm.server.http.limits import HttpLimits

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
        super().data_received(data)
        if self._unparsed_bytes and not self.transport.is_closing():
            if self._unparsed_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The headers are over the limit of {MAX_HEAD_BYTES} bytes")
            elif self._head_deadline:
                self._limiter.mark_waiting(self, self._unparsed_bytes)

    # The parser calls the `on_` methods, and answers an exception from one with a 400.

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes += len(name) + len(value)
        if self._header_bytes + len(self.url) > MAX_HEAD_BYTES or len(self.headers) >= MAX_HEADERS:
            raise ValueError("too many headers")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError("too many pipelined requests")
        _cancel(self._head_deadline)
        self._head_deadline, self._unparsed_bytes = None, 0
        self.app = self.config.loaded_app
        if self.url not in PROBES and not self._limiter.admit(self):
            self.app = ErrorResponse(unavailable("The server has all the connections that `ulimit -n` allows"))
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed_bytes = 0
        if not self._head_deadline:  # a deadline means that the response ended early, and the next head is awaited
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

    def _expect_head(self) -> None:
        self._head_deadline = self.loop.call_later(self._limits.head_seconds, self.transport.close)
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
