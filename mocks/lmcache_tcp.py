"""The server's side of lm://, with the traps of LMCache 0.5.6."""

from asyncllm.connectors.store import ProtocolError
from asyncllm.connectors.stores.lmcache_tcp.wire import REQUEST_SIZE, Command, Reply, Request
from asyncllm.mocks.faults import Strike
from asyncllm.mocks.listener import Peer
from asyncllm.mocks.state import Entry, State


async def serve(peer: Peer, state: State) -> None:
    while len(header := await peer.read(REQUEST_SIZE)) == REQUEST_SIZE:
        try:
            request = Request.unpack(header)
        except ProtocolError:
            return  # the real server closes without a word
        if request.command is Command.LIST:
            continue  # and never answers this
        strike = state.begin(peer, request.command.name.lower(), request.key)
        await (_put if request.command is Command.PUT else _answer)(request, strike, state)


async def _put(request: Request, strike: Strike, state: State) -> None:
    value = await strike.read(request.layout.length)
    if strike.has("evict"):
        state.evict(request.key)
    elif len(value) < request.layout.length:
        state.store(request.key, Entry(request.layout, None))  # closed in mid-value; a reset would have raised
    else:
        state.store(request.key, Entry(request.layout, strike.corrupted(value, len(value) // 2)))


async def _answer(request: Request, strike: Strike, state: State) -> None:
    if strike.has("evict"):
        state.evict(request.key)
    entry = state.entries.get(request.key)
    if request.command is not Command.GET or entry is None:
        reply = Reply(entry is not None or request.command is Command.HEALTH)
        await strike.write(strike.corrupted(reply.pack(), 0))
    elif entry.value is None:
        await strike.write(Reply(True, entry.layout).pack())
        raise ConnectionAbortedError
    else:
        await strike.write(Reply(True, entry.layout).pack() + strike.corrupted(entry.value, len(entry.value) // 2))
