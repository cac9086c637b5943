"""The server's side of lmcache://, with the traps of LMCache 0.5.7.

Like the real server, it never overwrites a chunk, and says that a store went well whether or not it did. It keeps locks
and sessions when a connection closes. A lookup misses if its model is not registered, and a request that it can't
serve gets no reply. In the lmcache_driven mode it takes a client's shared memory or its GPU's, where the real one
takes only that of its own kind of device.
"""

from collections import Counter
from contextlib import suppress
from functools import partial
from hashlib import sha256

import msgspec
from msgspec.msgpack import Ext, encode

from asyncllm.connectors.chunk import ITEM_SIZE
from asyncllm.connectors.store import ProtocolError
from asyncllm.connectors.stores.lmcache_tcp.wire import ValueLayout
from asyncllm.connectors.stores.lmcache_zmq import zmtp
from asyncllm.connectors.stores.lmcache_zmq.wire import (
    ALIGNED_CHUNK_SIZE,
    NOT_RETRIEVED,
    NULL_BLOCK,
    REFUSAL,
    RETRIEVED_TAIL,
    CacheKey,
    CopyReply,
    CudaDescriptor,
    EngineContext,
    Op,
    RegisterReply,
    ShmDescriptor,
    decode,
    framing,
)
from asyncllm.mocks.blocks import Blocks, open_blocks
from asyncllm.mocks.faults import FaultInjector
from asyncllm.mocks.listener import Peer
from asyncllm.mocks.state import Registration, ServerState, StoredValue

CHUNK_SIZE = 256

_LACKS = {
    "engine_driven": {Op.REGISTER_BLOCKS, Op.UNREGISTER_BLOCKS, Op.STORE_BLOCK, Op.RETRIEVE_BLOCK},
    "lmcache_driven": {Op.REGISTER, Op.UNREGISTER, Op.STORE, Op.RETRIEVE, Op.END_RETRIEVE},
    "auto": set(),
}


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
    match operation := Op.CHUNK_SIZE if heading[1] == encode(ALIGNED_CHUNK_SIZE) else decode(heading[1], int):
        case _ if operation not in set(Op) - _LACKS[state.transfer_mode]:
            if operation == Op.STORE:
                await _read(peer, (await zmtp.read_header(partial(_read, peer)))[0])
            await peer.write(zmtp.message([heading[0], REFUSAL, encode({"code": "operation_not_enabled"})]))
        case Op.STORE_BLOCK | Op.RETRIEVE_BLOCK:
            success, blocks = await _copy_block(peer, state, operation, arguments), _blocks(state, arguments)
            reply = CopyReply(blocks.copied_event() if blocks else b"", success)
            await peer.write(zmtp.message([*heading, encode(reply)]))
        case Op.LOOKUP:
            await _look_up(peer, state, heading, decode(arguments[0], CacheKey))
        case Op.STORE:
            await _store(peer, state, heading, decode(arguments[0], CacheKey), decode(arguments[1], int))
        case Op.RETRIEVE:
            await _retrieve(peer, state, heading, decode(arguments[0], CacheKey), decode(arguments[1], int))
        case Op.PING:
            injector = state.begin(peer, "health")
            await injector.write(zmtp.message([injector.corrupted(heading[0], 0), heading[1], encode(True)]))
        case _:
            with state.changing():
                result = _run_control_operation(state, operation, arguments)
            await peer.write(zmtp.message(heading if result is None else [*heading, encode(result)]))


def _run_control_operation(state: ServerState, operation: int, arguments: list[bytes]) -> object:
    """Run one of the operations that no fault applies to, and return its result."""
    match operation:
        case Op.CHUNK_SIZE:
            return CHUNK_SIZE
        case Op.REGISTER:
            context = decode(arguments[0], EngineContext)
            registration = Registration(context.model_name, context.dtype_str, context.shape)
            state.registrations.setdefault(context.instance_id, registration)
            return RegisterReply(shm_name="")
        case Op.REGISTER_BLOCKS:
            if (instance := decode(arguments[0], int)) not in state.registrations:
                state.registrations[instance] = _map_blocks(decode(arguments[2], str), arguments[1])
        case Op.UNREGISTER | Op.UNREGISTER_BLOCKS:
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
        _, dtype, shape, _ = state.registrations[instance]
        expected = framing(dtype, shape)
        if not tensor.startswith(expected.stored) or size != len(expected.stored) + expected.size:
            return
        _keep(state, key, injector, tensor[len(expected.stored) :])
    await peer.write(zmtp.message([*heading, encode(True)]))


async def _retrieve(peer: Peer, state: ServerState, heading: list[bytes], key: CacheKey, instance: int) -> None:
    (name,) = _names(key)
    injector = state.begin(peer, "get", name)
    _, dtype, shape, _ = state.registrations[instance]
    result = NOT_RETRIEVED
    if (value := _take(state, key, injector)) is not None:
        result = framing(dtype, shape).retrieved + value + RETRIEVED_TAIL
    await injector.write(zmtp.message([*heading, result]))


def _map_blocks(model: str, descriptors: bytes) -> Registration:
    (extension,) = decode(descriptors, list[Ext])
    try:
        descriptor = msgspec.msgpack.decode(extension.data, type=ShmDescriptor | CudaDescriptor)
        return Registration(model, descriptor.metadata.dtype, descriptor.metadata.shape, open_blocks(descriptor))
    except (OSError, msgspec.DecodeError) as error:
        raise LookupError from error


def _blocks(state: ServerState, arguments: list[bytes]) -> Blocks | None:
    registration = state.registrations.get(decode(arguments[1], int))
    return registration.blocks if registration else None


async def _copy_block(peer: Peer, state: ServerState, operation: int, arguments: list[bytes]) -> bool:
    key, ((index,),) = decode(arguments[0], CacheKey), decode(arguments[2], list[list[int]])
    if (blocks := _blocks(state, arguments)) is None:
        return False
    if operation == Op.STORE_BLOCK and index == NULL_BLOCK:
        return True
    blocks.wait_for(decode(arguments[3], bytes))
    _, dtype, shape, _ = state.registrations[decode(arguments[1], int)]
    size, (name,) = shape[-1] * ITEM_SIZE[dtype], _names(key)
    if operation == Op.STORE_BLOCK:
        injector = state.begin(peer, "put", name)
        parts = [blocks.read(index * size + part.start, part.stop - part.start) async for part in injector.parts(size)]
        _keep(state, key, injector, b"".join(parts))
        return True
    injector = state.begin(peer, "get", name)
    value = _take(state, key, injector) or b""
    async for part in injector.parts(size):
        if len(value) == size and (some := value[part]):
            blocks.write(index * size + part.start, some)
    return len(value) == size


def _keep(state: ServerState, key: CacheKey, injector: FaultInjector, value: bytes) -> None:
    (name,) = _names(key)
    with state.changing():
        state.sessions.setdefault(key.request_id, [])
        if not injector.has("evict"):
            stored = StoredValue(ValueLayout(len(value)), injector.corrupted(value, len(value) // 2))
            state.entries.setdefault(name, stored)


def _take(state: ServerState, key: CacheKey, injector: FaultInjector) -> bytes | None:
    """The value, if a lookup has locked it. This frees that lock."""
    (name,) = _names(key)
    with state.changing():
        if injector.has("evict"):
            state.evict(name)
        entry = state.entries.get(name) if state.locks[name] else None
        state.locks -= Counter([name])
        state.sessions.setdefault(key.request_id, [])
    return None if entry is None or entry.value is None else injector.corrupted(entry.value, len(entry.value) // 2)


def _names(key: CacheKey) -> list[str]:
    ends = range(key.start + CHUNK_SIZE, key.end + 1, CHUNK_SIZE)
    return [f"{key.model_name}@{sha256(key.token_bytes[: 4 * end]).hexdigest()}{key.cache_salt}" for end in ends]


async def _read(peer: Peer, count: int) -> bytes:
    if len(data := await peer.read(count)) < count:
        raise ConnectionAbortedError
    return bytes(data)
