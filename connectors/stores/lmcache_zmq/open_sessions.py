"""The sessions that a client has open on the server. Each is ended in time, but first it may be used again.

Every request costs the server CPU, which it may share with the engine, so sessions are kept for a moment. One whose
lookup missed serves the next lookup. One that found a chunk serves the get that usually follows. Any other gives up its
locks, and is ended later, when no caller is waiting.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.lmcache_zmq.session import (
    ChunkAddress,
    LookupSession,
    end_sessions,
    free_locks,
    look_up,
)
from asyncllm.connectors.stores.lmcache_zmq.transport import Transport

BATCH = 32  # the most sessions in one exchange
_MAX_ABANDONED = 1024  # Older sessions than these are left to the server, which expires them within minutes.


class OpenSessions:
    def __init__(self, lookup_seconds: float, keep_seconds: float, on_abandon: Callable[[], None]) -> None:
        """`on_abandon` must see to it that `end_abandoned` is called."""
        self._lookup_seconds, self._keep_seconds, self._on_abandon = lookup_seconds, keep_seconds, on_abandon
        self._missed: list[LookupSession] = []
        self._spent: list[LookupSession] = []
        self._found: dict[ChunkAddress, LookupSession] = {}
        self.absent: set[ChunkAddress] = set()  # what has just been missed, and so can be stored without a lookup
        self._expiry: asyncio.TimerHandle | None = None
        self.abandoned: deque[LookupSession] = deque(maxlen=_MAX_ABANDONED)

    @asynccontextmanager
    async def look_up(
        self, connection: TcpConnection, transport: Transport, addresses: Sequence[ChunkAddress]
    ) -> AsyncIterator[list[LookupSession]]:
        """Look up at most BATCH addresses. What is found stays locked against eviction until the block ends."""
        missed = self._missed
        sessions = [LookupSession(each, transport.chunk_size, missed.pop() if missed else None) for each in addresses]
        async with self.using(connection, sessions):
            await look_up(connection, sessions, self._lookup_seconds)
            yield sessions

    @asynccontextmanager
    async def for_put(
        self, connection: TcpConnection, transport: Transport, address: ChunkAddress
    ) -> AsyncIterator[list[LookupSession]]:
        """Like `look_up`, but it doesn't ask again for what has just been missed."""
        if address not in self.absent:
            async with self.look_up(connection, transport, [address]) as sessions:
                yield sessions
            return
        self.absent.remove(address)
        session = LookupSession(address, transport.chunk_size, self._missed.pop() if self._missed else None)
        session.locked = 0
        async with self.using(connection, [session]):
            yield [session]

    @asynccontextmanager
    async def using(self, connection: TcpConnection, sessions: list[LookupSession]) -> AsyncIterator[None]:
        """On exit, the sessions still in the list give up their locks, and are kept to be reused or ended later.

        If the block raises, they and all kept sessions are left for the background task to end.
        """
        try:
            yield
            await free_locks(connection, sessions)
        except BaseException:
            self.abandoned.extend(sessions)
            self.abandon_kept()  # The server may have restarted.
            raise
        for session in sessions:
            (self._missed if session.is_reusable else self._spent).append(session)
        self._set_expiry()

    def keep_found(self, address: ChunkAddress, session: LookupSession) -> bool:
        """Take over a session that has found the current version at `address`, unless there is one already."""
        self._set_expiry()
        return self._found.setdefault(address, session) is session

    def take_found(self, address: ChunkAddress) -> LookupSession | None:
        return self._found.pop(address, None)

    def forget_found(self, address: ChunkAddress) -> None:
        if session := self.take_found(address):
            self._spent.append(session)

    def abandon_kept(self) -> None:
        if self._expiry is not None:
            self._expiry.cancel()
        self.abandoned.extend([*self._missed, *self._spent, *self._found.values()])
        self._spent.clear()
        self._missed.clear()
        self._found.clear()
        self.absent.clear()
        self._expiry = None
        if self.abandoned:
            self._on_abandon()

    async def end_abandoned(self, connection: TcpConnection, transport: Transport) -> None:
        while self.abandoned:
            sessions = [self.abandoned.popleft() for _ in range(min(BATCH, len(self.abandoned)))]
            for session in sessions:
                if session.retrieved and session.retrieved[1] not in transport.instances.values():
                    session.retrieved = None  # It ended with its registration, and the server would not answer.
            try:
                await end_sessions(connection, sessions)
            except BaseException:
                self.abandoned.extend(sessions)
                raise

    def _set_expiry(self) -> None:
        if self._expiry is None:
            self._expiry = asyncio.get_running_loop().call_later(self._keep_seconds, self.abandon_kept)
