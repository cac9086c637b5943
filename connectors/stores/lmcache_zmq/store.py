"""The lmcache:// store: its gets and puts. The package's docstring explains the traps that they avoid."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from hashlib import sha256

from asyncllm.connectors import chunk
from asyncllm.connectors.objects import ObjectStore
from asyncllm.connectors.store import ChunkSpec, ProtocolError
from asyncllm.connectors.stores import SLICE_BYTES
from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.lmcache_zmq import rpc
from asyncllm.connectors.stores.lmcache_zmq.client import BATCH, BorrowedBuffer, ZmqClient, ZmqTimeouts
from asyncllm.connectors.stores.lmcache_zmq.session import MAX_VERSIONS, ChunkAddress, LookupSession
from asyncllm.connectors.stores.lmcache_zmq.wire import EngineContext, framing

_TIMEOUTS = ZmqTimeouts()


class LmcacheZmqStore(ObjectStore):
    keeps_tails = False

    def __init__(self, host: str, port: int, spec: ChunkSpec, timeouts: ZmqTimeouts = _TIMEOUTS) -> None:
        context = self._context(spec)
        self._client = ZmqClient(host, port, context, timeouts)
        self._framing = framing(context.dtype_str, context.shape)
        # The server runs gets and puts on one thread by default, so more puts at once would only delay the gets.
        self._lookups, self._gets, self._puts = asyncio.Semaphore(2), asyncio.Semaphore(4), asyncio.Semaphore(1)

    async def connect(self) -> str:
        await self.contains([bytes(32)])
        return "engine_driven"

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        counts: list[int] = []
        for start in range(0, len(keys), BATCH):
            counts += await self._client.run(self._lookups, partial(self._count_versions, keys[start : start + BATCH]))
        return [count > 0 for count in counts]

    async def get(self, key: bytes, into: memoryview) -> bool:
        if into.nbytes != self._framing.size:
            return False
        borrowed = BorrowedBuffer(into)
        return await self._client.run(self._gets, partial(self._get, key, borrowed), borrowed)

    async def put(self, key: bytes, value: memoryview) -> None:
        if value.nbytes != self._framing.size:
            raise self._client.error(f"it takes chunks of {self._framing.size} bytes, not {value.nbytes}")
        borrowed = BorrowedBuffer(value)
        await self._client.run(self._puts, partial(self._put, key, borrowed), borrowed)

    async def aclose(self) -> None:
        await self._client.aclose()

    def _context(self, spec: ChunkSpec) -> EngineContext:
        """The server takes only tensors of the registered shape, so we register one row as long as a stored chunk."""
        return EngineContext(
            instance_id=secrets.randbits(62),
            model_name=f"asyncllm-{chunk.identity(spec).hex()}",
            num_layers=1,
            num_physical_slots=1,
            hidden_dim_size=chunk.stored_size(spec) // chunk.ITEM_SIZE[spec.dtype],
            dtype_str=spec.dtype,
            use_mla=True,
            world_size=1,
            block_size=1,
        )

    def _address(self, key: bytes) -> ChunkAddress:
        return ChunkAddress(sha256(key).digest(), 0, MAX_VERSIONS)

    async def _count_versions(self, keys: Sequence[bytes], connection: TcpConnection) -> list[int]:
        async with self._client.sessions(connection, [self._address(key) for key in keys]) as sessions:
            return [session.versions for session in sessions]

    async def _get(self, key: bytes, borrowed: BorrowedBuffer, connection: TcpConnection) -> bool:
        async with self._client.sessions(connection, [self._address(key)]) as (session,):
            return await self._retrieve(connection, session, borrowed, _fill)

    async def _put(self, key: bytes, borrowed: BorrowedBuffer, connection: TcpConnection) -> None:
        """Store the value as a new version, unless the current one equals it. Then confirm it with a lookup."""
        while True:
            async with self._client.sessions(connection, [self._address(key)]) as (session,):
                if session.versions == session.address.max_versions == 1:
                    return  # A chunk that is shared with vLLM is part of a real prompt, so it can't be replaced.
                if await self._retrieve(connection, session, borrowed, _compare):
                    return
                if session.versions < MAX_VERSIONS:
                    new_version = session.version(session.versions)
                    await rpc.begin_store(connection, new_version, session.instance, self._framing)
                    with borrowed.use() as value:
                        await connection.send(value)
                    await rpc.end_store(connection)
            if session.versions == MAX_VERSIONS:
                raise ProtocolError(f"a chunk with {MAX_VERSIONS} versions can't be replaced until it is evicted")
            (versions,) = await self._count_versions([key], connection)
            if versions <= session.versions:
                raise ProtocolError("it did not keep a chunk; it may be full")
            if versions == session.versions + 1:
                return
            # Our version filled a gap that eviction had left, so a stale version behind the gap now counts as the
            # current one. Go round again, to store ours after it.

    async def _retrieve(
        self,
        connection: TcpConnection,
        session: LookupSession,
        borrowed: BorrowedBuffer,
        read: Callable[[TcpConnection, memoryview], Awaitable[bool]],
    ) -> bool:
        """Pass the current version to `read`, if there is one and it has our dtype and shape."""
        if not session.versions:
            return False
        current = session.version(session.versions - 1)
        borrowed.check()  # If the caller has gone, spare the server the transfer.
        await rpc.begin_retrieve(connection, current, session.instance)
        # A retrieve frees its own chunk's lock, so that one must not be freed again.
        session.locked, session.retrieved = session.versions - 1, current
        if (tail := await rpc.await_tensor(connection, self._framing)) is None:
            return False
        with borrowed.use() as buffer:
            result = await read(connection, buffer)
        await rpc.skip(connection, tail)
        return result


async def _fill(connection: TcpConnection, into: memoryview) -> bool:
    await connection.receive(into)
    return True


async def _compare(connection: TcpConnection, value: memoryview) -> bool:
    same = True
    for start in range(0, len(value), SLICE_BYTES):
        ours = value[start : start + SLICE_BYTES]
        theirs = bytearray(len(ours))
        await connection.receive(theirs)
        same = same and theirs == ours
        await asyncio.sleep(0)
    return same
