"""The store behind mem://: this process's RAM, with a size cap."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Sequence

from asyncllm.connectors import chunk
from asyncllm.connectors.store import ChunkSpec, StoreError
from asyncllm.connectors.stores.connection import SLICE


class Memory:
    """Values in slices, least recently used first. Slices never change, so a reader needn't fear an eviction."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._values: OrderedDict[bytes, list[bytes]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()  # its stores may be on different loops

    def __contains__(self, name: bytes) -> bool:
        return name in self._values

    def use(self, name: bytes) -> list[bytes] | None:
        with self._lock:
            if name in self._values:
                self._values.move_to_end(name)
            return self._values.get(name)

    def keep(self, name: bytes, slices: list[bytes]) -> None:
        with self._lock:
            self._size += _size(slices) - _size(self._values.pop(name, []))
            self._values[name] = slices
            while self._size > self.max_bytes:
                self._size -= _size(self._values.popitem(last=False)[1])


class MemoryStore:
    """Copies a slice in each turn of the loop."""

    def __init__(self, memory: Memory, spec: ChunkSpec) -> None:
        self._memory: Memory | None = memory
        self._identity = chunk.identity(spec)

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [self._identity + key in self._open() for key in keys]

    async def get(self, key: bytes, into: memoryview) -> bool:
        slices, into = self._open().use(self._identity + key), into.cast("B")
        if slices is None or _size(slices) != len(into):
            return False
        for index, part in enumerate(slices):
            into[index * SLICE : (index + 1) * SLICE] = part
            await asyncio.sleep(0)
        return True

    async def put(self, key: bytes, value: memoryview) -> None:
        memory, value = self._open(), value.cast("B")
        if len(value) > memory.max_bytes:
            raise StoreError(f"mem://: a chunk of {len(value)} bytes is larger than max_size, {memory.max_bytes}")
        slices = []
        for start in range(0, len(value), SLICE):
            slices.append(bytes(value[start : start + SLICE]))
            await asyncio.sleep(0)
        memory.keep(self._identity + key, slices)

    async def aclose(self) -> None:
        self._memory = None

    def _open(self) -> Memory:
        if self._memory is None:
            raise StoreError("mem://: the store is closed")
        return self._memory


def _size(slices: list[bytes]) -> int:
    return sum(map(len, slices))
