"""The scheduler's `Offload`: it starts a load for each sequence that could use one, and saves each full chunk."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from asyncllm.connectors.chunk import ChunkFormat, ChunkKeys
from asyncllm.connectors.tiers.copier import ChunkCopier, ChunkCopy
from asyncllm.connectors.tiers.tier import CLOSE_SECONDS, FLUSH_SECONDS, Tier
from asyncllm.engine.loop import EngineLoop
from asyncllm.engine.offload.load import ChunkLoad, LoadContext
from asyncllm.engine.offload.race import Race, RaceRules
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.kvcache.blocks import BlockPool


class OffloadSettings(NamedTuple):
    rules: RaceRules
    reads: bool
    writes: bool
    hedge_share: float
    idle_buffer_seconds: float


@dataclass
class _Progress:
    keys: ChunkKeys
    saved: dict[Tier, int]  # how many of the leading chunks each tier has queued, or already has
    full: int = 0  # how many chunks are computed


class KVOffload:
    def __init__(
        self,
        settings: OffloadSettings,
        chunk_format: ChunkFormat,
        urls: Mapping[Tier, str],
        copier: ChunkCopier,
        pool: BlockPool,
        loop: EngineLoop,
        token_seconds: Callable[[], float],
    ) -> None:
        """`urls` maps each tier to its URL, nearest first. `token_seconds` gives the prefill time of one token."""
        self.format, self.copier, self.tiers = chunk_format, copier, list(urls)
        self.chunk_size, self.writes = settings.rules.chunk_size, settings.writes
        self._settings, self._urls, self._pool, self._loop = settings, urls, pool, loop
        self._token_seconds = token_seconds
        self._load_context = LoadContext(copier, pool, loop, settings.hedge_share, self._credit)
        self._progress: dict[Sequence, _Progress] = {}
        self._loads: dict[Sequence, ChunkLoad] = {}  # oldest first
        self._tasks: set[asyncio.Task[None]] = set()
        self._deadline_timer: asyncio.TimerHandle | None = None
        self._buffer_timer: asyncio.TimerHandle | None = None

    # Loading

    def load(self, sequence: Sequence) -> None:
        rules, length, computed = self._settings.rules, len(sequence.tokens), sequence.computed
        lacks_a_chunk = computed // self.chunk_size < length // self.chunk_size
        lacks_only_last_block = computed > 0 and length - computed <= rules.block_size
        if not self._settings.reads or not lacks_a_chunk or lacks_only_last_block:
            return
        if tiers := [tier for tier in self.tiers if not tier.stats.reads.wait_seconds]:
            now = time.monotonic()
            race = Race(sequence, rules, self._token_seconds(), now)
            self._loads[sequence] = load = ChunkLoad(race, self._track(sequence).keys, tiers, self._load_context)
            for task in load.tasks:
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            load.update_race(now)
            self._loop.wake()  # so that `update_loads` sets a timer for the race's deadline

    def update_loads(self) -> None:
        if not self._loads and self._deadline_timer is None:
            return
        now = time.monotonic()
        for sequence, load in list(self._loads.items()):
            load.update_race(now)
            if load.race.is_over:
                del self._loads[sequence]
        self._cancel_deadline_timer()
        if deadlines := [load.race.deadline for load in self._loads.values() if load.race.deadline > now]:
            self._deadline_timer = asyncio.get_running_loop().call_later(min(deadlines) - now, self._loop.wake)

    def _credit(self, race: Race, tokens: int) -> None:
        """Later loads are queued behind this one, so its progress moves their deadlines out too."""
        now = time.monotonic()
        for load in reversed(self._loads.values()):
            load.race.credit(tokens, now)
            if load.race is race:
                return

    def _cancel_deadline_timer(self) -> None:
        if self._deadline_timer is not None:
            self._deadline_timer.cancel()
            self._deadline_timer = None

    # Saving

    def save(self, sequence: Sequence) -> None:
        """Loaded chunks come here too, which is how a hit in one tier fills the others."""
        if not self.writes or sequence.computed < self.chunk_size:
            return
        progress = self._track(sequence)
        progress.full = sequence.computed // self.chunk_size
        for tier, saved in progress.saved.items():
            for index in range(saved, progress.full):
                if tier.needs(key := progress.keys[index]):
                    if not tier.has_room:
                        tier.ensure_writer()
                        break  # it is tried again when the sequence fills its next block
                    tier.enqueue(self._copy(sequence, index, key))
                progress.saved[tier] = index + 1

    def _copy(self, sequence: Sequence, index: int, key: bytes) -> ChunkCopy:
        """The copy holds its blocks until it is made, because the sequence may end before that."""
        if key in self.copier.copies:
            return self.copier.copies[key]
        self._free_buffers_later()
        count = self.chunk_size // self._settings.rules.block_size
        blocks = sequence.blocks[index * count : (index + 1) * count].tolist()
        self._pool.hold(blocks)
        copy = self.copier.gather(key, blocks)
        post, release = self._loop.post, partial(self._pool.release, blocks)
        copy.made.add_done_callback(lambda _: post(release))
        return copy

    def _free_buffers_later(self) -> None:
        if self._buffer_timer is not None:
            self._buffer_timer.cancel()
        seconds = self._settings.idle_buffer_seconds
        self._buffer_timer = asyncio.get_running_loop().call_later(seconds, self._free_buffers)

    def _free_buffers(self) -> None:
        self.copier.free_idle_buffers()
        if self.copier.copies:
            self._free_buffers_later()

    def forget(self, sequence: Sequence) -> None:
        if load := self._loads.pop(sequence, None):
            load.race.cancel()
        if progress := self._progress.pop(sequence, None):
            for tier, saved in progress.saved.items():
                tier.stats.chunks["dropped"] += sum(tier.needs(progress.keys[i]) for i in range(saved, progress.full))

    def _track(self, sequence: Sequence) -> _Progress:
        if sequence not in self._progress:
            keys = self.format.keys(sequence.tokens, sequence.cache_salt)
            self._progress[sequence] = _Progress(keys, dict.fromkeys(self.tiers, 0))
        return self._progress[sequence]

    # Life cycle

    def clear_own_tiers(self) -> list[str]:
        """Empty the tiers that no other engine shares, and return their names."""
        own = [tier for tier in self.tiers if tier.name.startswith("mem://")]
        for tier in own:
            tier.replace_store(self.format.opener(self._urls[tier]))
        return [tier.name for tier in own]

    async def aclose(self, timeout: float | None) -> None:
        """Write what is queued, for up to `timeout` seconds."""
        try:
            for stop in (self._cancel_loads, self._disconnect):
                if tasks := stop():
                    await asyncio.wait(tasks, timeout=2 * CLOSE_SECONDS)
            await self._flush(timeout)
        finally:
            self._free_memory()

    def close(self, timeout: float | None) -> None:
        """A blocking `aclose`, for when the engine's event loop can't run. It writes on a loop of its own."""
        self._cancel_loads()
        self._disconnect()
        if self.copier.copies:
            flusher = threading.Thread(target=lambda: asyncio.run(self._flush(timeout)), name="asyncllm-flush")
            flusher.start()
            flusher.join()
        self._free_memory()

    def _free_memory(self) -> None:
        """A program may keep a closed engine around, which must not keep the chunks of mem:// alive."""
        self.copier.close()
        self.clear_own_tiers()

    def _cancel_loads(self) -> list[asyncio.Task[None]]:
        self._cancel_deadline_timer()
        if self._buffer_timer is not None:
            self._buffer_timer.cancel()
        for sequence in list(self._loads):
            self.forget(sequence)
        return [task for task in self._tasks if not task.get_loop().is_closed() and task.cancel()]

    def _disconnect(self) -> list[asyncio.Task[None]]:
        return [task for tier in self.tiers for task in tier.close()]

    async def _flush(self, timeout: float | None) -> None:
        await asyncio.gather(*(tier.flush(FLUSH_SECONDS if timeout is None else timeout) for tier in self.tiers))
