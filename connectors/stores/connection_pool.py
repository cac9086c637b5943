"""The connections to one server. They are made on demand, and reused only after an exchange that went well."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from asyncllm.connectors.stores.connection import TcpConnection

_T = TypeVar("_T")
Exchange = Callable[[TcpConnection], Awaitable[_T]]  # sends requests on a connection, and reads all of their replies


class ConnectionPool:
    """It has no limit of its own: each concurrent exchange gets a connection. `greet` runs first on each new one."""

    def __init__(self, host: str, port: int, timeout: float, greet: Exchange[None] | None = None) -> None:
        self.closed = False
        self._host, self._port, self._timeout, self._greet = host, port, timeout, greet
        self._connections: set[TcpConnection] = set()
        self._idle: list[TcpConnection] = []

    async def run(self, exchange: Exchange[_T]) -> _T:
        """Run the exchange, which must be safe to repeat for as long as it has received nothing.

        An idle connection may have died in the pool, as when the server restarts. So if one breaks before any reply,
        the exchange is run again on a new connection.
        """
        if self._idle:
            pooled = self._idle.pop()
            received = pooled.received
            try:
                return await self._run(pooled, exchange)
            except ConnectionError:
                if pooled.received != received:
                    raise
        return await self._run(await self._connect(), exchange, self._greet)

    def close(self) -> None:
        """Exchanges that are under way fail."""
        self.closed = True
        self._idle.clear()
        while self._connections:
            self._connections.pop().close()

    async def _run(self, connection: TcpConnection, exchange: Exchange[_T], greet: Exchange[None] | None = None) -> _T:
        try:
            if greet is not None:
                await greet(connection)
            result = await exchange(connection)
        except BaseException:
            self._drop(connection)  # A late reply on it would be taken for the next exchange's.
            raise
        self._idle.append(connection)
        return result

    async def _connect(self) -> TcpConnection:
        *preferred, last = await self._resolve()
        for family, address in preferred:
            with suppress(OSError):  # localhost often resolves to ::1 first, and LMCache listens on IPv4 only.
                return await self._connect_to(family, address)
        return await self._connect_to(*last)

    async def _resolve(self) -> list[tuple[int, tuple[Any, ...]]]:
        try:
            found = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        except socket.gaierror:
            async with asyncio.timeout(self._timeout):
                found = await asyncio.get_running_loop().getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        return [(family, address) for family, *_, address in found]

    async def _connect_to(self, family: int, address: tuple[Any, ...]) -> TcpConnection:
        if self.closed:
            raise ConnectionAbortedError
        connection = TcpConnection(family, self._timeout)
        self._connections.add(connection)
        try:
            await connection.connect(address)
        except BaseException:
            self._drop(connection)
            raise
        return connection

    def _drop(self, connection: TcpConnection) -> None:
        self._connections.discard(connection)
        connection.close()
