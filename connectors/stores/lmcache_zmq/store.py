"""The store behind lmcache://host:port: `lmcache server`, 0.5.7 or later, in its engine-driven mode."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from asyncllm.connectors import chunk
from asyncllm.connectors.store import ChunkSpec, ProtocolError
from asyncllm.connectors.stores.connection import SLICE, Connection
from asyncllm.connectors.stores.lmcache_zmq import rpc
from asyncllm.connectors.stores.lmcache_zmq.client import BATCH, Client, Loan
from asyncllm.connectors.stores.lmcache_zmq.session import MAX_VERSIONS, Place, Session, made_up_place
from asyncllm.connectors.stores.lmcache_zmq.wire import Context, framing


def chunk_context(spec: ChunkSpec) -> Context:
    """The server enforces the registered shape, so we register one row that holds the payload and the trailer."""
    return Context(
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


class LmcacheStore:
    """`timeout` bounds a connect, the wait for a reply, and each MiB of a transfer."""

    def __init__(self, host: str, port: int, spec: ChunkSpec, *, timeout: float = 5.0) -> None:
        context = self._context(spec)
        self._client = Client(host, port, context, timeout)
        self._framing = framing(context.dtype_str, context.shape)
        # The server runs gets and puts on one thread by default, so more puts at once would only delay the gets.
        self._lookups, self._gets, self._puts = asyncio.Semaphore(2), asyncio.Semaphore(4), asyncio.Semaphore(1)

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        counts: list[int] = []
        for start in range(0, len(keys), BATCH):
            counts += await self._client.run(self._lookups, partial(self._count_versions, keys[start : start + BATCH]))
        return [count > 0 for count in counts]

    async def get(self, key: bytes, into: memoryview) -> bool:
        if into.nbytes != self._framing.size:
            return False
        loan = Loan(into)
        return await self._client.run(self._gets, partial(self._get, key, loan), loan)

    async def put(self, key: bytes, value: memoryview) -> None:
        if value.nbytes != self._framing.size:
            raise self._client.error(f"it takes chunks of {self._framing.size} bytes, not {value.nbytes}")
        loan = Loan(value)
        await self._client.run(self._puts, partial(self._put, key, loan), loan)

    async def aclose(self) -> None:
        await self._client.aclose()

    def _context(self, spec: ChunkSpec) -> Context:
        return chunk_context(spec)

    def _place(self, key: bytes) -> Place:
        return made_up_place(key)

    async def _count_versions(self, keys: Sequence[bytes], connection: Connection) -> list[int]:
        async with self._client.sessions(connection, [self._place(key) for key in keys]) as sessions:
            return [session.versions for session in sessions]

    async def _get(self, key: bytes, loan: Loan, connection: Connection) -> bool:
        async with self._client.sessions(connection, [self._place(key)]) as (session,):
            return await self._retrieve(connection, session, loan, _fill)

    async def _put(self, key: bytes, loan: Loan, connection: Connection) -> None:
        while True:
            async with self._client.sessions(connection, [self._place(key)]) as (session,):
                if session.versions == session.place.room == 1:
                    return  # a real prompt has no room for a replacement
                if await self._retrieve(connection, session, loan, _compare):
                    return
                if session.versions < MAX_VERSIONS:
                    await rpc.begin_store(
                        connection, session.version(session.versions), session.instance, self._framing
                    )
                    with loan.use() as value:
                        await connection.send(value)
                    await rpc.end_store(connection)
            if session.versions == MAX_VERSIONS:
                raise ProtocolError(f"a chunk with {MAX_VERSIONS} versions can't be replaced until it is evicted")
            (versions,) = await self._count_versions([key], connection)
            if versions <= session.versions:
                raise ProtocolError("it did not keep a chunk; it may be full")
            if versions == session.versions + 1:
                return
            # Ours filled a gap that eviction had left, and so brought an older version back into view.

    async def _retrieve(
        self,
        connection: Connection,
        session: Session,
        loan: Loan,
        read: Callable[[Connection, memoryview], Awaitable[bool]],
    ) -> bool:
        """Pass the current version to `read`, if there is one and it has our dtype and shape."""
        if not session.versions:
            return False
        current = session.version(session.versions - 1)
        loan.check()  # spares the server the work
        await rpc.begin_retrieve(connection, current, session.instance)
        session.locked, session.retrieved = session.versions - 1, current
        if (tail := await rpc.await_tensor(connection, self._framing)) is None:
            return False
        with loan.use() as buffer:
            result = await read(connection, buffer)
        await rpc.skip(connection, tail)
        return result


async def _fill(connection: Connection, into: memoryview) -> bool:
    await connection.receive(into)
    return True


async def _compare(connection: Connection, value: memoryview) -> bool:
    same = True
    for start in range(0, len(value), SLICE):
        ours = value[start : start + SLICE]
        theirs = bytearray(len(ours))
        await connection.receive(theirs)
        same = same and theirs == ours
        await asyncio.sleep(0)
    return same
