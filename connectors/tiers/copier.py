"""Copies objects between KV blocks and the host buffers that stores read and fill. Call it from one thread at a time.

A gather collects an object's blocks into a buffer to be saved, and a scatter spreads a loaded buffer over blocks. Both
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

from asyncllm.connectors.objects import ObjectFormat, ObjectKey
from asyncllm.kvcache.paged import ChunkBuffer, KVPool

COPY_NICENESS = 5


@dataclass
class ChunkCopy:
    """An object's copy in a host buffer. The tiers that have yet to write it share it, and the last one frees it."""

    key: ObjectKey
    made: Future[ChunkBuffer]
    on_last_release: Callable[[ObjectKey], object]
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
    def __init__(self, object_format: ObjectFormat, kv: KVPool, kept_buffers: int) -> None:
        """`kept_buffers` buffers are allocated now and never freed, so that a first load need not wait for one."""
        self.copies: dict[bytes, ChunkCopy] = {}
        self._format, self._kv, self._kept_buffers = object_format, kv, kept_buffers
        self.layout = kv.layout
        self._gathered_sizes: set[int] = set()
        kv.preallocate_buffers(object_format.chunk_bytes, kept_buffers)
        # Scatters have their own threads, so that a request's load never waits behind background saves.
        self._scatterer = ThreadPoolExecutor(2, "asyncllm-scatter", _lower_priority)
        self._gatherer = ThreadPoolExecutor(1, "asyncllm-gather", _lower_priority)

    async def take_buffer(self, key: ObjectKey) -> ChunkBuffer | None:
        """A buffer to load the object into, or None if there is no memory. A tail too gets one of a chunk's size."""
        if buffer := self._kv.take_idle_buffer(self._format.chunk_bytes):
            return buffer.shorten(key.size)
        taken = self._scatterer.submit(self._kv.take_buffer, self._format.chunk_bytes)
        try:
            return (await asyncio.wrap_future(taken)).shorten(key.size)
        except (MemoryError, OSError, RuntimeError):  # torch reports a failed allocation as a RuntimeError.
            return None
        except asyncio.CancelledError:
            _release_when_made(taken)
            raise

    def free_idle_buffers(self) -> None:
        kept = dict.fromkeys(self._gathered_sizes, 0) | {self._format.chunk_bytes: self._kept_buffers}
        for size, count in kept.items():
            self._gatherer.submit(self._kv.free_idle_buffers, size, count)

    def gather(self, key: ObjectKey, blocks: Sequence[int]) -> ChunkCopy:
        """Start to copy the blocks out. They must not change until the result's `made` future is done."""
        self._gathered_sizes.add(key.size)
        self.copies[key] = ChunkCopy(key, self._gatherer.submit(self._gather, key, blocks), self.copies.pop)
        return self.copies[key]

    def scatter(self, key: ObjectKey, blocks: Sequence[int], buffer: ChunkBuffer) -> Future[bool]:
        """Verify the chunk, copy it to the blocks if it is valid, and release the buffer.

        A negative block number stands for a part of the chunk that is not wanted. The result says whether it was valid.
        """
        return self._scatterer.submit(self._scatter, key, blocks, buffer)

    def verify(self, key: ObjectKey, buffer: ChunkBuffer) -> Future[bool]:
        """Only verify the chunk, and release the buffer."""
        return self.scatter(key, (), buffer)

    def close(self) -> None:
        self._scatterer.shutdown()
        self._gatherer.shutdown()

    def _gather(self, key: ObjectKey, blocks: Sequence[int]) -> ChunkBuffer:
        buffer = self._kv.take_buffer(key.size)
        try:
            self._kv.gather(blocks, buffer, key.part)
            self._format.seal(key, buffer.view)
        except BaseException:
            buffer.release()
            raise
        return buffer

    def _scatter(self, key: ObjectKey, blocks: Sequence[int], buffer: ChunkBuffer) -> bool:
        try:
            if (valid := self._format.unseal(key, buffer.view)) and blocks:
                self._kv.scatter(blocks, buffer, key.part)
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
