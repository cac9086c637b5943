"""The scheduler's `RemoteCache`: it starts a load for each sequence that could use one, and stores full chunks."""

import asyncio
import threading
import time
from dataclasses import dataclass
from functools import partial

from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.connectors.chunk import ChunkKeys
from asyncllm.connectors.registry import display_name
from asyncllm.connectors.tiers.offloader import Copy, Offloader
from asyncllm.connectors.tiers.tier import CLOSE_SECONDS, FLUSH_SECONDS, PARALLEL_CALLS, Tier
from asyncllm.engine.core import EngineCore
from asyncllm.engine.offload.chunk_format import choose_format
from asyncllm.engine.offload.load import Load, LoadHost
from asyncllm.engine.offload.race import Race, Rules
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.worker.runner import Runner

# An lm:// server never evicts, so without a budget it would grow until it is killed.
LM_WRITE_BUDGET_BYTES = 4 * 2**30
# Buffers that a burst of chunks needed are freed after this long without a new chunk.
IDLE_BUFFER_SECONDS = 10.0


@dataclass
class _Progress:
    keys: ChunkKeys
    saved: dict[Tier, int]  # how many chunks each tier has taken, or has no need of
    full: int = 0


class KVOffload:
    def __init__(self, args: AsyncEngineArgs, runner: Runner, core: EngineCore, grace_seconds: float) -> None:
        self.format = choose_format(args, runner)
        self.chunk_size, self._block_size = args.kv_chunk_size, args.block_size
        self._rules = Rules(self.chunk_size, self._block_size, grace_seconds)
        self._urls = {self._open_tier(url, args): url for url in args.kv_stores}
        self.tiers = list(self._urls)
        self.writes = args.kv_role != "kv_consumer"
        self._reads = args.kv_role != "kv_producer"
        self.offloader = Offloader(self.format, runner.kv, PARALLEL_CALLS)
        self._core, self._pool = core, core.scheduler.blocks
        self._progress: dict[Sequence, _Progress] = {}
        self._loads: dict[Sequence, Load] = {}  # oldest first
        self._tasks: set[asyncio.Task[None]] = set()
        self._alarm: asyncio.TimerHandle | None = None
        self._buffer_timer: asyncio.TimerHandle | None = None

    def _open_tier(self, url: str, args: AsyncEngineArgs) -> Tier:
        name = display_name(url)
        budget = (args.kv_write_budget_bytes or LM_WRITE_BUDGET_BYTES) if name.startswith("lm://") else None
        return Tier(name, self.format.opener(url), self.format.size, budget)

    # Loading

    def load(self, sequence: Sequence) -> None:
        length, computed = len(sequence.tokens), sequence.computed
        lacks_only_last_block = computed > 0 and length - computed <= self._block_size
        if not self._reads or computed // self.chunk_size == length // self.chunk_size or lacks_only_last_block:
            return
        if tiers := [tier for tier in self.tiers if not tier.stats.reads.wait_seconds]:
            now, core = time.monotonic(), self._core
            race = Race(sequence, self._rules, core.pace.token_seconds, now)
            host = LoadHost(self.offloader, self._pool, core.post, core.wake, core.change, self._landed)
            self._loads[sequence] = load = Load(race, self._track(sequence).keys, tiers, host)
            for task in load.tasks:
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            load.steer(now)
            core.wake()  # for `steer` to set the alarm

    def steer(self) -> None:
        if not self._loads and self._alarm is None:
            return
        now = time.monotonic()
        for sequence, load in list(self._loads.items()):
            load.steer(now)
            if load.race.is_over:
                del self._loads[sequence]
        self._cancel_alarm()
        if deadlines := [load.race.deadline for load in self._loads.values() if load.race.deadline > now]:
            self._alarm = asyncio.get_running_loop().call_later(min(deadlines) - now, self._core.wake)

    def _landed(self, race: Race, tokens: int) -> None:
        """Later loads queue behind this one, as their prefills would, so its progress buys them time too."""
        now = time.monotonic()
        for load in reversed(self._loads.values()):
            load.race.credit(tokens, now)
            if load.race is race:
                return

    def _cancel_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None

    # Storing

    def save(self, sequence: Sequence) -> None:
        """Loaded chunks come here too, which is how a hit fills the tiers that lack it."""
        if not self.writes or sequence.computed < self.chunk_size:
            return
        progress = self._track(sequence)
        progress.full = sequence.computed // self.chunk_size
        for tier, saved in progress.saved.items():
            for index in range(saved, progress.full):
                if tier.needs(key := progress.keys[index]):
                    if not tier.has_room:
                        tier.keep_writing()
                        break  # the next full block tries again
                    tier.enqueue(self._copy(sequence, index, key))
                progress.saved[tier] = index + 1

    def _copy(self, sequence: Sequence, index: int, key: bytes) -> Copy:
        if key in self.offloader.copies:
            return self.offloader.copies[key]
        self._free_buffers_later()
        count = self.chunk_size // self._block_size
        blocks = sequence.blocks[index * count : (index + 1) * count].tolist()
        self._pool.hold(blocks)
        copy = self.offloader.gather(key, blocks)
        post, release = self._core.post, partial(self._pool.release, blocks)
        copy.made.add_done_callback(lambda _: post(release))
        return copy

    def _free_buffers_later(self) -> None:
        if self._buffer_timer is not None:
            self._buffer_timer.cancel()
        self._buffer_timer = asyncio.get_running_loop().call_later(IDLE_BUFFER_SECONDS, self._free_buffers)

    def _free_buffers(self) -> None:
        self.offloader.free_idle_buffers()
        if self.offloader.copies:
            self._free_buffers_later()

    def forget(self, sequence: Sequence) -> None:
        if load := self._loads.pop(sequence, None):
            load.race.is_over = True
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
        """Empty the tiers that no other engine shares, and name them."""
        own = [tier for tier in self.tiers if tier.name.startswith("mem://")]
        for tier in own:
            tier.replace_store(self.format.opener(self._urls[tier]))
        return [tier.name for tier in own]

    async def aclose(self, timeout: float | None) -> None:
        """Store what is queued, within `timeout`."""
        try:
            for stop in (self._cancel_loads, self._disconnect):
                if tasks := stop():
                    await asyncio.wait(tasks, timeout=2 * CLOSE_SECONDS)
            await self._flush(timeout)
        finally:
            self.offloader.close()

    def close(self, timeout: float | None) -> None:
        """`aclose` for when the loop can't run meanwhile: a thread flushes."""
        self._cancel_loads()
        self._disconnect()
        if self.offloader.copies:
            flusher = threading.Thread(target=lambda: asyncio.run(self._flush(timeout)), name="asyncllm-flush")
            flusher.start()
            flusher.join()
        self.offloader.close()

    def _cancel_loads(self) -> list[asyncio.Task[None]]:
        self._cancel_alarm()
        if self._buffer_timer is not None:
            self._buffer_timer.cancel()
        for sequence in list(self._loads):
            self.forget(sequence)
        return [task for task in self._tasks if not task.get_loop().is_closed() and task.cancel()]

    def _disconnect(self) -> list[asyncio.Task[None]]:
        return [task for tier in self.tiers for task in tier.close()]

    async def _flush(self, timeout: float | None) -> None:
        await asyncio.gather(*(tier.flush(FLUSH_SECONDS if timeout is None else timeout) for tier in self.tiers))
