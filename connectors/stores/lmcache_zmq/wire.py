"""The messages of LMCache 0.5.7's ZeroMQ server, for the client and the mock. It does no I/O.

Every frame is msgpack. A request is a number, an operation, and a frame for each argument. Its reply repeats the first
two and adds the result, unless that is nil. A request that makes the server raise gets no reply.
"""

import math
from enum import IntEnum
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.msgpack import encode

from asyncllm.connectors import chunk
from asyncllm.connectors.store import ProtocolError

_T = TypeVar("_T")

REFUSAL = encode("__lmcache_rpc_error__")  # replaces the operation in a reply, if the server's mode lacks it

# An operation that goes by name: alignment -> chunk size. Only 0.5.7 and later have it, and older servers ignore it.
ALIGNED_CHUNK_SIZE = "negotiate_chunk_size"


class Op(IntEnum):
    """Each comment gives the operation's arguments, and after the arrow its result."""

    LOOKUP = 8  # key, 1: starts a session, read-locks the leading chunks that it finds, and marks them as just used
    WAIT_FOR_LOOKUP = 10  # session, seconds -> how many chunks the lookup found
    FREE_LOCKS = 12  # key, 1, []
    END_SESSION = 13  # session
    CHUNK_SIZE = 21  # -> the number of tokens in a chunk
    PING = 22  # instance -> true

    # The engine_driven mode
    REGISTER = 14  # context -> RegisterReply
    UNREGISTER = 15  # instance
    STORE = 17  # key, instance, tensor -> true, even if nothing is written because the chunk exists or has no room
    RETRIEVE = 18  # key, instance -> tensor, and frees the chunk's lock; from a server with a pool, PoolReply
    END_RETRIEVE = 19  # key, instance -> true; from a server with a pool, it is this that frees the lock

    # The lmcache_driven mode. An event tells when a GPU has finished a copy, and means nothing on a CPU.
    REGISTER_BLOCKS = 1  # instance, [descriptor], model, 1, engine, hints, [LayerGroup]
    UNREGISTER_BLOCKS = 2  # instance
    STORE_BLOCK = 6  # key, instance, [[block]], event -> CopyReply
    RETRIEVE_BLOCK = 7  # key, instance, [[block]], event, 0 -> CopyReply; frees the chunk's lock


class EngineContext(msgspec.Struct):
    """What a client registers: its own id, a model's name, and the shape of that model's chunks."""

    instance_id: int
    model_name: str
    num_layers: int
    num_physical_slots: int
    hidden_dim_size: int
    dtype_str: str
    use_mla: bool  # If true, a chunk is one tensor, without the leading dimension for K and V.
    world_size: int
    block_size: int

    @property
    def shape(self) -> tuple[int, ...]:
        plane = (self.num_layers, self.num_physical_slots, self.hidden_dim_size)
        return plane if self.use_mla else (2, *plane)


class RegisterReply(msgspec.Struct):
    shm_name: str  # of its pool, or empty if it sends tensors inline


class PoolSlot(msgspec.Struct):
    offset: int
    length: int
    shape: tuple[int, ...]
    dtype: str


class PoolContext(msgspec.Struct):
    slots: tuple[PoolSlot, ...] = ()


class PoolReply(msgspec.Struct):
    success: bool
    context: PoolContext


class TensorView(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    storage_offset: int
    device_uuid: str


class ShmDescriptor(msgspec.Struct, tag="cpu_shm"):
    metadata: TensorView
    shm_name: str
    nbytes: int
    version: int = 1


class CudaDescriptor(msgspec.Struct, tag="cuda_raw"):
    metadata: TensorView  # The server ignores its offset, and goes by `alloc_offset`.
    ipc_handle: bytes
    alloc_offset: int
    nbytes: int
    version: int = 1


class LayerGroup(msgspec.Struct):
    tokens_per_block: int
    engine_group_id: int = 0
    layer_indices: tuple[int, ...] = (0,)


class CopyReply(NamedTuple):
    event: bytes
    success: bool


DESCRIPTOR_TYPE = 1  # the msgpack extension that holds an encoded descriptor
NULL_BLOCK = 0  # A store from this block is answered as any other, but copies and keeps nothing.


class CacheKey(msgspec.Struct):
    model_name: str
    token_bytes: bytes  # the whole prefix, four bytes a token
    start: int
    end: int
    request_id: str  # the session's id
    worker_id: int | None
    world_size: int = 1
    num_kv_readers: int = 1
    cache_salt: str = ""


class TensorFraming(NamedTuple):
    """The msgpack that precedes a tensor's data, and gives its dtype, shape and length.

    With these bytes known in advance, the data can go straight between the socket and the caller's buffer.
    """

    size: int  # of the data
    stored: bytes  # precedes it in a STORE request
    retrieved: bytes  # precedes it in the reply to a RETRIEVE


RETRIEVED_TAIL = encode("context") + encode({})
NOT_RETRIEVED = encode({"success": False, "data": b"", "context": {}})


def framing(dtype: str, shape: tuple[int, ...]) -> TensorFraming:
    size = math.prod(shape) * chunk.ITEM_SIZE[dtype]
    envelope = _open_ended({"version": 1, "tensors": [{"dtype": dtype, "shape": shape, "data": b""}]}, size)
    stored = _open_ended(b"", len(envelope) + size) + envelope
    return TensorFraming(size, stored, NOT_RETRIEVED[:1] + b"".join(map(encode, ["success", True, "data"])) + stored)


def decode(frame: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.msgpack.decode(frame, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise ProtocolError(f"a frame of {len(frame)} bytes is not the {kind.__name__} that was due") from None


def _open_ended(value: object, size: int) -> bytes:
    """Encode a value that ends in empty bytes, as if `size` bytes were to follow in their place."""
    marker, width = (0xC4, 1) if size < 1 << 8 else (0xC5, 2) if size < 1 << 16 else (0xC6, 4)
    return encode(value).removesuffix(encode(b"")) + bytes([marker]) + size.to_bytes(width)
