"""A staging area, which is memory of ours that the server copies objects to and from, and who is using which part.

For each size of object, the server sees the whole area as an array of blocks of that size. So blocks of different
sizes overlap, and `Slots` keeps two that do from being used at once.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import Protocol

from asyncllm.connectors.stores.lmcache_zmq.transport import SpoiledError
from asyncllm.connectors.stores.lmcache_zmq.wire import CudaDescriptor, ShmDescriptor, TensorView

CHUNKS = 2  # how many fit in an area: the server copies one while we copy the other


class StagingArea(Protocol):
    """Its methods raise only OSError. `span` starts at least a chunk into it, to leave room for the null block."""

    kind: str
    span: range  # the offsets that may be read and written
    device: str  # its UUID, as the server knows it
    event: bytes  # the handle of an event that has happened, by which the server knows that it may copy

    def descriptor(self, view: TensorView) -> ShmDescriptor | CudaDescriptor: ...

    async def reserve(self) -> None:
        """Take the memory, if that has been put off. The server must not touch it before."""

    async def wait_for(self, event: bytes) -> None:
        """Wait until the server's copy, which it may only have begun, has ended."""

    def read(self, offset: int, into: memoryview) -> None: ...

    def write(self, offset: int, value: memoryview) -> None: ...

    def close(self, in_use: Sequence[range]) -> None:
        """The server may yet read or write the parts that are in use."""

    def free_rest(self) -> None:
        """Free the parts that `close` kept, if a copy that comes even now could do no harm."""


class Slots:
    """Once a slot is lost, or they are closed, each wait ends in a SpoiledError."""

    def __init__(self, span: range) -> None:
        self._span = span
        self.is_spoiled = False
        self.taken: list[range] = []
        self._lent: list[range] = []  # The server may read or write these.
        self._waiters: list[asyncio.Event] = []

    @asynccontextmanager
    async def take(self, size: int) -> AsyncIterator[range]:
        await self._until(lambda: any(self._free(size)))
        self.taken.append(slot := next(self._free(size)))
        try:
            yield slot
        finally:
            self.taken.remove(slot)
            self._wake()

    @asynccontextmanager
    async def lend_to_server(self, slot: range) -> AsyncIterator[None]:
        """For a copy by the server. If the block raises, we can't know when that ends, so the slot is lost.

        Slots of one size take turns. The server passes them all through one buffer, without a lock, and with several
        workers it would mix them up.
        """
        await self._until(lambda: all(len(other) != len(slot) for other in self._lent))
        self._lent.append(slot)
        try:
            yield
            self._lent.remove(slot)
        except BaseException:
            self.is_spoiled = True
            raise
        finally:
            self._wake()

    def close(self) -> list[range]:
        """Returns the slots that the server may still be using."""
        self.is_spoiled = True
        return self._lent

    def _free(self, size: int) -> Iterator[range]:
        for start in range(self._span.start, self._span.stop - size + 1, size):
            if all(other.stop <= start or start + size <= other.start for other in self.taken):
                yield range(start, start + size)

    async def _until(self, condition: Callable[[], bool]) -> None:
        """An asyncio.Condition would tie the slots to one event loop."""
        while not self.is_spoiled:
            if condition():
                return
            self._waiters.append(changed := asyncio.Event())
            await changed.wait()
        raise SpoiledError

    def _wake(self) -> None:
        while self._waiters:
            self._waiters.pop(0).set()
