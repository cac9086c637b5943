"""The lmcache:// store: its gets and puts. The package's docstring explains the traps that they avoid."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256

from asyncllm.connectors import chunk
from asyncllm.connectors.objects import ObjectStore, described
from asyncllm.connectors.store import ChunkSpec, ProtocolError
from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.lmcache_zmq.buffers import BorrowedBuffer, Consumer, compare, fill
from asyncllm.connectors.stores.lmcache_zmq.client import ZmqClient, ZmqLimits
from asyncllm.connectors.stores.lmcache_zmq.layout import Layout, row_layout
from asyncllm.connectors.stores.lmcache_zmq.open_sessions import BATCH
from asyncllm.connectors.stores.lmcache_zmq.registration import Registration
from asyncllm.connectors.stores.lmcache_zmq.session import MAX_VERSIONS, ChunkAddress, LookupSession
from asyncllm.connectors.stores.lmcache_zmq.transport import Transport

_LIMITS = ZmqLimits()
_USUAL_BLOCK_TOKENS = 16  # `connect` registers the tails of such blocks. Any other size is registered at its first use.


class LmcacheZmqStore(ObjectStore):
    def __init__(
        self,
        host: str,
        port: int,
        spec: ChunkSpec,
        limits: ZmqLimits = _LIMITS,
        registration: Registration | None = None,
        keep_for_next_store: Callable[[Registration], bool] = lambda _: False,
    ) -> None:
        """`registration` is one that was kept from an earlier store."""
        self._spec, self._keep_for_next_store = spec, keep_for_next_store
        self._registration = registration or Registration(self._layout(chunk.stored_size(spec)))
        self._client = ZmqClient(host, port, self._registration, limits)
        self._sessions = self._client.sessions
        self._lookups, self._gets, self._puts = asyncio.Semaphore(2), asyncio.Semaphore(4), asyncio.Semaphore(4)

    async def connect(self) -> str:
        self._registration.was_connected = True
        chunk_tokens, payload = self._spec.shape[2], chunk.payload_size(self._spec)
        layouts, tokens = [], _USUAL_BLOCK_TOKENS
        while self.keeps_tails and tokens < chunk_tokens:
            layouts.append(self._layout(payload * tokens // chunk_tokens + chunk.TRAILER_SIZE))
            tokens *= 2

        async def describe(_: TcpConnection, transport: Transport) -> str:
            return transport.description

        self._registration.recheck_modes()  # so that it is the server that answers, and not our memory of it
        return await self._client.run(self._lookups, layouts, describe)

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        """It is `touch` as well, because the server counts what a lookup finds as just used."""
        found: list[bool] = []
        for start in range(0, len(keys), BATCH):
            batch = [self._address(key) for key in keys[start : start + BATCH]]
            layouts = [address.layout for address in batch]
            found += await self._client.run(self._lookups, layouts, partial(self._contains, batch))
        return found

    async def get(self, key: bytes, into: memoryview) -> bool:
        address = self._address(key)
        if into.nbytes != address.layout.size:
            return False
        borrowed = BorrowedBuffer(into)
        return await self._client.run(self._gets, [address.layout], partial(self._get, address, borrowed), borrowed)

    async def put(self, key: bytes, value: memoryview) -> None:
        address = self._address(key)
        if value.nbytes != address.layout.size:
            raise self._client.error(f"it takes {address.layout.size} bytes under this key, not {value.nbytes}")
        borrowed = BorrowedBuffer(value)
        await self._client.run(self._puts, [address.layout], partial(self._put, address, borrowed), borrowed)

    async def aclose(self) -> None:
        await self._client.aclose(self._keep_for_next_store)

    def _layout(self, size: int) -> Layout:
        return row_layout(self._spec, size)

    def _address(self, key: bytes) -> ChunkAddress:
        return ChunkAddress(self._layout(described(key, self._spec).size), sha256(key).digest(), 0, MAX_VERSIONS)

    async def _contains(
        self, addresses: Sequence[ChunkAddress], connection: TcpConnection, transport: Transport
    ) -> list[bool]:
        """Two versions cost the server less than all, and are enough to tell that an object has just one."""
        shortened = [each._replace(max_versions=min(each.max_versions, 2)) for each in addresses]
        async with self._sessions.look_up(connection, transport, shortened) as sessions:
            counts = [session.versions for session in sessions]
            for address, session in list(zip(addresses, sessions, strict=True)):
                (self._sessions.absent.discard if session.versions else self._sessions.absent.add)(address)
                if session.versions == 1 and self._sessions.keep_found(address, session):
                    sessions.remove(session)
        if replaced := [address for address, count in zip(addresses, counts, strict=True) if count > 1]:
            await self._count_versions(replaced, connection, transport)  # so that the current ones count as used too
        return [count > 0 for count in counts]

    async def _count_versions(
        self, addresses: Sequence[ChunkAddress], connection: TcpConnection, transport: Transport
    ) -> list[int]:
        async with self._sessions.look_up(connection, transport, addresses) as sessions:
            return [session.versions for session in sessions]

    async def _get(
        self, address: ChunkAddress, borrowed: BorrowedBuffer, connection: TcpConnection, transport: Transport
    ) -> bool:
        self._sessions.absent.discard(address)  # If this finds a damaged value, the next put has to replace it.
        if found := self._sessions.take_found(address):
            async with self._sessions.using(connection, [found]):
                return await _retrieve(connection, transport, found, borrowed, fill)
        async with self._sessions.look_up(connection, transport, [address]) as (session,):
            return await _retrieve(connection, transport, session, borrowed, fill)

    async def _put(
        self, address: ChunkAddress, borrowed: BorrowedBuffer, connection: TcpConnection, transport: Transport
    ) -> None:
        """Store the value as a new version, unless the current one equals it. Then confirm it with a lookup."""
        while True:
            async with self._sessions.for_put(connection, transport, address) as (session,):
                if session.versions == address.max_versions == 1:
                    return  # A chunk that is shared with vLLM is part of a real prompt, so it can't be replaced.
                if await _retrieve(connection, transport, session, borrowed, compare):
                    return
                if session.versions < MAX_VERSIONS:
                    await transport.store(connection, session, borrowed)
            if session.versions == MAX_VERSIONS:
                raise ProtocolError(f"a chunk with {MAX_VERSIONS} versions can't be replaced until it is evicted")
            versions = await self._confirm(address, session.versions + 1, connection, transport)
            self._sessions.forget_found(address)
            if versions == session.versions + 1:
                return
            # Our version filled a gap that eviction had left, so a stale version behind the gap now counts as the
            # current one. Go round again, to store ours after it.

    async def _confirm(self, address: ChunkAddress, due: int, connection: TcpConnection, transport: Transport) -> int:
        """Wait until there are `due` versions. Returns that number, or one more if there are more."""
        address = address._replace(max_versions=min(due + 1, address.max_versions))
        for seconds in transport.confirm_delays:
            await asyncio.sleep(seconds)
            (versions,) = await self._count_versions([address], connection, transport)
            if versions >= due:
                return versions
        raise ProtocolError("it did not keep a chunk; it may be full")


async def _retrieve(
    connection: TcpConnection, transport: Transport, session: LookupSession, borrowed: BorrowedBuffer, consume: Consumer
) -> bool:
    if not session.versions:
        return False
    borrowed.check()  # If the caller has gone, spare the server the transfer.
    return await transport.retrieve(connection, session, borrowed, consume)
