"""The lmcache_driven mode, the server's default, in which it copies between its memory and an engine's KV blocks.

The blocks that we register are those of a staging area. So the server never touches a caller's buffer: a call can be
cancelled at any time, and what arrives is checked before the engine uses it.
"""

import asyncio
from collections.abc import Sequence

from msgspec.msgpack import Ext, encode

from asyncllm.connectors import chunk
from asyncllm.connectors.store import ProtocolError
from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.lmcache_zmq import rpc
from asyncllm.connectors.stores.lmcache_zmq.buffers import BorrowedBuffer, Consumer, copy_in_slices, source_at
from asyncllm.connectors.stores.lmcache_zmq.layout import BLOCK_DTYPE, Layout
from asyncllm.connectors.stores.lmcache_zmq.session import ChunkAddress, LookupSession
from asyncllm.connectors.stores.lmcache_zmq.staging import Slots, StagingArea
from asyncllm.connectors.stores.lmcache_zmq.transport import Transport
from asyncllm.connectors.stores.lmcache_zmq.wire import (
    DESCRIPTOR_TYPE,
    NULL_BLOCK,
    CacheKey,
    CopyReply,
    LayerGroup,
    Op,
    TensorView,
    decode,
)

_NO_INSTANCE = -1
_COPY_SECONDS = 5.0  # for a GPU to finish a copy that the server has said it began


class LmcacheDrivenTransport(Transport):
    # The server publishes what it has copied from another thread, which looks for work every 5 ms.
    confirm_delays = (0.006, 0.006, 0.02, 0.1, 0.4)
    _unregister_op = Op.UNREGISTER_BLOCKS

    def __init__(self, chunk_size: int, area: StagingArea) -> None:
        super().__init__(chunk_size)
        self._area, self._slots = area, Slots(area.span)
        self._server_can_copy = False

    @property
    def description(self) -> str:
        return f"lmcache_driven, through {self._area.kind}"

    @property
    def is_spoiled(self) -> bool:
        return self._slots.is_spoiled

    @property
    def is_busy(self) -> bool:
        return bool(self._slots.taken)

    async def register(self, connection: TcpConnection, layouts: Sequence[Layout]) -> None:
        if not self._server_can_copy:
            await self._check_server_can_copy(connection, layouts[0])
        await self._register(connection, layouts)

    async def store(self, connection: TcpConnection, session: LookupSession, borrowed: BorrowedBuffer) -> None:
        layout = session.address.layout
        async with self._slots.take(layout.size) as slot:
            with borrowed.use() as value:
                await copy_in_slices(self._area.write, slot.start, value)
            async with self._slots.lend_to_server(slot):
                stored = await self._let_copy(connection, slot, Op.STORE_BLOCK, session.begin_store(), layout)
            if not stored:
                raise ProtocolError("it failed to store a chunk, and its log says why")

    async def retrieve(
        self, connection: TcpConnection, session: LookupSession, borrowed: BorrowedBuffer, consume: Consumer
    ) -> bool:
        layout = session.address.layout
        async with self._slots.take(layout.size) as slot:
            async with self._slots.lend_to_server(slot):
                found = await self._let_copy(connection, slot, Op.RETRIEVE_BLOCK, session.begin_retrieve(), layout)
            if not found:
                return False
            with borrowed.use() as buffer:
                return await consume(source_at(self._area.read, slot.start), buffer)

    def close(self) -> None:
        self._area.close(self._slots.close())

    def free_rest(self) -> None:
        self._area.free_rest()

    async def _let_copy(self, connection: TcpConnection, slot: range, op: Op, key: CacheKey, layout: Layout) -> bool:
        block = 1 + (slot.start - self._area.span.start) // len(slot)
        (result,) = await rpc.call(connection, [self._request(op, key, self._instance(layout), block)])
        reply = decode(result, CopyReply)
        async with asyncio.timeout(_COPY_SECONDS):
            await self._area.wait_for(reply.event)
        return reply.success

    async def _check_server_can_copy(self, connection: TcpConnection, layout: Layout) -> None:
        """A server on a GPU lets us register shared memory, but raises at each copy. A store of nothing shows that."""
        await self._register(connection, [layout])
        session = LookupSession(ChunkAddress(layout, b"", 0, 1), self.chunk_size)
        probe, marker = (
            self._request(Op.STORE_BLOCK, session.begin_store(), instance, NULL_BLOCK)
            for instance in (self._instance(layout), _NO_INSTANCE)
        )
        try:
            await rpc.attempt(connection, [probe], marker)
        except rpc.IgnoredError:
            await rpc.call(connection, [(Op.END_SESSION, session.id)])
            raise rpc.UnusableError(f"it can't copy through {self._area.kind}, as when only it has a GPU") from None
        await rpc.call(connection, [(Op.END_SESSION, session.id)])
        try:
            await self._area.reserve()
        except OSError as error:
            raise rpc.UnusableError(str(error)) from None
        self._server_can_copy = True

    async def _register(self, connection: TcpConnection, layouts: Sequence[Layout]) -> None:
        # A block holds one row, but we say that it stands for a whole chunk's tokens, as compressed KV does. That frees
        # a row's length from having to be a multiple of the chunk size.
        groups = [LayerGroup(self.chunk_size)]
        requests: list[rpc.RpcRequest] = [
            (Op.REGISTER_BLOCKS, self._instance(each), [self._blocks(each)], each.model, 1, "vllm", {}, groups)
            for each in layouts
        ]
        try:
            await rpc.attempt(connection, requests)
        except rpc.IgnoredError:
            where = "on another host, in another container or run by another user"
            raise rpc.UnusableError(f"it can't reach us through {self._area.kind}, as when it is {where}") from None

    def _blocks(self, layout: Layout) -> Ext:
        """The area as the KV of one layer, whose null block lies just before the span."""
        span, items = self._area.span, layout.block_items
        start = (span.start - layout.size) // chunk.ITEM_SIZE[BLOCK_DTYPE]
        shape = (1 + len(span) // layout.size, 1, items)
        view = TensorView(BLOCK_DTYPE, shape, (items, items, 1), start, self._area.device)
        return Ext(DESCRIPTOR_TYPE, encode(self._area.descriptor(view)))

    def _request(self, op: Op, key: CacheKey, instance: int, block: int) -> rpc.RpcRequest:
        request = (op, key, instance, [[block]], self._area.event)
        return (*request, 0) if op is Op.RETRIEVE_BLOCK else request  # A retrieve also says how many tokens to skip.
