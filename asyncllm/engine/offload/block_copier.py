"""Copies blocks of the pool for the write queues, and holds them for as long as that takes."""

import asyncio
from collections.abc import Callable
from functools import partial

from asyncllm.connectors.objects import ObjectKey
from asyncllm.connectors.tiers.copier import ChunkCopier, ChunkCopy
from asyncllm.engine.interrupts import running_loop
from asyncllm.engine.loop import EngineLoop
from asyncllm.kvcache.blocks import BlockPool


class BlockCopier:
    def __init__(self, copier: ChunkCopier, pool: BlockPool, loop: EngineLoop, idle_seconds: float) -> None:
        """The buffers that a burst of copies has needed are freed after `idle_seconds` without a new one."""
        self._copier, self._pool, self._loop, self._idle_seconds = copier, pool, loop, idle_seconds
        self._timer: asyncio.TimerHandle | None = None

    def find(self, digests: list[bytes]) -> list[int] | None:
        """Their blocks in the prefix cache, if it has them all."""
        blocks = self._pool.find(digests)
        return blocks if len(blocks) == len(digests) else None

    def copy(self, key: ObjectKey, find_blocks: Callable[[], list[int] | None]) -> ChunkCopy | None:
        if key in self._copier.copies:  # another tier has yet to write it
            return self._copier.copies[key]
        if (blocks := find_blocks()) is None:
            return None
        if self._loop.error is not None:  # This is the flush at shutdown, after which no block is given out again.
            return self._copier.gather(key, blocks)
        self._free_buffers_later()
        return self._loop.change(self._gather, key, blocks)

    def cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _gather(self, key: ObjectKey, blocks: list[int]) -> ChunkCopy:
        self._pool.hold(blocks)
        copy = self._copier.gather(key, blocks)
        post, release = self._loop.post, partial(self._pool.release, blocks)
        copy.made.add_done_callback(lambda _: post(release))
        return copy

    def _free_buffers_later(self) -> None:
        self.cancel_timer()
        if event_loop := running_loop():  # A stream may be closed while no loop runs.
            self._timer = event_loop.call_later(self._idle_seconds, self._free_buffers)

    def _free_buffers(self) -> None:
        self._copier.free_idle_buffers()
        if self._copier.copies:
            self._free_buffers_later()
