"""Keeps some unused blocks of the KV pool resident, so that a request does not have to fault them in.

On the CPU, the pool takes memory only as its blocks are first written. Those page faults take longer than a store needs
to deliver the same bytes, or a step to write a recurrent state, and add several percent to computing KV. So we pay for
them ahead of time: at start, and again whenever the engine has been idle for a while.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from asyncllm.engine.interrupts import running_loop
from asyncllm.kvcache.blocks import BlockPool
from asyncllm.kvcache.paged import KVPool

MAX_BYTES = 512 * 2**20
STATES = 4  # a request of a hybrid model usually takes this many or fewer: its own, and its snapshots
SLICE_BYTES = 8 * 2**20  # how much is faulted in between two checks that the engine is still idle


class Headroom:
    def __init__(self, kv: KVPool, pool: BlockPool, blocks: int, idle_seconds: float) -> None:
        """It has as many blocks as the last busy spell first touched, but at least `blocks`, up to `MAX_BYTES`."""
        block_bytes = kv.layout.block_bytes
        self._kv, self._pool, self._idle_seconds = kv, pool, idle_seconds
        self._least, self._most = blocks, MAX_BYTES // block_bytes
        self._touched_before = 0  # the pool's touched blocks before that spell
        self._slice_blocks = max(SLICE_BYTES // block_bytes, 1)
        self._resident = 0  # the blocks before this one
        self._thread = ThreadPoolExecutor(1, "asyncllm-prefault")
        self._timer: asyncio.TimerHandle | None = None
        self._is_stopped = False

    def fill(self) -> None:
        """It blocks. The work goes to the thread, so that the engine has all its threads once it has started."""
        self._thread.submit(self._fill, lambda: True).result()

    def fill_later(self, is_idle: Callable[[], bool]) -> None:
        """The same in the background. It waits first, so that a short gap between requests takes no core from them."""
        self._cancel_timer()
        if not self._is_stopped and self._missing() and (event_loop := running_loop()):
            self._timer = event_loop.call_later(self._idle_seconds, self._thread.submit, self._fill, is_idle)

    def stop(self) -> None:
        self._cancel_timer()
        self._is_stopped = True

    def close(self) -> None:
        """Call it after `stop`, and before the pool is freed. It waits for the slice that is being faulted in."""
        self._thread.shutdown()

    def _fill(self, is_wanted: Callable[[], bool]) -> None:
        """A stale count of the pool's touched blocks does no harm, so this need not run on the event loop."""
        missing, self._touched_before = self._missing(), self._pool.touched
        while missing and not self._is_stopped and is_wanted():
            self._kv.prefault(part := missing[: self._slice_blocks])
            self._resident, missing = part.stop, missing[len(part) :]

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _missing(self) -> range:
        touched = self._pool.touched
        blocks = min(max(self._least, touched - self._touched_before), self._most)
        return range(max(self._resident, touched), min(touched + blocks, self._pool.num_blocks))
