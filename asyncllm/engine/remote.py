"""The scheduler's `RemoteCache`: it turns sequences into chunks for the offloader."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from asyncllm.connectors.offloader import Chunk, Offloader
from asyncllm.connectors.registry import open_store
from asyncllm.connectors.store import ChunkSpec
from asyncllm.engine.runner import Runner
from asyncllm.engine.scheduler import Scheduler
from asyncllm.engine.sequence import Sequence
from asyncllm.kvcache.identity import DigestChain

logger = logging.getLogger(__name__)


@dataclass
class _Progress:
    keys: DigestChain
    saved: int = 0  # chunks that the offloader has taken, or has no need of
    unsaved: int = 0  # full chunks behind those, for which its queue had no room so far
    load: asyncio.Task[int] | None = None


class RemoteKV:
    def __init__(
        self,
        url: str,
        chunk_size: int,
        runner: Runner,
        scheduler: Scheduler,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        """`post` runs a callback on the engine's loop, and may be called from any thread."""
        layout = runner.kv.layout
        spec = ChunkSpec(runner.fingerprint.hex(), str(layout.dtype).split(".")[-1], layout.chunk_shape(chunk_size))
        open_store(url, spec)  # imports its client, which the first request should not wait for
        self.offloader = Offloader(partial(open_store, url, spec), spec, runner.kv)
        self._chunk_size, self._block_size = chunk_size, layout.block_size
        self._scheduler, self._post = scheduler, post
        self._progress: dict[Sequence, _Progress] = {}
        self._loads: set[asyncio.Task[int]] = set()

    def load(self, sequence: Sequence) -> bool:
        length, computed = len(sequence.tokens), sequence.computed
        first, end = computed // self._chunk_size, length // self._chunk_size
        lacks_only_last_block = computed > 0 and length - computed <= self._block_size
        if first == end or lacks_only_last_block or self.offloader.health.reads.wait_seconds:
            return False
        progress = self._track(sequence)
        shared = computed // self._block_size
        blocks = [-1] * shared + sequence.blocks[shared:].tolist()
        chunks = [Chunk(progress.keys[index], blocks[self._blocks_of(index)]) for index in range(first, end)]
        progress.load = task = asyncio.create_task(self.offloader.load(chunks), name="asyncllm-load")
        self._loads.add(task)
        task.add_done_callback(lambda _: self._post(partial(self._loaded, sequence, first, task)))
        return True

    def save(self, sequence: Sequence) -> None:
        full = sequence.computed // self._chunk_size
        if not full:
            return
        progress, pool = self._track(sequence), self._scheduler.blocks
        while progress.saved < full:
            key = progress.keys[progress.saved]
            if self.offloader.needs(key):
                blocks = sequence.blocks[self._blocks_of(progress.saved)].tolist()
                copied = self.offloader.save(Chunk(key, blocks))
                if copied is None:
                    break  # the next full block tries again
                pool.hold(blocks)
                copied.add_done_callback(partial(self._copied, blocks))
            progress.saved += 1
        progress.unsaved = max(full - progress.saved, 0)

    def forget(self, sequence: Sequence) -> None:
        if progress := self._progress.pop(sequence, None):
            self.offloader.stats.dropped += progress.unsaved
            if progress.load is not None:
                progress.load.cancel()

    async def aclose(self, timeout: float | None) -> None:
        if loads := self._cancel_loads():
            await asyncio.wait(loads)
        await self.offloader.aclose(timeout)

    def close(self, timeout: float | None) -> None:
        self._cancel_loads()
        self.offloader.close(timeout)

    def _track(self, sequence: Sequence) -> _Progress:
        if sequence not in self._progress:
            self._progress[sequence] = _Progress(DigestChain(sequence.root, sequence.tokens, self._chunk_size))
        return self._progress[sequence]

    def _blocks_of(self, index: int) -> slice:
        count = self._chunk_size // self._block_size
        return slice(index * count, (index + 1) * count)

    def _loaded(self, sequence: Sequence, first: int, task: asyncio.Task[int]) -> None:
        self._loads.remove(task)
        count = 0
        if not task.cancelled():
            if task.exception() is None:
                count = task.result()
            else:
                logger.error("A KV load has failed", exc_info=task.exception())
        self._scheduler.loaded(sequence, (first + count) * self._chunk_size)

    def _copied(self, blocks: list[int], _: object) -> None:
        self._post(partial(self._scheduler.blocks.release, blocks))

    def _cancel_loads(self) -> list[asyncio.Task[int]]:
        return [task for task in self._loads if not task.get_loop().is_closed() and task.cancel()]
