"""Keeps a client registered with LMCache's ZeroMQ server, and makes sure that every session that it opens is ended.

The server frees nothing when a connection closes. We can't just free whatever we might hold, either, because freeing a
lock twice takes it from another reader. So each exchange runs in a task of its own. If its caller is cancelled, the
task goes on until it knows which locks it holds. Sessions that it could not end are ended by a background task.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from asyncllm.connectors.store import ProtocolError, StoreError
from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.connection_pool import ConnectionPool, Exchange
from asyncllm.connectors.stores.lmcache_zmq import rpc
from asyncllm.connectors.stores.lmcache_zmq.session import ChunkAddress, LookupSession, end_sessions, look_up
from asyncllm.connectors.stores.lmcache_zmq.wire import EngineContext, Op

_T = TypeVar("_T")

BATCH = 32  # the most sessions in one exchange
_MAX_ABANDONED = 1024  # Older sessions than these are left to the server, which expires them within minutes.


class ZmqTimeouts(NamedTuple):
    io_seconds: float = 5.0  # for a connect, the wait for a reply, and each MiB of a transfer
    renew_seconds: float = 20.0  # between registrations; by default the server forgets a client after 120 s of silence
    close_seconds: float = 1.0  # for ending the sessions and the registration at a close


class BorrowedBuffer:
    """A caller's buffer, as used by an exchange that may outlive the call.

    When the call returns, it revokes the buffer. An exchange that is using the buffer is then cancelled at once. Any
    other runs on until its next `check` or `use`.
    """

    def __init__(self, buffer: memoryview) -> None:
        self._buffer = buffer.cast("B")
        self._revoked = False
        self._user: asyncio.Task[Any] | None = None

    def check(self) -> None:
        if self._revoked:
            raise asyncio.CancelledError

    @contextmanager
    def use(self) -> Iterator[memoryview]:
        self.check()
        self._user = asyncio.current_task()
        try:
            yield self._buffer
        finally:
            self._user = None

    def revoke(self) -> None:
        self._revoked = True
        if self._user is not None:
            self._user.cancel()


class ZmqClient:
    def __init__(self, host: str, port: int, context: EngineContext, timeouts: ZmqTimeouts) -> None:
        self._name, self._context, self._timeouts = f"LMCache server at {host}:{port}", context, timeouts
        self._pool = ConnectionPool(host, port, timeouts.io_seconds, self._greet)
        self._chunk_size = 0  # the server's, which the first registration tells us
        self._renew_at = -math.inf
        self._abandoned: deque[LookupSession] = deque(maxlen=_MAX_ABANDONED)  # left open by exchanges that failed
        self._wake_upkeep = asyncio.Event()
        self._upkeep: asyncio.Task[None] | None = None
        self._exchanges: dict[asyncio.Task[Any], BorrowedBuffer | None] = {}
        self._closed = False

    async def run(self, limit: asyncio.Semaphore, exchange: Exchange[_T], borrowed: BorrowedBuffer | None = None) -> _T:
        """Run the exchange in a task of its own, which holds a permit of `limit` until it ends."""
        await limit.acquire()
        if self._closed:
            limit.release()
            raise self.error("the store is closed")
        if self._upkeep is None:
            self._upkeep = asyncio.create_task(self._run_upkeep(), name="asyncllm-lmcache-upkeep")
        task = asyncio.create_task(self._pool.run(partial(self._with_registration, exchange)), name="asyncllm-lmcache")
        self._exchanges[task] = borrowed
        task.add_done_callback(partial(self._finished, limit))
        try:
            await asyncio.wait([task])
        finally:
            if borrowed is not None:
                borrowed.revoke()
        if self._closed or task.cancelled():
            raise self.error("the store is closed")
        try:
            return task.result()
        except (OSError, ProtocolError) as error:
            raise self.error(error) from error

    @asynccontextmanager
    async def sessions(
        self, connection: TcpConnection, addresses: Sequence[ChunkAddress]
    ) -> AsyncIterator[list[LookupSession]]:
        """Look up at most BATCH addresses. What is found stays locked against eviction until the block ends."""
        sessions = [LookupSession(self._context, self._chunk_size, address) for address in addresses]
        try:
            await look_up(connection, sessions, self._timeouts.io_seconds / 2)
            yield sessions
            await end_sessions(connection, sessions)
        except BaseException:
            self._abandoned.extend(sessions)
            self._wake_upkeep.set()
            raise

    async def aclose(self) -> None:
        """Calls that are under way fail. A server that doesn't answer promptly is left to expire what we hold."""
        if self._closed or self._upkeep is None:
            self._closed = True
            return
        self._closed = True
        self._wake_upkeep.set()
        tasks = [self._upkeep, *self._exchanges]
        for borrowed in filter(None, self._exchanges.values()):
            borrowed.revoke()
        try:
            with suppress(OSError, ProtocolError):
                async with asyncio.timeout(self._timeouts.close_seconds):
                    await asyncio.wait(tasks)
                    if self._chunk_size:
                        await self._pool.run(self._unregister)
        finally:
            self._pool.close()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def error(self, cause: object) -> StoreError:
        return StoreError(f"{self._name}: {str(cause) or type(cause).__name__}")

    def _finished(self, limit: asyncio.Semaphore, task: asyncio.Task[Any]) -> None:
        limit.release()
        del self._exchanges[task]
        if not task.cancelled() and task.exception() is None and self._abandoned:
            self._wake_upkeep.set()  # The server answers again, so they can be ended now.

    async def _greet(self, connection: TcpConnection) -> None:
        await rpc.shake_hands(connection)
        # Only a store that is shared with vLLM has real K and V. Its chunk size is checked before it registers, because
        # a registration with the wrong one would replace the shape that the model's other clients rely on.
        if not self._context.use_mla:
            await rpc.expect_chunk_size(connection, self._context.num_physical_slots)
        await self._register(connection)  # The server may have restarted since the last connection.

    async def _register(self, connection: TcpConnection) -> None:
        self._chunk_size = await rpc.register(connection, self._context)
        # If we die, the server keeps our registration for an hour. Once we have pinged, it keeps it for two minutes.
        await rpc.call(connection, [(Op.PING, self._context.instance_id)])
        self._renew_at = time.monotonic() + self._timeouts.renew_seconds

    async def _with_registration(self, exchange: Exchange[_T], connection: TcpConnection) -> _T:
        if time.monotonic() >= self._renew_at:
            await self._register(connection)
        return await exchange(connection)

    async def _run_upkeep(self) -> None:
        """Renew the registration while the client is idle, and end the sessions that exchanges have abandoned."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._timeouts.renew_seconds):
                    await self._wake_upkeep.wait()
            self._wake_upkeep.clear()
            if self._closed:
                return
            with suppress(OSError, ProtocolError):
                await self._pool.run(partial(self._with_registration, self._end_abandoned))

    async def _end_abandoned(self, connection: TcpConnection) -> None:
        while self._abandoned:
            sessions = [self._abandoned.popleft() for _ in range(min(BATCH, len(self._abandoned)))]
            try:
                await end_sessions(connection, sessions)
            except BaseException:
                self._abandoned.extend(sessions)
                raise

    async def _unregister(self, connection: TcpConnection) -> None:
        await self._end_abandoned(connection)
        await rpc.call(connection, [(Op.UNREGISTER, self._context.instance_id)])
