"""The store behind mem://: this process's RAM, with a size cap."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Sequence

from asyncllm.connectors import chunk
from asyncllm.connectors.store import ChunkSpec, StoreError
from asyncllm.connectors.stores import SLICE_BYTES


class LruCache:
    """Each value is a list of immutable slices, so a reader can go on copying one that is evicted meanwhile."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._values: OrderedDict[bytes, list[bytes]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()  # The stores that share it may be on different threads.

    def __contains__(self, name: bytes) -> bool:
        return name in self._values

    def get(self, name: bytes) -> list[bytes] | None:
        with self._lock:
            if name in self._values:
                self._values.move_to_end(name)
            return self._values.get(name)

    def put(self, name: bytes, slices: list[bytes]) -> None:
        with self._lock:
            self._size += _size(slices) - _size(self._values.pop(name, []))
            self._values[name] = slices
            while self._size > self.max_bytes:
                self._size -= _size(self._values.popitem(last=False)[1])


class MemoryStore:
    """It copies one slice at a time, and yields to the event loop in between, so that a large chunk stalls nothing."""

    def __init__(self, cache: LruCache, spec: ChunkSpec) -> None:
        self._cache: LruCache | None = cache
        self._identity = chunk.identity(spec)

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [self._identity + key in self._open() for key in keys]

    async def get(self, key: bytes, into: memoryview) -> bool:
        slices, into = self._open().get(self._identity + key), into.cast("B")
        if slices is None or _size(slices) != len(into):
            return False
        for index, part in enumerate(slices):
            into[index * SLICE_BYTES : (index + 1) * SLICE_BYTES] = part
            await asyncio.sleep(0)
        return True

    async def put(self, key: bytes, value: memoryview) -> None:
        cache, value = self._open(), value.cast("B")
        if len(value) > cache.max_bytes:
            raise StoreError(f"mem://: a chunk of {len(value)} bytes is larger than max_size, {cache.max_bytes}")
        slices = []
        for start in range(0, len(value), SLICE_BYTES):
            slices.append(bytes(value[start : start + SLICE_BYTES]))
            await asyncio.sleep(0)
        cache.put(self._identity + key, slices)

    async def aclose(self) -> None:
        self._cache = None

    def _open(self) -> LruCache:
        if self._cache is None:
            raise StoreError("mem://: the store is closed")
        return self._cache


def _size(slices: list[bytes]) -> int:
    return sum(map(len, slices))
