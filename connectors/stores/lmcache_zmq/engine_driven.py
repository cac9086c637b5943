"""The engine_driven mode, in which the client moves the bytes.

They travel inline, on the socket. A server that was started with --shm-name instead answers a retrieve with a place in
its pool, which we read from. We store inline even then. Writing to the pool would be faster, but the server publishes
whatever a writer has left there when it dies, and we would be writing to wherever a server points.
"""

import secrets
from collections.abc import Sequence

from asyncllm.connectors.store import ProtocolError
from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.lmcache_zmq import rpc
from asyncllm.connectors.stores.lmcache_zmq.buffers import BorrowedBuffer, Consumer, compare, source_at
from asyncllm.connectors.stores.lmcache_zmq.layout import Layout
from asyncllm.connectors.stores.lmcache_zmq.session import ChunkAddress, LookupSession, end_sessions, look_up
from asyncllm.connectors.stores.lmcache_zmq.shared_memory import ServerPool
from asyncllm.connectors.stores.lmcache_zmq.transport import Transport
from asyncllm.connectors.stores.lmcache_zmq.wire import EngineContext, Op, PoolReply, RegisterReply, decode, framing

_PROBE = Layout("asyncllm-probe", "float32", (1, 1, 8))
_PROBE_SECONDS = 2.0


class EngineDrivenTransport(Transport):
    confirm_delays = (0.0,)
    _unregister_op = Op.UNREGISTER

    def __init__(self, chunk_size: int) -> None:
        super().__init__(chunk_size)
        self._pool: ServerPool | None = None
        self._pool_name: str | None = None  # what the server last said, once that has been checked

    @property
    def description(self) -> str:
        return "engine_driven, through the server's shared memory" if self._pool else "engine_driven, over TCP"

    async def register(self, connection: TcpConnection, layouts: Sequence[Layout]) -> None:
        name = await self._register(connection, layouts)
        if name == self._pool_name and (self._pool is None or self._pool.is_current):
            return
        self.close()
        if name:
            await self._open_pool(connection, name)
        self._pool_name = name

    async def store(self, connection: TcpConnection, session: LookupSession, borrowed: BorrowedBuffer) -> None:
        layout = session.address.layout
        instance, tensor = self._instance(layout), framing(layout.dtype, layout.shape)
        await rpc.begin_store(connection, session.begin_store(), instance, tensor)
        with borrowed.use() as value:
            await connection.send(value)
        await rpc.end_store(connection)

    async def retrieve(
        self, connection: TcpConnection, session: LookupSession, borrowed: BorrowedBuffer, consume: Consumer
    ) -> bool:
        layout = session.address.layout
        key, instance = session.retrieved = session.begin_retrieve(), self._instance(layout)
        if (pool := self._pool) is not None:
            (result,) = await rpc.call(connection, [(Op.RETRIEVE, key, instance)])
            if (offset := _offset_in_pool(decode(result, PoolReply), layout, pool.size)) is None:
                return False
            with borrowed.use() as buffer:
                return await consume(source_at(pool.read, offset), buffer)
        await rpc.begin_retrieve(connection, key, instance)
        if (rest := await rpc.await_tensor(connection, [framing(*form) for form in layout.forms])) is None:
            return False
        with borrowed.use() as buffer:
            consumed = await consume(connection.receive, buffer)
        await rpc.skip(connection, rest)
        return consumed

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = self._pool_name = None

    def free_rest(self) -> None:
        """The server is lent no memory of ours."""

    async def _register(self, connection: TcpConnection, layouts: Sequence[Layout]) -> str:
        """Returns the name of the server's pool, if it has one."""
        results = await rpc.attempt(connection, [(Op.REGISTER, self._context(layout)) for layout in layouts])
        return decode(results[0], RegisterReply).shm_name

    def _context(self, layout: Layout) -> EngineContext:
        layers, rows, width = layout.shape[-3:]
        return EngineContext(
            self._instance(layout), layout.model, layers, rows, width, layout.dtype, layout.is_row, 1, 1
        )

    async def _open_pool(self, connection: TcpConnection, name: str) -> None:
        """A pool of that name on this host may be another server's, so we store random bytes and look for them."""
        try:
            self._pool = ServerPool(name)
        except OSError as error:
            raise rpc.UnusableError(f"its --shm-name pool can't be opened here ({error.strerror or error})") from None
        await self._register(connection, [_PROBE])
        session = LookupSession(ChunkAddress(_PROBE, secrets.token_bytes(32), 0, 1), self.chunk_size)
        value = BorrowedBuffer(memoryview(secrets.token_bytes(_PROBE.size)))
        await self.store(connection, session, value)
        await look_up(connection, [session], _PROBE_SECONDS)
        same = session.versions and await self.retrieve(connection, session, value, compare)
        await end_sessions(connection, [session])
        await rpc.call(connection, [(Op.UNREGISTER, self.instances.pop(_PROBE))])
        if not session.versions:
            raise ProtocolError("it did not keep a probe of its shared memory; it may be full")
        if not same:
            raise rpc.UnusableError("the pool here that has its --shm-name is another server's")


def _offset_in_pool(reply: PoolReply, layout: Layout, pool_size: int) -> int | None:
    if not reply.success:
        return None
    if len(reply.context.slots) != 1:
        raise ProtocolError(f"it named {len(reply.context.slots)} places in its pool for one chunk")
    (slot,) = reply.context.slots
    if (slot.dtype, slot.shape) not in layout.forms:
        return None
    if slot.length != layout.size or not 0 <= slot.offset <= pool_size - layout.size:
        raise ProtocolError(f"it put a chunk of {layout.size} bytes in {slot.length} at {slot.offset} of {pool_size}")
    return slot.offset
