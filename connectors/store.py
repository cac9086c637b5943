"""The protocol that a store of KV chunks implements, and the errors that it may raise."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol


class ChunkSpec(NamedTuple):
    """What all chunks of one engine have in common."""

    model: str  # a digest of everything but the tokens that shapes the KV
    dtype: str  # bfloat16, float16 or float32; or int8 or float8_e4m3fn
    shape: tuple[int, int, int, int]  # [2, layers, tokens, kv_heads * head_size]; 8-bit rows also hold their scales


class StoreError(Exception):
    """The store could not be reached, or broke its protocol. The next call tries again."""


class ProtocolError(StoreError):
    """The peer sent bytes that its protocol doesn't allow."""


class PartialOutageError(StoreError):
    """The part of the store that has this key is down. The rest works, so the store as a whole has not failed."""


class Store(Protocol):
    """A store is constructed without I/O or a running loop, and is then used from one loop. A key is a chunk's digest.

    Calls may overlap, and may be cancelled: a cancelled call has stopped using its buffer when it returns.
    A store need only take values of `chunk.stored_size(spec)` bytes. `contract.StoreContract` tests all of this.
    """

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        """Whether each key is stored. This is only a hint: a `get` may still miss."""

    async def get(self, key: bytes, into: memoryview) -> bool:
        """Fill all of `into`. Return False if the key is missing, or if its value has any other length."""

    async def put(self, key: bytes, value: memoryview) -> None:
        """Return once the store has all of `value`. It replaces what the key held."""

    async def aclose(self) -> None:
        """If it is cancelled, it is called once more."""


Opener = Callable[[ChunkSpec], Store]
"""Makes the store that a URL names. It may be called many times, and the stores that it makes share their chunks."""
