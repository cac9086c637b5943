"""Makes a store during its first call, so that a plug-in's constructor that raises counts as a failed call."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Sequence

from asyncllm.connectors.objects import ObjectStore
from asyncllm.connectors.store import StoreError

CLOSE_SECONDS = 0.5  # how long a store gets to close its connections


class LazyStore(ObjectStore):
    def __init__(self, open_store: Callable[[], ObjectStore]) -> None:
        self._open_store = open_store
        self._store: ObjectStore | None = None
        self._closed = False

    async def connect(self) -> str:
        return await self.opened().connect()

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return await self.opened().contains(keys)

    async def touch(self, keys: Sequence[bytes]) -> list[bool]:
        return await self.opened().touch(keys)

    async def get(self, key: bytes, into: memoryview) -> bool:
        return await self.opened().get(key, into)

    async def put(self, key: bytes, value: memoryview) -> None:
        await self.opened().put(key, value)

    async def used_bytes(self) -> int | None:
        return await self.opened().used_bytes()

    async def erase(self, tenants: Collection[str]) -> int:
        return await self.opened().erase(tenants)

    async def aclose(self) -> None:
        self._closed = True
        if self._store is not None:
            try:
                await _close_in_time(self._store)
            except asyncio.CancelledError:  # A loop that ends cancels every task, even one that is already closing.
                await _close_in_time(self._store)
                raise

    def opened(self) -> ObjectStore:
        if self._closed:
            raise StoreError("the store is closed")
        if self._store is None:
            self._store = self._open_store()
        return self._store


async def _close_in_time(store: ObjectStore) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(CLOSE_SECONDS):
            await store.aclose()
