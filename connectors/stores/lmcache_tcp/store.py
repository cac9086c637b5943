"""The lm:// client. The package's docstring explains the traps that it avoids."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

from asyncllm.connectors.objects import ObjectStore
from asyncllm.connectors.store import ChunkSpec, ProtocolError, StoreError
from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.connection_pool import ConnectionPool, Exchange
from asyncllm.connectors.stores.lmcache_tcp.wire import (
    REPLY_SIZE,
    Command,
    ReplyHeader,
    RequestHeader,
    ValueLayout,
    chunk_key,
    chunk_layout,
    format_key,
)

_T = TypeVar("_T")

# The server stops reading while its replies go unread, so the replies to a batch must fit the socket's buffer.
_LOOKUP_BATCH = 256
_HEALTH_KEY = format_key("asyncllm", "0", "bfloat16")  # The server needs a well-formed key even where it uses none.


class _UnusableValueError(Exception):
    """A miss after which the connection can't be reused. It is an exception so that the pool drops the connection."""


class LmcacheTcpStore(ObjectStore):
    """`timeout` bounds a connect, the wait for a reply, and each MiB of a transfer."""

    def __init__(self, host: str, port: int, spec: ChunkSpec, *, timeout: float = 5.0) -> None:
        self._host, self._port, self._spec = host, port, spec
        # Each kind of call has its own limit on connections, so that a get never waits behind puts.
        self._lookups, self._gets, self._puts = asyncio.Semaphore(2), asyncio.Semaphore(4), asyncio.Semaphore(2)
        self._pool = ConnectionPool(host, port, timeout)

    async def connect(self) -> str:
        await self._call(self._lookups, partial(_exist, [RequestHeader(Command.HEALTH, _HEALTH_KEY).pack()]))
        return "LMCache's TCP protocol, up to 0.5.6"

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        found: list[bool] = []
        for start in range(0, len(keys), _LOOKUP_BATCH):
            requests = [self._request(Command.EXIST, key) for key in keys[start : start + _LOOKUP_BATCH]]
            found += await self._call(self._lookups, partial(_exist, requests))
        return found

    async def get(self, key: bytes, into: memoryview) -> bool:
        request, layout = self._request(Command.GET, key), chunk_layout(self._spec, into.nbytes)
        try:
            return await self._call(self._gets, partial(_get, request, layout, into.cast("B")))
        except _UnusableValueError:
            return False

    async def put(self, key: bytes, value: memoryview) -> None:
        header = RequestHeader(Command.PUT, self._name(key), chunk_layout(self._spec, value.nbytes)).pack()
        if not await self._call(self._puts, partial(_put, header, value.cast("B"), self._request(Command.EXIST, key))):
            raise self._error("the server did not keep a chunk")

    async def aclose(self) -> None:
        """Calls that are under way fail."""
        self._pool.close()

    def _name(self, key: bytes) -> str:
        return chunk_key(self._spec, key)

    def _request(self, command: Command, key: bytes) -> bytes:
        return RequestHeader(command, self._name(key)).pack()

    async def _call(self, limit: asyncio.Semaphore, exchange: Exchange[_T]) -> _T:
        async with limit:
            try:
                return await self._pool.run(exchange)
            except (OSError, ProtocolError) as error:
                raise self._error("the store is closed" if self._pool.closed else error) from error

    def _error(self, cause: object) -> StoreError:
        return StoreError(f"LMCache server at {self._host}:{self._port}: {str(cause) or type(cause).__name__}")


async def _exist(requests: list[bytes], connection: TcpConnection) -> list[bool]:
    await connection.send(b"".join(requests))
    replies = await _receive_replies(connection, len(requests))
    if any(reply.layout.length for reply in replies):
        raise ProtocolError("the reply to a lookup announces a value")
    return [reply.found for reply in replies]


async def _get(request: bytes, layout: ValueLayout, into: memoryview, connection: TcpConnection) -> bool:
    await connection.send(request)
    (reply,) = await _receive_replies(connection, 1)
    if not reply.found:
        return False
    if reply.layout != layout:
        raise _UnusableValueError
    received = connection.received
    try:
        await connection.receive(into)
    except ConnectionError:
        if connection.received == received:
            raise _UnusableValueError from None  # Some client has poisoned this key. The server itself is healthy.
        raise
    return True


async def _put(header: bytes, value: memoryview, confirmation: bytes, connection: TcpConnection) -> bool:
    # A normal close in the middle of the value would make the server poison the key. A reset leaves the key as it was.
    connection.reset_on_close(True)
    await connection.send(header)
    await connection.send(value)
    (kept,) = await _exist([confirmation], connection)
    connection.reset_on_close(False)
    return kept


async def _receive_replies(connection: TcpConnection, count: int) -> list[ReplyHeader]:
    headers = bytearray(count * REPLY_SIZE)
    await connection.receive(headers)
    return [ReplyHeader.unpack(headers[start : start + REPLY_SIZE]) for start in range(0, len(headers), REPLY_SIZE)]
