"""The store behind mem://: this process's RAM, with a size cap."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from asyncllm.connectors import chunk
from asyncllm.connectors.objects import Label, ObjectStore, described
from asyncllm.connectors.store import ChunkSpec, StoreError
from asyncllm.connectors.stores import SLICE_BYTES


class _Entry(NamedTuple):
    slices: list[bytes]  # immutable, so a reader can go on copying a value that is evicted meanwhile
    size: int
    label: Label | None


class LruCache:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.size = max_bytes, 0
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._lock = threading.Lock()  # The stores that share it may be on different threads.

    def __contains__(self, name: bytes) -> bool:
        return name in self._entries

    def get(self, name: bytes) -> _Entry | None:
        with self._lock:
            if name in self._entries:
                self._entries.move_to_end(name)
            return self._entries.get(name)

    def put(self, name: bytes, entry: _Entry) -> None:
        with self._lock:
            self._remove(name)
            self._entries[name] = entry
            self.size += entry.size
            while self.size > self.max_bytes:
                self._remove(next(iter(self._entries)))

    def erase(self, tenants: Collection[str]) -> None:
        with self._lock:
            for name, entry in list(self._entries.items()):
                if entry.label and entry.label.tenant in tenants:
                    self._remove(name)

    def _remove(self, name: bytes) -> None:
        if entry := self._entries.pop(name, None):
            self.size -= entry.size


class MemoryStore(ObjectStore):
    """It copies one slice at a time, and yields to the event loop in between, so that a large chunk stalls nothing."""

    can_erase = True

    def __init__(self, cache: LruCache, spec: ChunkSpec) -> None:
        self._cache: LruCache | None = cache
        self._spec, self._identity = spec, chunk.identity(spec)

    async def connect(self) -> str:
        return f"this process's memory, up to {self._open().max_bytes / 2**30:.3g} GiB"

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [self._identity + key in self._open() for key in keys]

    async def touch(self, keys: Sequence[bytes]) -> list[bool]:
        return [self._open().get(self._identity + key) is not None for key in keys]

    async def get(self, key: bytes, into: memoryview) -> bool:
        entry, into = self._open().get(self._identity + key), into.cast("B")
        if entry is None or entry.size != len(into):
            return False
        for index, part in enumerate(entry.slices):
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
        cache.put(self._identity + key, _Entry(slices, len(value), described(key, self._spec).label))

    async def used_bytes(self) -> int:
        return self._open().size

    async def erase(self, tenants: Collection[str]) -> int:
        self._open().erase(tenants)
        return 0  # Only this process writes here, and an engine labels all that it writes.

    async def aclose(self) -> None:
        self._cache = None

    def _open(self) -> LruCache:
        if self._cache is None:
            raise StoreError("mem://: the store is closed")
        return self._cache
