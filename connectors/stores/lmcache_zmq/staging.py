"""A staging area, which is memory of ours that the server copies objects to and from, and who is using which part.

For each size of object, the server sees the whole area as an array of blocks of that size. So blocks of different
sizes overlap, and `Slots` keeps two that do from being used at once.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Protocol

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


class Slots:
    def __init__(self, span: range) -> None:
        self._span = span
        self.taken: list[range] = []
        self.exposed: list[range] = []  # The server may read or write these. One that isn't also taken is lost.
        self._waiters: list[asyncio.Event] = []

    @property
    def has_lost_one(self) -> bool:
        return any(slot not in self.taken for slot in self.exposed)

    @asynccontextmanager
    async def take(self, size: int) -> AsyncIterator[range]:
        while (slot := self._first_free(size)) is None:
            if not self.taken:
                raise OSError("no staging memory is left that it is sure to have finished with")
            self._waiters.append(changed := asyncio.Event())
            await changed.wait()
        self.taken.append(slot)
        try:
            yield slot
        finally:
            self.taken.remove(slot)
            while self._waiters:
                self._waiters.pop(0).set()

    @contextmanager
    def expose(self, slot: range) -> Iterator[None]:
        """If the block raises, we can't know when the server has finished with the slot, so it is never used again."""
        self.exposed.append(slot)
        yield
        self.exposed.remove(slot)

    def _first_free(self, size: int) -> range | None:
        for start in range(self._span.start, self._span.stop - size + 1, size):
            if all(other.stop <= start or start + size <= other.start for other in self.taken + self.exposed):
                return range(start, start + size)
        return None
