"""Runs exchanges with LMCache's ZeroMQ server while registered, and cleans up after them.

The server frees nothing when a connection closes. We can't just free whatever we might hold, either, because freeing a
lock twice takes it from another reader. So each exchange runs in a task of its own. If its caller is cancelled, the
task goes on until it knows which locks it holds. Sessions that it could not end are ended by a background task.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from asyncllm.connectors.store import ProtocolError, StoreError
from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.connection_pool import ConnectionPool
from asyncllm.connectors.stores.lmcache_zmq import rpc, shared_memory
from asyncllm.connectors.stores.lmcache_zmq.buffers import BorrowedBuffer
from asyncllm.connectors.stores.lmcache_zmq.layout import Layout
from asyncllm.connectors.stores.lmcache_zmq.open_sessions import OpenSessions
from asyncllm.connectors.stores.lmcache_zmq.registration import Registration
from asyncllm.connectors.stores.lmcache_zmq.transport import SpoiledError, Transport

_T = TypeVar("_T")
Exchange = Callable[[TcpConnection, Transport], Awaitable[_T]]


class ZmqLimits(NamedTuple):
    io_seconds: float = 5.0  # for a connect, the wait for a reply, and each MiB of a transfer
    renew_seconds: float = 20.0  # between registrations; by default the server forgets a client after 120 s of silence
    close_seconds: float = 1.0  # for ending the sessions and the registration at a close
    keep_seconds: float = 0.5  # the longest that a session is kept for another use


class ZmqClient:
    def __init__(self, host: str, port: int, registration: Registration, limits: ZmqLimits) -> None:
        self._name, self._registration, self._limits = f"LMCache server at {host}:{port}", registration, limits
        self._pool = ConnectionPool(host, port, limits.io_seconds, rpc.shake_hands)
        self._renewing = asyncio.Lock()
        self._wake_upkeep = asyncio.Event()
        self.sessions = OpenSessions(limits.io_seconds / 2, limits.keep_seconds, self._wake_upkeep.set)
        self._upkeep: asyncio.Task[None] | None = None
        self._exchanges: dict[asyncio.Task[Any], BorrowedBuffer | None] = {}
        self._closed = False
        registration.require_renewal()  # If it comes from an earlier client, the server may have restarted since.

    async def run(
        self,
        limit: asyncio.Semaphore,
        layouts: Sequence[Layout],
        exchange: Exchange[_T],
        borrowed: BorrowedBuffer | None = None,
    ) -> _T:
        """Run the exchange in a task of its own, which holds a permit of `limit` until it ends."""
        await limit.acquire()
        if self._closed:
            limit.release()
            raise self.error("the store is closed")
        if self._upkeep is None:
            self._upkeep = asyncio.create_task(self._run_upkeep(), name="asyncllm-lmcache-upkeep")
            shared_memory.remove_orphans()
        registered = partial(self._run_registered, layouts, exchange)
        task = asyncio.create_task(self._pool.run(registered), name="asyncllm-lmcache")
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

    async def aclose(self, keep_for_next_store: Callable[[Registration], bool] = lambda _: False) -> None:
        """Calls that are under way fail. A server that doesn't answer promptly is left to expire what we hold.

        The registration is ended, unless `keep_for_next_store` takes it.
        """
        if self._closed:
            return
        self._closed = True
        self._wake_upkeep.set()
        tasks = [*filter(None, [self._upkeep]), *self._exchanges]
        for borrowed in filter(None, self._exchanges.values()):
            borrowed.revoke()
        is_kept = False
        try:
            with suppress(OSError, ProtocolError):
                async with asyncio.timeout(self._limits.close_seconds):
                    if tasks:
                        await asyncio.wait(tasks)
                    self.sessions.abandon_kept()
                    if self.sessions.abandoned:
                        await self._pool.run(partial(self._run_registered, (), self.sessions.end_abandoned))
                    if not (is_kept := keep_for_next_store(self._registration)) and self._registration.is_registered:
                        await self._pool.run(self._registration.unregister)
        finally:
            self._pool.close()
            self.sessions.abandon_kept()
            for task in tasks:
                task.cancel()
            if not is_kept:
                self._registration.close()
            if tasks:
                await asyncio.wait(tasks)

    def error(self, cause: object) -> StoreError:
        return StoreError(f"{self._name}: {str(cause) or type(cause).__name__}")

    def _finished(self, limit: asyncio.Semaphore, task: asyncio.Task[Any]) -> None:
        limit.release()
        del self._exchanges[task]
        if not task.cancelled() and task.exception() is None and self.sessions.abandoned:
            self._wake_upkeep.set()  # The server answers again, so they can be ended now.

    async def _run_registered(self, layouts: Sequence[Layout], exchange: Exchange[_T], connection: TcpConnection) -> _T:
        registration, max_age = self._registration, self._limits.renew_seconds
        try:
            while True:
                if (transport := registration.current(layouts, max_age)) is None:
                    async with self._renewing:
                        current = registration.current(layouts, max_age)
                        transport = current or await registration.renew(connection, layouts)
                with suppress(SpoiledError):
                    return await exchange(connection, transport)
        except OSError:
            registration.recheck_modes()
            raise
        except BaseException:
            # A broken connection is how we learn of a restart. This one will be closed, and may have been the last.
            registration.require_renewal()
            raise

    async def _run_upkeep(self) -> None:
        """Renew the registration while the client is idle, and end the sessions that have been abandoned."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._limits.renew_seconds):
                    await self._wake_upkeep.wait()
            self._wake_upkeep.clear()
            if self._closed:
                return
            with suppress(OSError, ProtocolError):
                await self._pool.run(partial(self._run_registered, (), self.sessions.end_abandoned))
