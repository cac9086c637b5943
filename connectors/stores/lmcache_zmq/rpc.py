"""Single calls to LMCache's ZeroMQ server. Each needs a connection on which no earlier reply is still to come."""

from collections.abc import Sequence
from functools import partial

from msgspec.msgpack import encode

from asyncllm.connectors.store import ProtocolError
from asyncllm.connectors.stores import SLICE_BYTES
from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.lmcache_zmq import zmtp
from asyncllm.connectors.stores.lmcache_zmq.wire import (
    REFUSAL,
    CacheKey,
    EngineContext,
    Op,
    RegisterReply,
    TensorFraming,
    decode,
)

RpcRequest = tuple[Op, *tuple[object, ...]]

_REMEDY = "run lmcache 0.5.7.post1 as `lmcache server --supported-transfer-mode engine_driven`"
_CHUNK_SIZES = range(8, 16385)  # Eight tokens are the fewest that can hold a 32-byte digest of our key.


async def shake_hands(connection: TcpConnection) -> None:
    await connection.send(zmtp.hello(b"DEALER"))
    try:
        await zmtp.read_hello(partial(_read, connection))
    except TimeoutError as error:
        raise TimeoutError(f"{error} before its greeting; if it is lmcache_server, use lm://") from None


async def expect_chunk_size(connection: TcpConnection, ours: int) -> None:
    (result,) = await call(connection, [(Op.CHUNK_SIZE,)])
    if (theirs := decode(result, int)) != ours:
        raise ProtocolError(f"its chunks have {theirs} tokens, not {ours}; to share them, use --kv-chunk-size {theirs}")


async def register(connection: TcpConnection, context: EngineContext) -> int:
    """Register, check that the server is one that we can use, and return its chunk size. It is safe to repeat."""
    # An old server ignores a registration that it can't serve. These two requests are answered in order, so if the
    # second is answered first, we know that at once and need not wait for a timeout.
    await connection.send(_pack(0, (Op.REGISTER, context)) + _pack(1, (Op.CHUNK_SIZE,)))
    number, result = await _read_reply(connection)
    if number != 0:
        raise ProtocolError(f"it ignored the registration, so it is too old or in the wrong mode; {_REMEDY}")
    registered, chunk_size = decode(result, RegisterReply), decode((await _read_reply(connection))[1], int)
    if registered.null_block_id is None:
        objection = f"it is 0.5.6 or older, and sends pickles, which are unsafe to load; {_REMEDY}"
    elif registered.shm_name:
        objection = f"it hands chunks over in shared memory; {_REMEDY}, without --shm-name"
    elif chunk_size not in _CHUNK_SIZES:
        objection = f"its --chunk-size is {chunk_size}, not from {_CHUNK_SIZES[0]} to {_CHUNK_SIZES[-1]}"
    else:
        return chunk_size
    await call(connection, [(Op.UNREGISTER, context.instance_id)])
    raise ProtocolError(objection)


async def call(connection: TcpConnection, requests: Sequence[RpcRequest]) -> list[bytes]:
    """Send the requests together, and return their encoded results; nil is empty. They may be run in any order."""
    await connection.send(b"".join(_pack(number, request) for number, request in enumerate(requests)))
    results = dict([await _read_reply(connection) for _ in requests])
    if results.keys() != set(range(len(requests))):
        raise ProtocolError("it answered a request that was not made")
    return [results[number] for number in range(len(requests))]


async def begin_store(connection: TcpConnection, key: CacheKey, instance: int, framing: TensorFraming) -> None:
    """Next, send the tensor's data and call `end_store`. The server discards a message that is cut short."""
    tensor = zmtp.header(len(framing.stored) + framing.size, more=False) + framing.stored
    await connection.send(_pack(0, (Op.STORE, key, instance), more=True) + tensor)


async def end_store(connection: TcpConnection) -> None:
    await _read_reply(connection)  # The reply is always "true". Only a lookup tells whether the chunk was kept.


async def begin_retrieve(connection: TcpConnection, key: CacheKey, instance: int) -> None:
    await connection.send(_pack(0, (Op.RETRIEVE, key, instance)))


async def await_tensor(connection: TcpConnection, framing: TensorFraming) -> int | None:
    """Read a retrieve's reply up to the tensor's data, and return how many bytes to `skip` after that data.

    If the reply has no tensor, or one of another dtype or shape, read all of it and return None.
    """
    if await _read_heading(connection) != (0, True):
        raise ProtocolError("it answered a retrieve with something else")
    size, more = await zmtp.read_header(partial(_read, connection))
    if more or size > 2 * framing.size + zmtp.SMALL_FRAME:
        raise ProtocolError(f"it announced {size} bytes for a chunk of {framing.size}")
    head = await _read(connection, min(size, len(framing.retrieved)))
    if head == framing.retrieved and size - len(head) >= framing.size:
        return size - len(head) - framing.size
    await skip(connection, size - len(head))
    return None


async def skip(connection: TcpConnection, count: int) -> None:
    for start in range(0, count, SLICE_BYTES):
        await connection.receive(bytearray(min(SLICE_BYTES, count - start)))


def _pack(number: int, request: RpcRequest, *, more: bool = False) -> bytes:
    return zmtp.message([encode(part) for part in (number, *request)], more=more)


async def _read_heading(connection: TcpConnection) -> tuple[int, bool]:
    """The number of the request that is answered, and whether a result follows."""
    number, _ = await zmtp.read_frame(partial(_read, connection))
    operation, more = await zmtp.read_frame(partial(_read, connection))
    if operation == REFUSAL:
        raise ProtocolError(f"it is in the wrong mode; {_REMEDY}")
    return decode(number, int), more


async def _read_reply(connection: TcpConnection) -> tuple[int, bytes]:
    number, more = await _read_heading(connection)
    return number, (await zmtp.read_frame(partial(_read, connection)))[0] if more else b""


async def _read(connection: TcpConnection, count: int) -> bytes:
    data = bytearray(count)
    await connection.receive(data)
    return bytes(data)
