"""Single calls to LMCache's ZeroMQ server. Each needs a connection on which no earlier reply is still to come."""

from collections.abc import Sequence
from functools import partial
from io import BytesIO

from msgspec.msgpack import encode

from asyncllm.connectors.store import ProtocolError
from asyncllm.connectors.stores import SLICE_BYTES
from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.lmcache_zmq import zmtp
from asyncllm.connectors.stores.lmcache_zmq.wire import REFUSAL, CacheKey, Op, TensorFraming, decode

RpcRequest = tuple[Op | str, *tuple[object, ...]]


class UnusableError(ProtocolError):
    """The server can't be used in one way, but may be in another. The connection is still in order."""


class RefusedError(UnusableError):
    """The server's mode lacks the operation."""


class IgnoredError(UnusableError):
    """The request made the server raise, and only its log says why."""


async def shake_hands(connection: TcpConnection) -> None:
    await connection.send(zmtp.hello(b"DEALER"))
    try:
        await zmtp.read_hello(partial(_read, connection))
    except TimeoutError as error:
        raise TimeoutError(f"{error} before its greeting; if it is lmcache_server, use lm://") from None


async def attempt(
    connection: TcpConnection, requests: Sequence[RpcRequest], marker: RpcRequest = (Op.CHUNK_SIZE,)
) -> list[bytes]:
    """Like `call`, for requests that the server may refuse or ignore.

    The marker is a request that is always answered, by the same thread of the server as the others. It is sent last, so
    its answer tells us that no other is to come, and we need not wait for a timeout.
    """
    await connection.send(b"".join(_pack(number, request) for number, request in enumerate([*requests, marker])))
    results: dict[int, bytes | None] = {}
    while len(requests) not in results:
        number, result = await _read_reply(connection)
        if number in results or not 0 <= number <= len(requests):
            raise ProtocolError("it answered a request that was not made")
        results[number] = result
    if None in results.values():
        raise RefusedError
    if len(results) <= len(requests):
        raise IgnoredError
    return [results[number] or b"" for number in range(len(requests))]


async def call(connection: TcpConnection, requests: Sequence[RpcRequest]) -> list[bytes]:
    """Send the requests together, and return their encoded results; nil is empty. They may be run in any order."""
    await connection.send(b"".join(_pack(number, request) for number, request in enumerate(requests)))
    results = dict([await _read_reply(connection) for _ in requests])
    if results.keys() != set(range(len(requests))):
        raise ProtocolError("it answered a request that was not made")
    if None in results.values():
        raise RefusedError("it no longer has the transfer mode that it had")
    return [results[number] or b"" for number in range(len(requests))]


async def begin_store(connection: TcpConnection, key: CacheKey, instance: int, framing: TensorFraming) -> None:
    """Next, send the tensor's data and call `end_store`. The server discards a message that is cut short."""
    tensor = zmtp.header(len(framing.stored) + framing.size, more=False) + framing.stored
    await connection.send(_pack(0, (Op.STORE, key, instance), more=True) + tensor)


async def end_store(connection: TcpConnection) -> None:
    await _read_reply(connection)  # The reply is always "true". Only a lookup tells whether the chunk was kept.


async def begin_retrieve(connection: TcpConnection, key: CacheKey, instance: int) -> None:
    await connection.send(_pack(0, (Op.RETRIEVE, key, instance)))


async def await_tensor(connection: TcpConnection, framings: Sequence[TensorFraming]) -> int | None:
    """Read a retrieve's reply up to the tensor's data, and return how many bytes to `skip` after that data.

    If the reply has no tensor, or one that has none of these framings, read all of it and return None.
    """
    if await _read_heading(connection) != (0, False, True):
        raise ProtocolError("it answered a retrieve with something else")
    size, more = await zmtp.read_header(partial(_read, connection))
    if more or size > 2 * framings[0].size + zmtp.SMALL_FRAME:
        raise ProtocolError(f"it announced {size} bytes for a chunk of {framings[0].size}")
    head = b""
    for framing in sorted(framings, key=lambda each: len(each.retrieved)):
        if (rest := size - len(framing.retrieved) - framing.size) >= 0:
            head += await _read(connection, len(framing.retrieved) - len(head))
            if head == framing.retrieved:
                return rest
    await skip(connection, size - len(head))
    return None


async def skip(connection: TcpConnection, count: int) -> None:
    for start in range(0, count, SLICE_BYTES):
        await connection.receive(bytearray(min(SLICE_BYTES, count - start)))


def _pack(number: int, request: RpcRequest, *, more: bool = False) -> bytes:
    return zmtp.message([encode(part) for part in (number, *request)], more=more)


async def _read_heading(connection: TcpConnection) -> tuple[int, bool, bool]:
    """The number of the request that is answered, whether it was refused, and whether a result follows."""
    # One read takes what most headings have in all: two frames, each of two bytes of header and one of content.
    ahead = BytesIO(await _read(connection, 6))

    async def read(count: int) -> bytes:
        data = ahead.read(count)
        return data if len(data) == count else data + await _read(connection, count - len(data))

    number, _ = await zmtp.read_frame(read)
    operation, more = await zmtp.read_frame(read)
    return decode(number, int), operation == REFUSAL, more


async def _read_reply(connection: TcpConnection) -> tuple[int, bytes | None]:
    """The request's number and its result, which is None for a refusal."""
    number, refused, more = await _read_heading(connection)
    result = (await zmtp.read_frame(partial(_read, connection)))[0] if more else b""
    return number, None if refused else result


async def _read(connection: TcpConnection, count: int) -> bytes:
    data = bytearray(count)
    await connection.receive(data)
    return bytes(data)
