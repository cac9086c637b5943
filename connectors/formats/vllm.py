"""Chunks that vLLM with LMCache reads and writes too: its keys, and the bare payload.

Inside the engine a chunk keeps its trailer, so that the tiers that can't share still have their checksum.
"""

from collections.abc import Callable, Sequence
from functools import partial
from urllib.parse import urlsplit

from asyncllm.connectors.chunk import TRAILER_SIZE, ChunkKeys
from asyncllm.connectors.formats.sealed import SealedFormat
from asyncllm.connectors.formats.vllm_keys import SHARING_SCHEMES, Hasher, SharedKeys
from asyncllm.connectors.formats.vllm_stores import shared_opener
from asyncllm.connectors.store import ChunkSpec, Store

_ON_TRUST = b"taken on trust".ljust(TRAILER_SIZE)  # in place of the trailer of a chunk that came without one


class VllmFormat(SealedFormat):
    def __init__(self, spec: ChunkSpec, model_name: str, hash_algorithm: str) -> None:
        # What was taken on trust fills the nearer tiers, where an engine that doesn't share must not find it.
        super().__init__(spec._replace(model=f"{spec.model} shared as {model_name}"))
        self._model_name = model_name
        self._hasher = Hasher(hash_algorithm, spec.shape[2])

    def keys(self, tokens: Sequence[int], cache_salt: str | None) -> ChunkKeys:
        return SharedKeys(self._hasher, tokens, cache_salt)

    def verify(self, key: bytes, buffer: memoryview) -> bool:
        if buffer[-TRAILER_SIZE:] != _ON_TRUST:
            return super().verify(key, buffer)
        self.seal(key, buffer)
        return True

    def opener(self, url: str) -> Callable[[], Store]:
        if urlsplit(url).scheme not in SHARING_SCHEMES:
            return super().opener(url)
        open_store = partial(shared_opener(url, self._model_name), self._spec)
        return lambda: _WithoutTrailer(open_store())


class _WithoutTrailer:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return await self._store.contains(keys)

    async def get(self, key: bytes, into: memoryview) -> bool:
        if found := await self._store.get(key, into[:-TRAILER_SIZE]):
            into[-TRAILER_SIZE:] = _ON_TRUST
        return found

    async def put(self, key: bytes, value: memoryview) -> None:
        await self._store.put(key, value[:-TRAILER_SIZE])

    async def aclose(self) -> None:
        await self._store.aclose()
