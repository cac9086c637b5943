"""Picks a transfer mode by asking the server, and keeps our layouts registered in it.

A `Registration` belongs to no event loop and no connection, so one store can hand it on to the next.
"""

import math
import time
from collections.abc import Callable, Iterable

from asyncllm.connectors.store import ProtocolError
from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.lmcache_zmq import cuda_ipc, rpc, shared_memory
from asyncllm.connectors.stores.lmcache_zmq.engine_driven import EngineDrivenTransport
from asyncllm.connectors.stores.lmcache_zmq.layout import Layout
from asyncllm.connectors.stores.lmcache_zmq.lmcache_driven import LmcacheDrivenTransport
from asyncllm.connectors.stores.lmcache_zmq.transport import Transport
from asyncllm.connectors.stores.lmcache_zmq.wire import ALIGNED_CHUNK_SIZE, Op, decode

# The server's engine_driven mode alone would do for us, but would shut out vLLM's workers on GPUs.
_REMEDY = "run lmcache 0.5.7.post1 as `lmcache server --supported-transfer-mode auto`, without --shm-name"
_CHUNK_SIZES = range(8, 16385)  # Eight tokens are the fewest that can hold a 32-byte digest of our key.
# The server begins no copy for a transport that is unregistered. One that it had begun gets this long to end.
LATE_COPY_SECONDS = 10.0

_Maker = Callable[["Registration", int], Transport]


class Registration:
    """One task may call `renew` or `unregister` at a time."""

    def __init__(self, chunk_layout: Layout) -> None:
        self.was_connected = False  # whether a store has called `connect` on it
        self._layouts = [chunk_layout]
        self._transport: Transport | None = None
        self._made_by: _Maker | None = None
        self._retired: list[Transport] = []  # These may still be registered, or in use by an exchange.
        self._unregistered: list[tuple[float, Transport]] = []  # each with when that was, oldest first
        self._cuda: cuda_ipc.CudaStaging | None = None
        self._renewed_at, self._rechecks_asked, self._rechecks_done = -math.inf, 0, 0

    @property
    def is_registered(self) -> bool:
        return bool(self._transport or self._retired)

    def current(self, layouts: Iterable[Layout], max_age: float) -> Transport | None:
        """The transport, unless `renew` is due."""
        transport = self._transport
        if transport is None or transport.is_spoiled or self._rechecks_asked != self._rechecks_done:
            return None
        is_fresh = time.monotonic() - self._renewed_at < max_age
        return transport if is_fresh and all(layout in transport.instances for layout in layouts) else None

    def require_renewal(self) -> None:
        """The server may have forgotten us. If it has also changed its mode, the next renewal finds that out."""
        self._renewed_at = -math.inf

    def recheck_modes(self) -> None:
        """The server may have restarted, so the next renewal also asks for the modes that it lacked before."""
        self._rechecks_asked += 1

    async def renew(self, connection: TcpConnection, layouts: Iterable[Layout]) -> Transport:
        staged_size, self._layouts = self._largest_size, list(dict.fromkeys([*self._layouts, *layouts]))
        if self._largest_size > staged_size:  # a draft model's chunk may be larger than its target's
            self._retire()
        self.require_renewal()
        rechecks, started = self._rechecks_asked, time.monotonic()
        chunk_size = await self._ask_chunk_size(connection)
        self._free_unregistered(before=started - LATE_COPY_SECONDS)
        transport = self._transport
        if transport and (transport.is_spoiled or transport.chunk_size != chunk_size):
            self._retire()
        try:
            transport = await self._choose(connection, chunk_size, ask_again=rechecks != self._rechecks_done)
        except rpc.UnusableError:
            await self._unregister_retired(connection)
            raise
        # If we die, the server keeps a registration for an hour. Once we have pinged, it keeps it for two minutes.
        await rpc.call(connection, [(Op.PING, instance) for instance in transport.instances.values()])
        await self._unregister_retired(connection)
        self._renewed_at, self._rechecks_done = started, rechecks
        return transport

    async def unregister(self, connection: TcpConnection) -> None:
        self._retire()
        await self._unregister_retired(connection)

    def close(self) -> None:
        """Free what it holds on this host."""
        self._retire()
        for transport in self._retired:
            transport.close()
        self._free_unregistered(before=math.inf)

    @property
    def _largest_size(self) -> int:
        return max(layout.size for layout in self._layouts)

    async def _ask_chunk_size(self, connection: TcpConnection) -> int:
        try:
            (result,) = await rpc.attempt(connection, [(ALIGNED_CHUNK_SIZE, 1)])
        except rpc.IgnoredError:
            objection = "it is 0.5.6 or older, and sends pickles, which are unsafe to load"
            raise ProtocolError(f"{objection}; {_REMEDY}") from None
        theirs, layout = decode(result, int), self._layouts[0]
        # A registration with the wrong chunk size would replace the shape that the model's other clients rely on.
        if not layout.is_row and theirs != (ours := layout.shape[2]):
            raise ProtocolError(
                f"its chunks have {theirs} tokens, not {ours}; to share them, use --kv-chunk-size {theirs}"
            )
        if theirs not in _CHUNK_SIZES:
            raise ProtocolError(f"its --chunk-size is {theirs}, not from {_CHUNK_SIZES[0]} to {_CHUNK_SIZES[-1]}")
        return theirs

    async def _choose(self, connection: TcpConnection, chunk_size: int, *, ask_again: bool) -> Transport:
        """The fastest transport that works. The one that we have is kept if it can be."""
        makers = self._makers()
        if not ask_again and self._made_by in makers and (kept := await self._register_again(connection)):
            return kept
        objections: list[rpc.UnusableError] = []
        for make in makers:
            if make is self._made_by and (kept := await self._register_again(connection)):
                return kept
            try:
                self._retired.append(transport := make(self, chunk_size))  # where it stays unless it works
                try:
                    await transport.register(connection, self._layouts)
                except BaseException:
                    transport.close()
                    raise
            except rpc.UnusableError as objection:
                objections.append(objection)
                if isinstance(objection, rpc.RefusedError):
                    self._retired.pop()
            else:
                self._retired.remove(transport)
                self._retire()
                self._transport, self._made_by = transport, make
                return transport
        self._retire()
        raise rpc.UnusableError(f"{_explain(objections)}; {_REMEDY}")

    async def _register_again(self, connection: TcpConnection) -> Transport | None:
        try:
            if self._transport is not None:
                await self._transport.register(connection, self._layouts)
        except rpc.UnusableError:
            self._retire()
        return self._transport

    def _makers(self) -> list[_Maker]:
        """Fastest first.

        Chunks that are shared with vLLM have no checksum, and in the lmcache_driven mode the server checks only their
        size. Some of vLLM's backends interleave K and V, in as many bytes, so that mode would give wrong tokens.
        """
        if not self._layouts[0].is_row:
            return [Registration._engine_driven]
        makers: list[_Maker] = [Registration._shared_memory, Registration._engine_driven]
        if cuda_ipc.engine_has_gpu() and not (self._cuda and self._cuda.has_failed):
            makers.insert(0, Registration._cuda_ipc)
        return makers

    def _cuda_ipc(self, chunk_size: int) -> Transport:
        try:
            self._cuda = cuda_ipc.CudaStaging(self._largest_size)
        except OSError as error:
            raise rpc.UnusableError(str(error)) from None
        return LmcacheDrivenTransport(chunk_size, self._cuda)

    def _shared_memory(self, chunk_size: int) -> Transport:
        try:
            return LmcacheDrivenTransport(chunk_size, shared_memory.StagingSegment(self._largest_size))
        except OSError as error:
            raise rpc.UnusableError(
                f"we can't make shared memory in {shared_memory.FOLDER} ({error.strerror})"
            ) from None

    def _engine_driven(self, chunk_size: int) -> Transport:
        return EngineDrivenTransport(chunk_size)

    def _retire(self) -> None:
        if (transport := self._transport) is not None:
            self._retired.append(transport)
            if not transport.is_busy:
                transport.close()  # Its successor may need the room.
        self._transport = self._made_by = None

    async def _unregister_retired(self, connection: TcpConnection) -> None:
        for transport in [each for each in self._retired if not each.is_busy]:
            transport.close()
            await transport.unregister(connection)
            self._retired.remove(transport)
            self._unregistered.append((time.monotonic(), transport))

    def _free_unregistered(self, before: float) -> None:
        while self._unregistered and self._unregistered[0][0] <= before:
            self._unregistered.pop(0)[1].free_rest()


def _explain(objections: list[rpc.UnusableError]) -> str:
    """`objections` has one for each transport that was tried, and the last is for the engine_driven mode."""
    *staged, last = objections
    if isinstance(last, rpc.IgnoredError):
        return "it ignored our registration, and its log says why"
    if not isinstance(last, rpc.RefusedError):
        return str(last)
    if not staged:
        return "it has only the lmcache_driven mode, which can't check the dtype or layout of chunks shared with vLLM"
    causes = [str(each) for each in staged if not isinstance(each, rpc.RefusedError)]
    return ", and ".join(["it has only the lmcache_driven mode", *causes])
