"""A stored chunk: the raw KV payload, then a trailer with the format's version and a checksum.

The checksum covers the spec and the key too, so an intact chunk that is stored under another name fails it.
`seal` and `verify` read the whole buffer and release the GIL: call them off the event loop.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Protocol

import xxhash

from asyncllm.connectors.store import ChunkSpec, Store

VERSION = 1

_MAGIC = b"ALKV"
_TRAILER = struct.Struct("<4sI16s")  # magic, version, XXH3-128
ITEM_SIZE = {"bfloat16": 2, "float16": 2, "float32": 4}

TRAILER_SIZE = _TRAILER.size


class ChunkKeys(Protocol):
    def __getitem__(self, index: int, /) -> bytes:
        """The key of a full chunk. It stands for every token up to that chunk's end."""


class ChunkFormat(Protocol):
    """How one engine's chunks are named and packed. Every format starts with the raw payload."""

    @property
    def size(self) -> int:
        """The size of a stored chunk, in bytes."""

    def keys(self, tokens: Sequence[int], cache_salt: str | None) -> ChunkKeys:
        """The keys of the chunks of `tokens`. If that list grows later, the result has the new chunks' keys too."""

    def seal(self, key: bytes, buffer: memoryview) -> None:
        """Write what follows the payload in `buffer`. This and `verify` are called on worker threads."""

    def verify(self, key: bytes, buffer: memoryview) -> bool: ...

    def opener(self, url: str) -> Callable[[], Store]:
        """A function that opens the URL's store. All the stores that one such function makes see the same chunks."""


def payload_size(spec: ChunkSpec) -> int:
    return math.prod(spec.shape) * ITEM_SIZE[spec.dtype]


def stored_size(spec: ChunkSpec) -> int:
    """The length of the buffers that `seal`, `verify` and the stores take."""
    return payload_size(spec) + TRAILER_SIZE


def seal(spec: ChunkSpec, key: bytes, buffer: memoryview) -> None:
    """Write the trailer behind the payload at the start of `buffer`."""
    if len(buffer) != stored_size(spec):
        raise ValueError(f"a chunk takes {stored_size(spec)} bytes, but the buffer has {len(buffer)}")
    buffer[-TRAILER_SIZE:] = _trailer(spec, key, buffer[:-TRAILER_SIZE])


def verify(spec: ChunkSpec, key: bytes, buffer: memoryview) -> bool:
    """Whether `buffer` is whole, of this version, and was sealed for this spec and key."""
    return len(buffer) == stored_size(spec) and buffer[-TRAILER_SIZE:] == _trailer(spec, key, buffer[:-TRAILER_SIZE])


def identity(spec: ChunkSpec) -> bytes:
    """A digest of the spec and the format's version. Stores put it in their names, so that engines can share one."""
    shape = struct.pack("<5I", VERSION, *spec.shape)
    return xxhash.xxh3_128_digest(shape + f"{spec.dtype} {spec.model}".encode())


def _trailer(spec: ChunkSpec, key: bytes, payload: memoryview) -> bytes:
    checksum = xxhash.xxh3_128(identity(spec) + struct.pack("<I", len(key)) + key)
    checksum.update(payload)
    return _TRAILER.pack(_MAGIC, VERSION, checksum.digest())
