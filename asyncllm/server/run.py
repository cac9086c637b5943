"""Runs the app on uvicorn until a signal comes, then takes everything down in order."""

import asyncio
import signal
import socket
import ssl
import sys
from collections.abc import Generator
from contextlib import contextmanager
from functools import partial
from typing import Protocol, cast

import anyio
import uvicorn
from fastapi import FastAPI

from asyncllm.server.http.connection import Connection, Connections

# How long a client that has stopped reading or sending may keep its connection, once the engine has closed.
_FAREWELL_SECONDS = 2
# A token passes through many waits for the GIL. Beside a thread that renders a long chat, each would take 5 ms.
_GIL_SWITCH_SECONDS = 0.0005


class Closable(Protocol):
    """An engine, or the replicas' endpoint."""

    async def aclose(self) -> None: ...


async def run_server(
    app: FastAPI, llm: Closable, listener: socket.socket, tls: ssl.SSLContext | None, shutdown_timeout: int
) -> None:
    """On SIGTERM or SIGINT, open requests get `shutdown_timeout` seconds; then `llm` closes, which ends the rest."""
    config = uvicorn.Config(
        app,
        http=cast(type[Connection], partial(Connection, all_connections=Connections())),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
    )
    config.load()
    config.ssl = tls
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    await _Server(config, llm, shutdown_timeout).serve([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, llm: Closable, shutdown_timeout: int) -> None:
        super().__init__(config)
        self._llm = llm
        self._shutdown_timeout = shutdown_timeout
        self._hurry = asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Uvicorn's own raises the signal again afterwards, so that a clean stop would look like a kill.

        The handlers stay until the loop closes.
        """
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(self._end_stragglers)
            await super().shutdown(sockets)  # stops accepting, and waits for the open connections
            group.cancel_scope.cancel()
        await self._llm.aclose()

    async def _end_stragglers(self) -> None:
        with anyio.move_on_after(self._shutdown_timeout):
            await self._hurry.wait()
        await self._llm.aclose()
        await anyio.sleep(_FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def _on_signal(self) -> None:
        if self.should_exit:
            self._hurry.set()
        self.should_exit = True
