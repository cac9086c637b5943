"""The server's side of lmcache://, with the traps of LMCache 0.5.7.

Like the real server, it never overwrites a chunk, and says that a store went well whether or not it did. It keeps locks
and sessions when a connection closes. A lookup misses if its model is not registered, and a request that it can't
serve gets no reply.
"""

from collections import Counter
from contextlib import suppress
from functools import partial
from hashlib import sha256

from msgspec.msgpack import encode

from asyncllm.connectors.store import ProtocolError
from asyncllm.connectors.stores.lmcache_tcp.wire import ValueLayout
from asyncllm.connectors.stores.lmcache_zmq import zmtp
from asyncllm.connectors.stores.lmcache_zmq.wire import (
    NOT_RETRIEVED,
    REFUSAL,
    RETRIEVED_TAIL,
    CacheKey,
    EngineContext,
    Op,
    RegisterReply,
    decode,
    framing,
)
from asyncllm.mocks.listener import Peer
from asyncllm.mocks.state import Registration, ServerState, StoredValue

CHUNK_SIZE = 256


async def serve(peer: Peer, state: ServerState) -> None:
    read = partial(_read, peer)
    await peer.write(zmtp.hello(b"ROUTER"))
    with suppress(ProtocolError):
        await zmtp.read_hello(read)
        while True:
            frames: list[bytes] = []
            more = True
            # A STORE's last frame, the tensor, is left for `_store` to read, so that a fault can interrupt it.
            while more and not (len(frames) == 4 and frames[1] == encode(Op.STORE)):
                frame, more = await zmtp.read_frame(read)
                frames.append(frame)
            # A client that is not registered, or sends the wrong number of arguments, gets no reply.
            with suppress(LookupError, ValueError):
                await _answer(peer, state, frames[:2], frames[2:])


async def _answer(peer: Peer, state: ServerState, heading: list[bytes], arguments: list[bytes]) -> None:
    match operation := decode(heading[1], int):
        case Op.LOOKUP:
            await _look_up(peer, state, heading, decode(arguments[0], CacheKey))
        case Op.STORE:
            await _store(peer, state, heading, decode(arguments[0], CacheKey), decode(arguments[1], int))
        case Op.RETRIEVE:
            await _retrieve(peer, state, heading, decode(arguments[0], CacheKey), decode(arguments[1], int))
        case Op.PING:
            injector = state.begin(peer, "health")
            await injector.write(zmtp.message([injector.corrupted(heading[0], 0), heading[1], encode(True)]))
        case _ if operation in set(Op):
            with state.changing():
                result = _run_control_operation(state, operation, arguments)
            await peer.write(zmtp.message(heading if result is None else [*heading, encode(result)]))
        case _:
            await peer.write(zmtp.message([heading[0], REFUSAL, encode({"code": "operation_not_enabled"})]))


def _run_control_operation(state: ServerState, operation: int, arguments: list[bytes]) -> object:
    """Run one of the operations that no fault applies to, and return its result."""
    match operation:
        case Op.CHUNK_SIZE:
            return CHUNK_SIZE
        case Op.REGISTER:
            context = decode(arguments[0], EngineContext)
            registration = Registration(context.model_name, context.dtype_str, context.shape)
            state.registrations.setdefault(context.instance_id, registration)
            return RegisterReply(shm_name="", null_block_id=0)
        case Op.UNREGISTER:
            state.registrations.pop(decode(arguments[0], int), None)
        case Op.WAIT_FOR_LOOKUP:
            return len(state.sessions.get(decode(arguments[0], str), []))
        case Op.FREE_LOCKS:
            key = decode(arguments[0], CacheKey)
            state.locks -= Counter(set(_names(key)) & set(state.sessions.setdefault(key.request_id, [])))
        case Op.END_RETRIEVE:
            state.sessions.setdefault(decode(arguments[0], CacheKey).request_id, [])
            return True
        case Op.END_SESSION:
            state.sessions.pop(decode(arguments[0], str), None)
    return None


async def _look_up(peer: Peer, state: ServerState, heading: list[bytes], key: CacheKey) -> None:
    names = _names(key)
    injector = state.begin(peer, "exist", names[0])
    with state.changing():
        if injector.has("evict"):
            state.evict(names[0])
        registered = any(each.model == key.model_name for each in state.registrations.values())
        found = names[: [*(registered and name in state.entries for name in names), False].index(False)]
        # The real server counts the chunks before `start` as found.
        state.sessions[key.request_id] = [""] * (key.start // CHUNK_SIZE) + found
        state.locks.update(found)
    await injector.write(zmtp.message([injector.corrupted(heading[0], 0), heading[1]]))


async def _store(peer: Peer, state: ServerState, heading: list[bytes], key: CacheKey, instance: int) -> None:
    size, _ = await zmtp.read_header(partial(_read, peer))
    (name,) = _names(key)
    injector = state.begin(peer, "put", name)
    if len(tensor := await injector.read(size)) < size:
        raise ConnectionAbortedError
    with state.changing():
        _, dtype, shape = state.registrations[instance]
        expected = framing(dtype, shape)
        if not tensor.startswith(expected.stored) or size != len(expected.stored) + expected.size:
            return
        state.sessions.setdefault(key.request_id, [])
        if not injector.has("evict"):
            value = injector.corrupted(tensor[len(expected.stored) :], expected.size // 2)
            state.entries.setdefault(name, StoredValue(ValueLayout(expected.size), value))
    await peer.write(zmtp.message([*heading, encode(True)]))


async def _retrieve(peer: Peer, state: ServerState, heading: list[bytes], key: CacheKey, instance: int) -> None:
    (name,) = _names(key)
    injector = state.begin(peer, "get", name)
    with state.changing():
        _, dtype, shape = state.registrations[instance]
        if injector.has("evict"):
            state.evict(name)
        entry = state.entries.get(name) if state.locks[name] else None
        state.locks -= Counter([name])
        state.sessions.setdefault(key.request_id, [])
    result = NOT_RETRIEVED
    if entry is not None and entry.value is not None:
        result = (
            framing(dtype, shape).retrieved + injector.corrupted(entry.value, len(entry.value) // 2) + RETRIEVED_TAIL
        )
    await injector.write(zmtp.message([*heading, result]))


def _names(key: CacheKey) -> list[str]:
    ends = range(key.start + CHUNK_SIZE, key.end + 1, CHUNK_SIZE)
    return [f"{key.model_name}@{sha256(key.token_bytes[: 4 * end]).hexdigest()}{key.cache_salt}" for end in ends]


async def _read(peer: Peer, count: int) -> bytes:
    if len(data := await peer.read(count)) < count:
        raise ConnectionAbortedError
    return bytes(data)
