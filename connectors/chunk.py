"""A stored chunk or tail: the raw KV payload, then a trailer with the format's version and a checksum.

The checksum covers the spec and the key too, so an intact chunk that is stored under another name fails it.
`seal` and `verify` read the whole buffer and release the GIL: call them off the event loop.
"""

import math
import struct

import xxhash

from asyncllm.connectors.store import ChunkSpec

VERSION = 1

_MAGIC = b"ALKV"
_TRAILER = struct.Struct("<4sI16s")  # magic, version, XXH3-128
ITEM_SIZE = {"bfloat16": 2, "float16": 2, "float32": 4, "int8": 1, "float8_e4m3fn": 1}

TRAILER_SIZE = _TRAILER.size


def with_tokens(spec: ChunkSpec, tokens: int) -> ChunkSpec:
    """A tail is laid out and sealed as a shorter chunk would be."""
    both, layers, _, width = spec.shape
    return spec._replace(shape=(both, layers, tokens, width))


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
