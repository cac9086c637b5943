"""Copies between KV blocks and the buffers that stores read and fill. It is driven from one thread at a time."""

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
    buffer: ChunkBuffer
    made: Future[None]
    forget: Callable[[bytes], object]
    users: int = 0

    def use(self) -> Self:
        self.users += 1
        return self

    async def value(self) -> memoryview:
        await asyncio.shield(asyncio.wrap_future(self.made))
        return self.buffer.view

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.forget(self.key)
            self.made.cancel()
            buffer = self.buffer
            self.made.add_done_callback(lambda _: buffer.release())


class Offloader:
    def __init__(self, chunk_format: ChunkFormat, kv: PagedKV) -> None:
        self.copies: dict[bytes, Copy] = {}
        self._format, self._kv = chunk_format, kv
        # Apart, so that a load never waits behind copies that nobody is waiting for.
        self._scatterer = ThreadPoolExecutor(2, "asyncllm-scatter", _give_way)
        self._gatherer = ThreadPoolExecutor(1, "asyncllm-gather", _give_way)

    def take_buffer(self) -> ChunkBuffer | None:
        """None if memory is short."""
        try:
            return self._kv.take_buffer(self._format.size)
        except (MemoryError, RuntimeError):  # torch's word for it is the second
            return None

    def gather(self, key: bytes, blocks: Sequence[int], buffer: ChunkBuffer) -> Copy:
        """The blocks must not change until the copy is `made`. It takes over the buffer."""
        made = self._gatherer.submit(self._gather, key, blocks, buffer)
        self.copies[key] = Copy(key, buffer, made, self.copies.pop)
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

    def _gather(self, key: bytes, blocks: Sequence[int], buffer: ChunkBuffer) -> None:
        self._kv.gather(blocks, buffer)
        self._format.seal(key, buffer.view)

    def _scatter(self, key: bytes, blocks: Sequence[int], buffer: ChunkBuffer) -> bool:
        try:
            if (sound := self._format.verify(key, buffer.view)) and blocks:
                self._kv.scatter(blocks, buffer)
            return sound
        finally:
            buffer.release()


def _give_way() -> None:
    """A copy that displaces one of the model's threads stalls every stream. Only Linux has a niceness by thread."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(COPY_NICENESS)
