"""The connections to one server: made on demand, reused while they are in step, dropped otherwise."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from asyncllm.connectors.stores.connection import Connection

_T = TypeVar("_T")


class ConnectionPool:
    """It has as many connections as exchanges have overlapped. `greet` is the first exchange on each."""

    def __init__(
        self, host: str, port: int, timeout: float, greet: Callable[[Connection], Awaitable[None]] | None = None
    ) -> None:
        self.closed = False
        self._host, self._port, self._timeout, self._greet = host, port, timeout, greet
        self._connections: set[Connection] = set()
        self._idle: list[Connection] = []

    async def run(self, exchange: Callable[[Connection], Awaitable[_T]]) -> _T:
        """`exchange` must be safe to repeat for as long as it has received nothing."""
        if self._idle:
            pooled = self._idle.pop()
            received = pooled.received
            try:
                return await self._run(pooled, exchange)
            except ConnectionError:
                if pooled.received != received:  # otherwise it may have died in the pool
                    raise
        return await self._run(await self._connect(), exchange, self._greet)

    def close(self) -> None:
        """Exchanges that are under way fail."""
        self.closed = True
        self._idle.clear()
        while self._connections:
            self._connections.pop().close()

    async def _run(
        self,
        connection: Connection,
        exchange: Callable[[Connection], Awaitable[_T]],
        greet: Callable[[Connection], Awaitable[None]] | None = None,
    ) -> _T:
        try:
            if greet is not None:
                await greet(connection)
            result = await exchange(connection)
        except BaseException:
            self._drop(connection)  # a late reply would pass for the next call's
            raise
        self._idle.append(connection)
        return result

    async def _connect(self) -> Connection:
        *preferred, last = await self._resolve()
        for family, address in preferred:
            with suppress(OSError):  # localhost is often ::1 first, and LMCache listens on IPv4 only
                return await self._connect_to(family, address)
        return await self._connect_to(*last)

    async def _resolve(self) -> list[tuple[int, tuple[Any, ...]]]:
        try:
            found = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        except socket.gaierror:
            async with asyncio.timeout(self._timeout):
                found = await asyncio.get_running_loop().getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        return [(family, address) for family, *_, address in found]

    async def _connect_to(self, family: int, address: tuple[Any, ...]) -> Connection:
        if self.closed:
            raise ConnectionAbortedError
        connection = Connection(family, self._timeout)
        self._connections.add(connection)
        try:
            await connection.connect(address)
        except BaseException:
            self._drop(connection)
            raise
        return connection

    def _drop(self, connection: Connection) -> None:
        self._connections.discard(connection)
        connection.close()
