"""As much of ZeroMQ's wire protocol, ZMTP 3.0 without security, as a DEALER and a ROUTER need.

A ZeroMQ library would allocate each frame by the length that the peer sent. Here the reader sees the length first,
and can read a large frame straight into a buffer of its own.
"""

from collections.abc import Awaitable, Callable, Sequence

from asyncllm.connectors.store import ProtocolError

Read = Callable[[int], Awaitable[bytes]]  # returns exactly that many bytes, or raises an OSError

SMALL_FRAME = 1 << 16  # the largest frame that `read_frame` accepts

_MORE, _LONG, _COMMAND = 1, 2, 4
_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")


def hello(socket_type: bytes) -> bytes:
    ready = b"\x05READY\x0bSocket-Type" + len(socket_type).to_bytes(4) + socket_type
    return _GREETING + bytes([_COMMAND, len(ready)]) + ready


async def read_hello(read: Read) -> None:
    if await read(1) != _GREETING[:1] or (await read(63))[11:16] != b"NULL\0":
        raise ProtocolError("the peer doesn't speak ZeroMQ without security")
    if not (await read_frame(read))[0].startswith(b"\x05READY"):
        raise ProtocolError("the peer refused ZeroMQ's handshake")


def header(size: int, *, more: bool) -> bytes:
    return bytes([more, size]) if size < 256 else bytes([more | _LONG]) + size.to_bytes(8)


def message(frames: Sequence[bytes], *, more: bool = False) -> bytes:
    last = len(frames) - 1
    return b"".join(header(len(frame), more=more or index < last) + frame for index, frame in enumerate(frames))


async def read_header(read: Read) -> tuple[int, bool]:
    """The size of the next frame, and whether its message has more."""
    flags, size = await read(2)
    if flags & _LONG:
        size = int.from_bytes(bytes([size]) + await read(7))
    return size, bool(flags & _MORE)


async def read_frame(read: Read) -> tuple[bytes, bool]:
    size, more = await read_header(read)
    if size > SMALL_FRAME:
        raise ProtocolError(f"the peer announced a frame of {size} bytes where at most {SMALL_FRAME} belong")
    return await read(size), more
