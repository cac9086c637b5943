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

from asyncllm.config.proxy_settings import ProxySettings
from asyncllm.server.http.connection import ConnectionLimiter, HttpConnection
from asyncllm.server.http.limits import DEFAULT_LIMITS, HttpLimits

# How long a client that has stopped reading or sending may keep its connection, once the engine has closed.
_LINGER_SECONDS = 2
# Producing a token takes the GIL many times. While a thread renders a long chat, each wait would last Python's default
# switch interval of 5 ms.
_GIL_SWITCH_SECONDS = 0.0005
_DEFAULT_PROXY = ProxySettings()


class Closable(Protocol):
    """An engine, or the replicas' endpoint."""

    async def aclose(self) -> None: ...


async def run_server(
    app: FastAPI,
    llm: Closable,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    shutdown_timeout: int,
    limits: HttpLimits = DEFAULT_LIMITS,
    proxy: ProxySettings = _DEFAULT_PROXY,
) -> None:
    """On SIGTERM or SIGINT, open requests get `shutdown_timeout` seconds; then `llm` closes, which ends the rest."""
    config = uvicorn.Config(
        app,
        http=cast(type[HttpConnection], partial(HttpConnection, limiter=ConnectionLimiter(), limits=limits)),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        root_path=proxy.prefix,
        timeout_keep_alive=proxy.timeout_keep_alive,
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
        """Installs signal handlers that stay until the loop closes.

        Uvicorn's version raises the signal again after shutting down, which makes a clean stop look like a kill.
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
        await anyio.sleep(_LINGER_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def _on_signal(self) -> None:
        if self.should_exit:  # a second signal ends the wait for open requests
            self._hurry.set()
        self.should_exit = True
