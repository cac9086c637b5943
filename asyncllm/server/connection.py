"""Uvicorn's HTTP connection, which by itself would wait for ever for a client that has stopped reading."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STALL_SECONDS = 60.0


class Connection(HttpToolsProtocol):
    """Cut off if its buffers are full and nothing leaves them. That ends its request, as any disconnect does."""

    _deadline: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        self._stop_watching()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_watching()
        super().connection_lost(exc)

    def _watch(self) -> None:
        self._deadline = self.loop.call_later(STALL_SECONDS, self._check, self.transport.get_write_buffer_size())

    def _check(self, unsent: int) -> None:
        if self.transport.get_write_buffer_size() < unsent:
            self._watch()
        else:
            self.transport.abort()

    def _stop_watching(self) -> None:
        if self._deadline:
            self._deadline.cancel()
