"""Copies chunks between KV blocks and the host buffers that stores read and fill. Call it from one thread at a time.

A gather collects a chunk's blocks into a buffer to be saved, and a scatter spreads a loaded buffer over blocks. Both
run on worker threads. So do the allocation and freeing of buffers, since pinning memory for a GPU takes milliseconds.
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
class ChunkCopy:
    """A chunk's copy in a host buffer. The tiers that have yet to write it share it, and the last one frees it."""

    key: bytes
    made: Future[ChunkBuffer]
    on_last_release: Callable[[bytes], object]
    references: int = 0

    def retain(self) -> Self:
        self.references += 1
        return self

    async def value(self) -> memoryview:
        return (await asyncio.shield(asyncio.wrap_future(self.made))).view

    def release(self) -> None:
        self.references -= 1
        if not self.references:
            self.on_last_release(self.key)
            _release_when_made(self.made)


class ChunkCopier:
    def __init__(self, chunk_format: ChunkFormat, kv: PagedKV, kept_buffers: int) -> None:
        """`kept_buffers` buffers are allocated now and never freed, so that a first load need not wait for one."""
        self.copies: dict[bytes, ChunkCopy] = {}
        self._format, self._kv, self._kept_buffers = chunk_format, kv, kept_buffers
        kv.preallocate_buffers(chunk_format.size, kept_buffers)
        # Scatters have their own threads, so that a request's load never waits behind background saves.
        self._scatterer = ThreadPoolExecutor(2, "asyncllm-scatter", _lower_priority)
        self._gatherer = ThreadPoolExecutor(1, "asyncllm-gather", _lower_priority)

    async def take_buffer(self) -> ChunkBuffer | None:
        """A buffer for one chunk, or None if there is no memory for it."""
        if buffer := self._kv.take_idle_buffer(self._format.size):
            return buffer
        taken = self._scatterer.submit(self._kv.take_buffer, self._format.size)
        try:
            return await asyncio.wrap_future(taken)
        except (MemoryError, OSError, RuntimeError):  # torch reports a failed allocation as a RuntimeError.
            return None
        except asyncio.CancelledError:
            _release_when_made(taken)
            raise

    def free_idle_buffers(self) -> None:
        self._gatherer.submit(self._kv.free_idle_buffers, self._format.size, self._kept_buffers)

    def gather(self, key: bytes, blocks: Sequence[int]) -> ChunkCopy:
        """Start to copy the blocks out. They must not change until the result's `made` future is done."""
        self.copies[key] = ChunkCopy(key, self._gatherer.submit(self._gather, key, blocks), self.copies.pop)
        return self.copies[key]

    def scatter(self, key: bytes, blocks: Sequence[int], buffer: ChunkBuffer) -> Future[bool]:
        """Verify the chunk, copy it to the blocks if it is valid, and release the buffer.

        A negative block number stands for a part of the chunk that is not wanted. The result says whether it was valid.
        """
        return self._scatterer.submit(self._scatter, key, blocks, buffer)

    def verify(self, key: bytes, buffer: ChunkBuffer) -> Future[bool]:
        """Only verify the chunk, and release the buffer."""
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
            if (valid := self._format.verify(key, buffer.view)) and blocks:
                self._kv.scatter(blocks, buffer)
            return valid
        finally:
            buffer.release()


def _release_when_made(made: Future[ChunkBuffer]) -> None:
    if not made.cancel():
        made.add_done_callback(lambda _: None if made.exception() else made.result().release())


def _lower_priority() -> None:
    """A copy that takes a core from the model stalls every stream. Only Linux can set one thread's niceness."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(COPY_NICENESS)
