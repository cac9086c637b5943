"""Copies between KV blocks and the buffers that stores read and fill. It is driven from one thread at a time.

Buffers are allocated and freed only on its own threads: pinning a chunk's memory for a GPU takes milliseconds.
"""

import asyncio
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from asyncllm.connectors.chunk import ChunkFormat
from asyncllm.kvcache.paged import ChunkBuffer, PagedKV

COPY_NICENESS = 5


@dataclass
class Copy:
    """A sealed chunk, shared by the tiers that have yet to write it."""

    key: bytes
    made: Future[ChunkBuffer]
    forget: Callable[[bytes], object]
    users: int = 0

    def use(self) -> Self:
        self.users += 1
        return self

    async def value(self) -> memoryview:
        return (await asyncio.shield(asyncio.wrap_future(self.made))).view

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.forget(self.key)
            _release_when_made(self.made)


class Offloader:
    def __init__(self, chunk_format: ChunkFormat, kv: PagedKV, ready_buffers: int) -> None:
        """`ready_buffers` are allocated now, and kept for good."""
        self.copies: dict[bytes, Copy] = {}
        self._format, self._kv, self._ready_buffers = chunk_format, kv, ready_buffers
        kv.ready_buffers(chunk_format.size, ready_buffers)
        # Apart, so that a load never waits behind copies that nobody is waiting for.
        self._scatterer = ThreadPoolExecutor(2, "asyncllm-scatter", _give_way)
        self._gatherer = ThreadPoolExecutor(1, "asyncllm-gather", _give_way)

    async def take_buffer(self) -> ChunkBuffer | None:
        """None if memory is short."""
        if buffer := self._kv.take_idle_buffer(self._format.size):
            return buffer
        taken = self._scatterer.submit(self._kv.take_buffer, self._format.size)
        try:
            return await asyncio.wrap_future(taken)
        except (MemoryError, OSError, RuntimeError):  # torch's word for it is the last
            return None
        except asyncio.CancelledError:
            _release_when_made(taken)
            raise

    def free_idle_buffers(self) -> None:
        self._gatherer.submit(self._kv.free_idle_buffers, self._format.size, self._ready_buffers)

    def gather(self, key: bytes, blocks: Sequence[int]) -> Copy:
        """The blocks must not change until the copy is `made`."""
        self.copies[key] = Copy(key, self._gatherer.submit(self._gather, key, blocks), self.copies.pop)
        return self.copies[key]

    def scatter(self, key: bytes, blocks: Sequence[int], buffer: ChunkBuffer) -> Future[bool]:
        """Fill the blocks that are not negative, if the chunk is sound, and release the buffer."""
        return self._scatterer.submit(self._scatter, key, blocks, buffer)

    def verify(self, key: bytes, buffer: ChunkBuffer) -> Future[bool]:
        """`scatter`, to no blocks."""
        return self.scatter(key, (), buffer)

    def close(self) -> None:
        self._scatterer.shutdown()
        self._gatherer.shutdown()

    def _gather(self, key: bytes, blocks: Sequence[int]) -> ChunkBuffer:
        buffer = self._kv.take_buffer(self._format.size)
        try:
            self._kv.gather(blocks, buffer)
            self._format.seal(key, buffer.view)
        except BaseException:
            buffer.release()
            raise
        return buffer

    def _scatter(self, key: bytes, blocks: Sequence[int], buffer: ChunkBuffer) -> bool:
        try:
            if (sound := self._format.verify(key, buffer.view)) and blocks:
                self._kv.scatter(blocks, buffer)
            return sound
        finally:
            buffer.release()


def _release_when_made(made: Future[ChunkBuffer]) -> None:
    if not made.cancel():
        made.add_done_callback(lambda _: None if made.exception() else made.result().release())


def _give_way() -> None:
    """A copy that displaces one of the model's threads stalls every stream. Only Linux has a niceness by thread."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(COPY_NICENESS)
