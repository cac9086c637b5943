"""The three stores that can be shared with vLLM. Each keeps bare payloads under the names that LMCache looks for."""

import re
import struct
from collections.abc import Collection, Sequence
from functools import partial
from hashlib import sha256
from urllib.parse import urlsplit

from asyncllm.connectors.formats.vllm_keys import prefix_of
from asyncllm.connectors.registry import bare_address, redis_settings
from asyncllm.connectors.store import ChunkSpec, Opener, StoreError
from asyncllm.connectors.stores.lmcache_tcp.store import LmcacheTcpStore
from asyncllm.connectors.stores.lmcache_tcp.wire import chunk_key, chunk_layout, format_key
from asyncllm.connectors.stores.lmcache_zmq.layout import Layout
from asyncllm.connectors.stores.lmcache_zmq.session import ChunkAddress
from asyncllm.connectors.stores.lmcache_zmq.store import LmcacheZmqStore
from asyncllm.connectors.stores.redis.node import RedisSettings
from asyncllm.connectors.stores.redis.store import RedisStore
from asyncllm.connectors.stores.redis.strings import use

_LEGAL_SALT = re.compile(r"[^@/\\\0]{1,128}")


def shared_opener(url: str, model_name: str) -> Opener:
    parts = urlsplit(url)
    if parts.scheme == "lm":
        return partial(_SharedTcpStore, model_name, *bare_address(parts))
    if parts.scheme == "lmcache":
        return partial(_SharedZmqStore, model_name, *bare_address(parts))
    return partial(_SharedRedisStore, model_name, redis_settings(parts))


def shared_name(model_name: str, spec: ChunkSpec, key: bytes) -> str:
    """LMCache's names leave out the salt, which would let tenants share. So a salted chunk gets a name of our own."""
    prefix = prefix_of(key)
    return format_key(model_name, f"{prefix.hash:x}", spec.dtype) if prefix.salt is None else chunk_key(spec, key)


class _SharedTcpStore(LmcacheTcpStore):
    def __init__(self, model_name: str, host: str, port: int, spec: ChunkSpec) -> None:
        self._model_name = model_name
        super().__init__(host, port, spec)

    def _name(self, key: bytes) -> str:
        return shared_name(self._model_name, self._spec, key)


class _SharedRedisStore(RedisStore):
    """LMCache keeps a chunk as two strings, payload and metadata. The metadata, written last, marks it present.

    They get no labels. Keys under LMCache's names are never deleted. The catalog lists a salted chunk, which has a name
    of our own, as unlabelled.
    """

    keeps_tails = False
    can_erase = False

    def __init__(self, model_name: str, settings: RedisSettings, spec: ChunkSpec) -> None:
        self._model_name = model_name
        super().__init__(settings, spec)

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return await self._strings.look_up([("EXISTS", f"{self._name(key)}metadata") for key in keys])

    async def touch(self, keys: Sequence[bytes]) -> list[bool]:
        names = [f"{self._name(key)}{part}" for key in keys for part in ("kv_bytes", "metadata")]
        found = await self._strings.look_up([use(name) for name in names])
        return [payload and metadata for payload, metadata in zip(found[::2], found[1::2], strict=True)]

    async def get(self, key: bytes, into: memoryview) -> bool:
        name, expected = self._name(key), self._metadata(into)
        found = memoryview(bytearray(len(expected)))
        if await self._strings.read(f"{name}metadata", found) is None or found != expected:
            return False
        return await self._strings.read(f"{name}kv_bytes", into.cast("B")) is not None

    async def put(self, key: bytes, value: memoryview) -> None:
        await self._strings.write(f"{self._name(key)}kv_bytes", value.cast("B"))
        await self._strings.write(f"{self._name(key)}metadata", self._metadata(value))

    async def erase(self, tenants: Collection[str]) -> int:
        raise StoreError("chunks that are shared with vLLM have no labels to erase them by")

    def _name(self, key: bytes) -> str:
        return shared_name(self._model_name, self._spec, key)

    def _probe_name(self) -> str:
        return format_key(self._model_name, "0", self._spec.dtype)

    def _metadata(self, payload: memoryview) -> memoryview:
        length, format, dtype, shape = chunk_layout(self._spec, payload.nbytes)
        return memoryview(struct.pack("<7i", length, format, dtype, *shape))


class _SharedZmqStore(LmcacheZmqStore):
    keeps_tails = False

    def __init__(self, model_name: str, host: str, port: int, spec: ChunkSpec) -> None:
        self._shared = Layout(model_name, spec.dtype, spec.shape)
        super().__init__(host, port, spec)

    def _layout(self, size: int) -> Layout:
        return self._shared

    def _address(self, key: bytes) -> ChunkAddress:
        prefix = prefix_of(key)
        chunks, salt = prefix.chunks(), prefix.salt
        # The server refuses some salts, such as an adapter's, so those are replaced by their hash. A salt that looks
        # like such a hash is hashed too, or a caller could use it to reach another salt's chunks.
        if salt is not None and (salt.startswith("asyncllm-") or not _LEGAL_SALT.fullmatch(salt)):
            salt = f"asyncllm-{sha256(salt.encode()).hexdigest()}"
        return ChunkAddress(self._shared, b"".join(chunks), len(chunks) - 1, 1, salt or "")
