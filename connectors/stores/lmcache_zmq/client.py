"""A client's standing with LMCache's ZeroMQ server: its registration, and the sessions that it has yet to end.

The server frees nothing when a connection closes, and a lock that is freed twice is taken from another reader. So an
exchange runs in a task of the client's, which outlives a cancelled caller until it knows what it holds.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from asyncllm.connectors.store import ProtocolError, StoreError
from asyncllm.connectors.stores.connection import Connection
from asyncllm.connectors.stores.connection_pool import ConnectionPool
from asyncllm.connectors.stores.lmcache_zmq import rpc
from asyncllm.connectors.stores.lmcache_zmq.session import Place, Session, end, look_up
from asyncllm.connectors.stores.lmcache_zmq.wire import Context, Op

_T = TypeVar("_T")

BATCH = 32  # sessions in one exchange
RENEW_SECONDS = 20.0  # by default the server forgets a client after 120 s of silence
CLOSE_SECONDS = 1.0
_MAX_OWED = 1024  # the server expires the rest within minutes


class Loan:
    """A caller's buffer, lent to an exchange. Once it is recalled, the exchange is cancelled at `check` or `use`."""

    def __init__(self, buffer: memoryview) -> None:
        self._buffer = buffer.cast("B")
        self._recalled = False
        self._user: asyncio.Task[Any] | None = None

    def check(self) -> None:
        if self._recalled:
            raise asyncio.CancelledError

    @contextmanager
    def use(self) -> Iterator[memoryview]:
        self.check()
        self._user = asyncio.current_task()
        try:
            yield self._buffer
        finally:
            self._user = None

    def recall(self) -> None:
        self._recalled = True
        if self._user is not None:
            self._user.cancel()


class Client:
    def __init__(self, host: str, port: int, context: Context, timeout: float) -> None:
        self._name, self._context, self._timeout = f"LMCache server at {host}:{port}", context, timeout
        self._pool = ConnectionPool(host, port, timeout, self._greet)
        self._chunk_size = 0  # known once registered
        self._renew_at = -math.inf
        self._owed: deque[Session] = deque(maxlen=_MAX_OWED)  # left open by exchanges that broke off
        self._has_debts = asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None
        self._exchanges: dict[asyncio.Task[Any], Loan | None] = {}
        self._closed = False

    async def run(
        self, share: asyncio.Semaphore, exchange: Callable[[Connection], Awaitable[_T]], loan: Loan | None = None
    ) -> _T:
        await share.acquire()
        if self._closed:
            share.release()
            raise self.error("the store is closed")
        if self._keeper is None:
            self._keeper = asyncio.create_task(self._keep(), name="asyncllm-lmcache-keeper")
        task = asyncio.create_task(self._pool.run(partial(self._registered, exchange)), name="asyncllm-lmcache")
        self._exchanges[task] = loan
        task.add_done_callback(partial(self._finished, share))
        try:
            await asyncio.wait([task])
        finally:
            if loan is not None:
                loan.recall()
        if self._closed or task.cancelled():
            raise self.error("the store is closed")
        try:
            return task.result()
        except (OSError, ProtocolError) as error:
            raise self.error(error) from error

    @asynccontextmanager
    async def sessions(self, connection: Connection, places: Sequence[Place]) -> AsyncIterator[list[Session]]:
        """Look up at most BATCH places. What is found stays locked against eviction until the block ends."""
        sessions = [Session(self._context, self._chunk_size, place) for place in places]
        try:
            await look_up(connection, sessions, self._timeout / 2)
            yield sessions
            await end(connection, sessions)
        except BaseException:
            self._owed.extend(sessions)
            self._has_debts.set()
            raise

    async def aclose(self) -> None:
        """Calls that are under way fail. A server that doesn't answer promptly is left to expire what we hold."""
        if self._closed or self._keeper is None:
            self._closed = True
            return
        self._closed = True
        self._has_debts.set()
        tasks = [self._keeper, *self._exchanges]
        for loan in filter(None, self._exchanges.values()):
            loan.recall()
        try:
            with suppress(OSError, ProtocolError):
                async with asyncio.timeout(CLOSE_SECONDS):
                    await asyncio.wait(tasks)
                    if self._chunk_size:
                        await self._pool.run(self._leave)
        finally:
            self._pool.close()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def error(self, cause: object) -> StoreError:
        return StoreError(f"{self._name}: {str(cause) or type(cause).__name__}")

    def _finished(self, share: asyncio.Semaphore, task: asyncio.Task[Any]) -> None:
        share.release()
        del self._exchanges[task]
        if not task.cancelled() and task.exception() is None and self._owed:
            self._has_debts.set()  # the server is back

    async def _greet(self, connection: Connection) -> None:
        await rpc.shake_hands(connection)
        if not self._context.use_mla:  # first, as a registration replaces the layout of the model's other clients
            await rpc.expect_chunk_size(connection, self._context.num_physical_slots)
        await self._register(connection)  # this may be a restarted server

    async def _register(self, connection: Connection) -> None:
        self._chunk_size = await rpc.register(connection, self._context)
        # After a ping, the server forgets a client that has died in two minutes, not in an hour.
        await rpc.call(connection, [(Op.PING, self._context.instance_id)])
        self._renew_at = time.monotonic() + RENEW_SECONDS

    async def _registered(self, exchange: Callable[[Connection], Awaitable[_T]], connection: Connection) -> _T:
        if time.monotonic() >= self._renew_at:
            await self._register(connection)
        return await exchange(connection)

    async def _keep(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(RENEW_SECONDS):
                    await self._has_debts.wait()
            self._has_debts.clear()
            if self._closed:
                return
            with suppress(OSError, ProtocolError):
                await self._pool.run(partial(self._registered, self._settle))

    async def _settle(self, connection: Connection) -> None:
        while self._owed:
            sessions = [self._owed.popleft() for _ in range(min(BATCH, len(self._owed)))]
            try:
                await end(connection, sessions)
            except BaseException:
                self._owed.extend(sessions)
                raise

    async def _leave(self, connection: Connection) -> None:
        await self._settle(connection)
        await rpc.call(connection, [(Op.UNREGISTER, self._context.instance_id)])
