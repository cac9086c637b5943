"""The `ChunkFormat` for sharing a store with vLLM and LMCache, which use other keys and store the bare payload.

Inside the engine a chunk still has its trailer, so that tiers which are not shared, such as a folder, keep their
checksum. The trailer is cut off on the way to a shared store. A chunk that comes from there has no checksum to verify,
so it is accepted as it is, and is given one.
"""

from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from asyncllm.connectors.chunk import TRAILER_SIZE, ChunkKeys
from asyncllm.connectors.formats.sealed import SealedFormat
from asyncllm.connectors.formats.vllm_keys import SHARING_SCHEMES, LmcacheHasher, SharedKeys
from asyncllm.connectors.formats.vllm_stores import shared_opener
from asyncllm.connectors.store import ChunkSpec, Store

_UNVERIFIED = b"taken on trust".ljust(TRAILER_SIZE)  # stands in for the trailer of a chunk that came without one


class VllmFormat(SealedFormat):
    def __init__(self, spec: ChunkSpec, model_name: str, hash_algorithm: str) -> None:
        # Unverified chunks are copied to the other tiers. A different model name hides them there from engines that
        # have not chosen to share.
        super().__init__(spec._replace(model=f"{spec.model} shared as {model_name}"))
        self._model_name = model_name
        self._hasher = LmcacheHasher(hash_algorithm, spec.shape[2])

    def keys(self, tokens: Sequence[int], cache_salt: str | None) -> ChunkKeys:
        return SharedKeys(self._hasher, tokens, cache_salt)

    def verify(self, key: bytes, buffer: memoryview) -> bool:
        if buffer[-TRAILER_SIZE:] != _UNVERIFIED:
            return super().verify(key, buffer)
        self.seal(key, buffer)
        return True

    def opener(self, url: str) -> Callable[[], Store]:
        if urlsplit(url).scheme not in SHARING_SCHEMES:
            return super().opener(url)
        open_store = shared_opener(url, self._model_name)
        return lambda: _WithoutTrailer(open_store(self._spec))


class _WithoutTrailer:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return await self._store.contains(keys)

    async def get(self, key: bytes, into: memoryview) -> bool:
        if found := await self._store.get(key, into[:-TRAILER_SIZE]):
            into[-TRAILER_SIZE:] = _UNVERIFIED
        return found

    async def put(self, key: bytes, value: memoryview) -> None:
        await self._store.put(key, value[:-TRAILER_SIZE])

    async def aclose(self) -> None:
        await self._store.aclose()
