"""The scheduler's `Offload`: it gives each running sequence a load, if it could use one, and a save."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple

from asyncllm.connectors.objects import Kind, ObjectFormat, ObjectKey, ObjectKeys
from asyncllm.connectors.tiers.copier import ChunkCopier
from asyncllm.connectors.tiers.lazy_store import CLOSE_SECONDS
from asyncllm.connectors.tiers.tier import FLUSH_SECONDS, Tier
from asyncllm.engine.loop import EngineLoop
from asyncllm.engine.offload.block_copier import BlockCopier
from asyncllm.engine.offload.load import ChunkLoad, Load, LoadContext
from asyncllm.engine.offload.race import BaseRace, Race, RaceRules
from asyncllm.engine.offload.save import Save, SaveContext
from asyncllm.engine.offload.snapshot_load import SnapshotLoad
from asyncllm.engine.offload.snapshot_race import SnapshotRace
from asyncllm.engine.offload.snapshot_save import SnapshotSave
from asyncllm.engine.offload.stored_parts import StoredParts
from asyncllm.engine.offload.window_load import WindowLoad, as_source
from asyncllm.engine.offload.window_race import WindowRace
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.kvcache.blocks import BlockPool
from asyncllm.kvcache.spans import SpanGrid

logger = logging.getLogger(__name__)


class OffloadSettings(NamedTuple):
    rules: RaceRules
    reads: bool
    writes: bool
    hedge_share: float
    idle_buffer_seconds: float


class KVOffload:
    def __init__(
        self,
        settings: OffloadSettings,
        object_format: ObjectFormat,
        urls: Mapping[Tier, str],
        copier: ChunkCopier,
        pool: BlockPool,
        loop: EngineLoop,
        token_seconds: Callable[[], float],
    ) -> None:
        """`urls` maps each tier to its URL, nearest first. `token_seconds` gives the prefill time of one token."""
        self.format, self.copier, self.tiers = object_format, copier, list(urls)
        self.grid, self.writes = SpanGrid(settings.rules.chunk_size, settings.rules.block_size), settings.writes
        self._settings, self._urls, self._loop, self._token_seconds = settings, urls, loop, token_seconds
        self.layout = layout = copier.layout
        self.parts = StoredParts(layout)
        self._is_hybrid = bool(layout.state_blocks)
        self._tasks: set[asyncio.Task[None]] = set()
        self._load_context = LoadContext(
            self.grid, layout, self.parts, copier, pool, loop, settings.hedge_share, self._credit, self._tasks
        )
        self._block_copier = BlockCopier(copier, pool, loop, settings.idle_buffer_seconds)
        self._save_context = SaveContext(
            self.grid, layout, self.parts, self.tiers, self._block_copier, object_format.block_mark, self.writes
        )
        self._saves: dict[Sequence, Save] = {}
        self._loads: dict[Sequence, Load[Any]] = {}  # oldest first
        self._deadline_timer: asyncio.TimerHandle | None = None
        loop.on_attach += [tier.attach for tier in self.tiers]

    # Loading

    def load(self, sequence: Sequence) -> None:
        keys, rules = self._start_save(sequence, local_hit=sequence.computed).keys, self._settings.rules
        tiers = [tier for tier in self.tiers if not tier.stats.reads.wait_seconds]
        length, computed = len(sequence.tokens), sequence.computed
        stop = (self.grid.block_start if any(tier.keeps_tails for tier in tiers) else self.grid.chunk_start)(length)
        # The same prompt again always computes this much, so no store can have more of it.
        lacks_only_its_end = computed > 0 and length - computed <= rules.block_size * (2 if self._is_hybrid else 1)
        if self._settings.reads and tiers and computed < stop and not lacks_only_its_end:
            now = time.monotonic()
            self._loads[sequence] = load = self._start_load(sequence, stop, keys, tiers, now)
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

    def _start_load(self, sequence: Sequence, stop: int, keys: ObjectKeys, tiers: list[Tier], now: float) -> Load[Any]:
        context, start = self._load_context, (sequence, stop, self._settings.rules, self._token_seconds(), now)
        if self._is_hybrid:
            pieces = self.layout.pieces(self.grid, keeps_tails=True)
            race = SnapshotRace(*start, context.pool, [*map(as_source, tiers)], pieces)
            return SnapshotLoad(race, keys, tiers, context)
        if len(self.layout.groups) == 1 and not self.layout.groups[0].window:
            return ChunkLoad(Race(*start), keys, tiers, context)
        window_race = WindowRace(*start, context.pool, [*map(as_source, tiers)])
        if not self.parts.has_draft:
            window_race.do_without(self.layout.draft_groups)
        return WindowLoad(window_race, keys, tiers, context)

    def _credit(self, race: BaseRace[Any], tokens: int) -> None:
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
        for tier in self.tiers:
            tier.ensure_writer()
        (self._saves.get(sequence) or self._start_save(sequence, local_hit=0)).advance()

    def forget(self, sequence: Sequence) -> None:
        if load := self._loads.pop(sequence, None):
            load.race.cancel()
        if save := self._saves.pop(sequence, None):
            save.end()

    def _start_save(self, sequence: Sequence, local_hit: int) -> Save:
        keys = self.format.keys(sequence.tokens, sequence.cache_salt, sequence.adapter_digest)
        make = SnapshotSave if self._is_hybrid else Save
        self._saves[sequence] = make(sequence, keys, local_hit, self._save_context)
        return self._saves[sequence]

    # The draft model

    def drop_draft_model(self) -> None:
        """The draft model has stopped for good. Call it on the engine's loop, before another block is published.

        Its blocks will hold whatever their memory held before, which may be another tenant's KV. So none is written
        from now on, and no hit needs them. A write that has begun may end, as its copy was made before.
        """
        self.parts.has_draft = False
        for tier in self.tiers:
            tier.discard(lambda key: key.kind is Kind.DRAFT)
        for load in self._loads.values():
            if isinstance(load.race, WindowRace):
                load.race.do_without(self.layout.draft_groups)
        self._loop.wake()

    # Erasing

    async def erase(self, cache_salt: str) -> list[str]:
        """Erase a salt from the queues and the stores, and return the names of the tiers that have deleted it.

        Call it right after the scheduler's `erase`, which keeps that salt's sequences from queueing anything more.
        """
        tenants = self.format.tenants(cache_salt)

        def is_theirs(key: ObjectKey) -> bool:
            return key.label is not None and key.label.tenant in tenants

        being_written = {tier: tier.discard(is_theirs) for tier in self.tiers}
        erased = await asyncio.gather(*(tier.erase(tenants, keys) for tier, keys in being_written.items()))
        return [tier.name for tier, is_erased in zip(self.tiers, erased, strict=True) if is_erased]

    def clear_own_tiers(self) -> list[str]:
        """Empty the tiers that no other engine shares, and return their names."""
        own = [tier for tier in self.tiers if tier.name.startswith("mem://")]
        for tier in own:
            tier.replace_store(self.format.source(self._urls[tier]))
        return [tier.name for tier in own]

    # Life cycle

    def start(self) -> None:
        """Greet every store, and log what came of that. It blocks. No store need answer."""

        async def greet() -> None:
            greetings = await asyncio.gather(*(tier.connect(self._sample_keys()) for tier in self.tiers))
            for tier, (answered, words) in zip(self.tiers, greetings, strict=True):
                words = words if words.isprintable() else repr(words)  # some of them come from the server
                if answered:
                    logger.info("KV store %s answered: %s", tier.name, words)
                else:
                    logger.warning("KV store %s can't be used, so requests compute until it can: %s", tier.name, words)

        _run_on_own_loop(greet())

    def _sample_keys(self) -> list[ObjectKey]:
        """One for each size that a draft model, or the parts of a model with windows, are stored in."""
        size = self.grid.chunk_size
        keys, spans = self.format.keys([0] * size, None), [*self.grid.chunks(0, size), *self.grid.tails(0, size)]
        parts = [part for part in self.layout.parts if not part.is_whole] + self.layout.draft_parts
        return [keys.of(span, part) for part in parts for span in spans if not span.start]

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
        if any(tier.has_queued for tier in self.tiers):
            _run_on_own_loop(self._flush(timeout))
        self._free_memory()

    def release(self) -> None:
        """The last part of a shutdown, which may block."""
        for tier in self.tiers:
            tier.close_opener()

    def _free_memory(self) -> None:
        """A program may keep a closed engine around, which must not keep the chunks of mem:// alive."""
        self.copier.close()
        self.clear_own_tiers()

    def _cancel_loads(self) -> list[asyncio.Task[None]]:
        self._cancel_deadline_timer()
        self._block_copier.cancel_timer()
        while self._loads:
            self._loads.popitem()[1].race.cancel()
        return [task for task in self._tasks if not task.get_loop().is_closed() and task.cancel()]

    def _disconnect(self) -> list[asyncio.Task[None]]:
        closing = [task for tier in self.tiers for task in tier.close()]
        while self._saves:  # the answers that the shutdown has cut short
            self._saves.popitem()[1].end()
        return closing

    async def _flush(self, timeout: float | None) -> None:
        await asyncio.gather(*(tier.flush(FLUSH_SECONDS if timeout is None else timeout) for tier in self.tiers))


def _run_on_own_loop(work: Coroutine[None, None, None]) -> None:
    """On a new thread, since the caller's may be running a loop.

    `asyncio.run` ends by waiting for the loop's helper threads, and one may be stuck in a DNS query. We don't wait too.
    """
    has_ended = threading.Event()

    async def run() -> None:
        try:
            await work
        finally:
            has_ended.set()

    thread = threading.Thread(target=asyncio.run, args=(run(),), name="asyncllm-stores", daemon=True)
    thread.start()
    has_ended.wait()
    thread.join(CLOSE_SECONDS)
