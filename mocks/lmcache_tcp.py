"""The server's side of lm://. It has the traps of LMCache 0.5.6, which `connectors.stores.lmcache_tcp` lists."""

from asyncllm.connectors.store import ProtocolError
from asyncllm.connectors.stores.lmcache_tcp.wire import REQUEST_SIZE, Command, ReplyHeader, RequestHeader
from asyncllm.mocks.faults import FaultInjector
from asyncllm.mocks.listener import Peer
from asyncllm.mocks.state import ServerState, StoredValue


async def serve(peer: Peer, state: ServerState) -> None:
    while len(header := await peer.read(REQUEST_SIZE)) == REQUEST_SIZE:
        try:
            request = RequestHeader.unpack(header)
        except ProtocolError:
            return  # The real server closes the connection without a reply.
        if request.command is Command.LIST:
            continue  # The real server never answers a LIST.
        injector = state.begin(peer, request.command.name.lower(), request.key)
        await (_put if request.command is Command.PUT else _answer)(request, injector, state)


async def _put(request: RequestHeader, injector: FaultInjector, state: ServerState) -> None:
    value = await injector.read(request.layout.length)
    if injector.has("evict"):
        state.evict(request.key)
    elif len(value) < request.layout.length:
        # The client closed in the middle of the value, which poisons the key. A reset would have raised instead.
        state.store(request.key, StoredValue(request.layout, None))
    else:
        state.store(request.key, StoredValue(request.layout, injector.corrupted(value, len(value) // 2)))


async def _answer(request: RequestHeader, injector: FaultInjector, state: ServerState) -> None:
    if injector.has("evict"):
        state.evict(request.key)
    entry = state.entries.get(request.key)
    if request.command is not Command.GET or entry is None:
        reply = ReplyHeader(entry is not None or request.command is Command.HEALTH)
        await injector.write(injector.corrupted(reply.pack(), 0))
    elif entry.value is None:
        await injector.write(ReplyHeader(True, entry.layout).pack())
        raise ConnectionAbortedError
    else:
        await injector.write(
            ReplyHeader(True, entry.layout).pack() + injector.corrupted(entry.value, len(entry.value) // 2)
        )
