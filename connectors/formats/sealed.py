"""The engine's own `ChunkFormat`. Keys are a chain of SHA-256 digests, and a trailer holds each chunk's checksum."""

from collections.abc import Callable, Sequence
from functools import partial

from asyncllm.connectors.chunk import ChunkKeys, seal, stored_size, verify
from asyncllm.connectors.registry import parse_url
from asyncllm.connectors.store import ChunkSpec, Store
from asyncllm.kvcache.identity import DigestChain, root_digest


class SealedFormat:
    def __init__(self, spec: ChunkSpec) -> None:
        self.size = stored_size(spec)
        self._spec = spec

    def keys(self, tokens: Sequence[int], cache_salt: str | None) -> ChunkKeys:
        return DigestChain(root_digest(cache_salt), tokens, self._spec.shape[2])

    def seal(self, key: bytes, buffer: memoryview) -> None:
        seal(self._spec, key, buffer)

    def verify(self, key: bytes, buffer: memoryview) -> bool:
        return verify(self._spec, key, buffer)

    def opener(self, url: str) -> Callable[[], Store]:
        return partial(parse_url(url), self._spec)
