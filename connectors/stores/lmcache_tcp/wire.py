"""LMCache's lm:// messages as bytes, for the client and the mock. It does no I/O.

A value follows the header of a PUT, and of the reply to a GET that hits. A PUT gets no reply.
"""

import re
import struct
from enum import IntEnum
from typing import NamedTuple

from asyncllm.connectors import chunk
from asyncllm.connectors.store import ChunkSpec, ProtocolError

MAX_KEY_SIZE = 150
_REQUEST = struct.Struct(f"<9i{MAX_KEY_SIZE}s")
_REPLY = struct.Struct("<9i")
REQUEST_SIZE = _REQUEST.size
REPLY_SIZE = _REPLY.size

_FOUND, _MISSING = 200, 400
_FORMATS, _DTYPE_CODES, _LOCATIONS = range(9), range(9), range(3)
# For each dtype: its code in a header, and its name in a key.
_DTYPES = {"float16": (2, "half"), "bfloat16": (3, "bfloat16"), "float32": (4, "float")}
_DTYPES |= dict.fromkeys(("int8", "float8_e4m3fn"), (6, "uint8"))  # codes and scales together are plain bytes
_KEY = re.compile(  # model@world_size@worker@hash@dtype[@layer][@tag%value...]
    r"[^@]*@-?\d+@-?\d+@-?[0-9a-fA-F]+@(half|bfloat16|float|double|u?int8|int(16|32|64)|bool|fp8_\w+)"
    r"(@\d+)?(@[^@%]*%[^@]*)*"
)


class Command(IntEnum):
    PUT = 1
    GET = 2
    EXIST = 3
    LIST = 4
    HEALTH = 5


class ValueLayout(NamedTuple):
    """How a header describes the value behind it. The defaults are what LMCache sends when no value follows."""

    length: int = 0
    format: int = 1  # LMCache's code for the order [2, layers, tokens, width]
    dtype: int = 2
    shape: tuple[int, ...] = (0, 0, 0, 0)


class RequestHeader(NamedTuple):
    command: Command
    key: str
    layout: ValueLayout = ValueLayout()
    location: int = 0

    def pack(self) -> bytes:
        key = self.key.encode()
        if len(key) > MAX_KEY_SIZE:
            raise ValueError(f"an lm:// key has at most {MAX_KEY_SIZE} bytes, not {len(key)}")
        length, format, dtype, shape = self.layout
        return _REQUEST.pack(self.command, length, format, dtype, self.location, *shape, key.ljust(MAX_KEY_SIZE))

    @staticmethod
    def unpack(header: bytes | bytearray) -> "RequestHeader":
        command, length, format, dtype, location, *shape, padded_key = _REQUEST.unpack(header)
        if format not in _FORMATS or dtype not in _DTYPE_CODES or location not in _LOCATIONS:
            raise ProtocolError(f"unknown format {format}, dtype {dtype} or location {location}")
        try:
            layout = ValueLayout(length, format, dtype, tuple(shape))
            request = RequestHeader(Command(command), padded_key.decode().strip(), layout, location)
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        if not _KEY.fullmatch(request.key):
            raise ProtocolError(f"malformed key {request.key!r}")
        return request


class ReplyHeader(NamedTuple):
    found: bool
    layout: ValueLayout = ValueLayout()

    def pack(self) -> bytes:
        length, format, dtype, shape = self.layout
        return _REPLY.pack(_FOUND if self.found else _MISSING, length, format, dtype, *shape, 0)

    @staticmethod
    def unpack(header: bytes | bytearray) -> "ReplyHeader":
        status, length, format, dtype, *shape, _location = _REPLY.unpack(header)
        if status not in (_FOUND, _MISSING) or length < 0 or (length and status == _MISSING):
            raise ProtocolError(f"not an lm:// reply: status {status}, length {length}")
        return ReplyHeader(status == _FOUND, ValueLayout(length, format, dtype, tuple(shape)))


def chunk_key(spec: ChunkSpec, digest: bytes) -> str:
    return format_key(f"asyncllm-{chunk.identity(spec).hex()}", digest.hex(), spec.dtype)


def format_key(model: str, hex_hash: str, dtype: str) -> str:
    """LMCache's key for a chunk of an engine with a single worker: world size 1, worker 0."""
    return f"{model}@1@0@{hex_hash}@{_DTYPES[dtype][1]}"


def chunk_layout(spec: ChunkSpec, length: int) -> ValueLayout:
    """`length` may include our trailer, which the shape does not. The server never compares the two."""
    return ValueLayout(length, dtype=_DTYPES[spec.dtype][0], shape=spec.shape)
