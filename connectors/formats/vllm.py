"""The `ObjectFormat` for sharing a store with vLLM and LMCache, which use other keys and store the bare payload.

Inside the engine a chunk still has its trailer, so that tiers which are not shared, such as a folder, keep their
checksum. The trailer is cut off on the way to a shared store. A chunk that comes from there has no checksum to verify,
so it is accepted as it is.
"""

from collections.abc import Sequence
from urllib.parse import urlsplit

from asyncllm.connectors.chunk import TRAILER_SIZE
from asyncllm.connectors.formats.sealed import SealedFormat
from asyncllm.connectors.formats.vllm_keys import SHARING_SCHEMES, LmcacheHasher, SharedKeys
from asyncllm.connectors.formats.vllm_stores import shared_opener
from asyncllm.connectors.objects import ObjectKey, ObjectKeys, ObjectStore, StoreSource
from asyncllm.connectors.store import ChunkSpec, Store
from asyncllm.kvcache.identity import scoped_salt

_UNVERIFIED = b"taken on trust".ljust(TRAILER_SIZE)  # stands in for the trailer of a chunk that came without one


class VllmFormat(SealedFormat):
    def __init__(self, spec: ChunkSpec, model_name: str, hash_algorithm: str) -> None:
        # Unverified chunks are copied to the other tiers. A different model name hides them there from engines that
        # have not chosen to share.
        super().__init__(spec._replace(model=f"{spec.model} shared as {model_name}"), model_name)
        self._hasher = LmcacheHasher(hash_algorithm, spec.shape[2])

    def keys(self, tokens: Sequence[int], cache_salt: str | None, adapter_digest: bytes | None = None) -> ObjectKeys:
        own = super().keys(tokens, cache_salt, adapter_digest)
        return SharedKeys(self._hasher, own, tokens, scoped_salt(cache_salt, adapter_digest))

    def unseal(self, key: ObjectKey, buffer: memoryview) -> bool:
        return buffer[-TRAILER_SIZE:] == _UNVERIFIED or super().unseal(key, buffer)

    def source(self, url: str) -> StoreSource:
        if urlsplit(url).scheme not in SHARING_SCHEMES:
            return super().source(url)
        return StoreSource(shared_opener(url, self._model_name), self._spec, _WithoutTrailer)


class _WithoutTrailer(ObjectStore):
    keeps_tails = False  # LMCache has no names for them

    def __init__(self, store: Store) -> None:
        assert isinstance(store, ObjectStore)
        self._store = store

    async def connect(self) -> str:
        return f"{await self._store.connect()}; whole chunks only, shared with vLLM"

    async def touch(self, keys: Sequence[bytes]) -> list[bool]:
        return await self._store.touch(keys)

    async def used_bytes(self) -> int | None:
        return await self._store.used_bytes()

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
