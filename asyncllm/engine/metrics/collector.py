"""Answers a Prometheus scrape, on any thread: the recorded counts, and gauges that are read from the engine."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from asyncllm.connectors.tiers.call_guard import TierStats
from asyncllm.engine.loop import EngineLoop
from asyncllm.engine.metrics.export import Values, fill
from asyncllm.engine.metrics.recorder import MetricsRecorder
from asyncllm.engine.requests.request import Request
from asyncllm.engine.scheduling.interfaces import StepScheduler
from asyncllm.lora.slots import Slots
from asyncllm.ops.backend import Ops


class CacheInfo(NamedTuple):
    """The labels of `vllm:cache_config_info`."""

    block_size: int
    cache_dtype: str
    num_gpu_blocks: int
    enable_prefix_caching: bool
    gpu_memory_utilization: float


class MetricsCollector(Collector):
    def __init__(
        self,
        model_name: str,
        cache_info: CacheInfo,
        recorder: MetricsRecorder,
        loop: EngineLoop,
        scheduler: StepScheduler,
        slots: Slots[Request],
        ops: Ops,
        tiers: Sequence[TierStats],
    ) -> None:
        self._labels = {"model_name": model_name, "engine": "0"}
        self._cache_info, self._recorder, self._ops, self._tiers = cache_info, recorder, ops, tiers
        self._loop, self._scheduler, self._slots = loop, scheduler, slots

    def collect(self) -> list[Metric]:
        with self._recorder.lock:
            recorded = [*self._counts(), *self._speculation()]
            recorded += [histogram.export(self._labels) for histogram in self._recorder.histograms]
            recorded += self._stores() if self._tiers else ()
        return [*self._load(), *recorded, *self._device()]

    def _load(self) -> Iterator[Metric]:
        # A stopped engine leaves its queues as they were, but it has no load.
        scheduler, slots, live = self._scheduler, self._slots, self._loop.error is None
        running = list(scheduler.running) if live else []
        adapters = {"running": slots.running() if live else [], "waiting": slots.waiting() if live else []}
        reasons = {"capacity": scheduler.num_waiting if live else 0, "deferred": len(adapters["waiting"])}
        loading = sum(sequence.load_boundary is not None for sequence in running)
        usage = scheduler.cache_usage if live else 0
        yield self._gauge("vllm:num_requests_running", "Sequences that hold KV blocks.", len(running))
        yield self._gauge("vllm:num_requests_waiting", "In the queue, or without a slot.", sum(reasons.values()))
        yield self._gauge("vllm:num_requests_waiting_by_reason", "Deferred: for an adapter's slot.", reasons, "reason")
        yield self._gauge("asyncllm_num_requests_loading", "Running sequences that a store may still supply.", loading)
        yield self._gauge("vllm:kv_cache_usage_perc", "The share of blocks held, 0 to 1.", usage)
        yield self._counter("vllm:num_preemptions", "Sequences sent back to the queue.", scheduler.preemptions)
        config = self._labels | {name: str(value) for name, value in self._cache_info._asdict().items()}
        yield fill(Metric("vllm:cache_config_info", "The KV cache's settings, as labels.", "gauge"), config, 1)
        if slots.count:
            labels = {"max_lora": str(slots.count)}
            for state, used in adapters.items():
                labels[f"{state}_lora_adapters"] = ",".join(sorted({adapter.lora_name for adapter in used}))
            info = Metric("vllm:lora_requests_info", "The adapters in use, as labels; the value is the time.", "gauge")
            yield fill(info, labels, time.time())

    def _counts(self) -> Iterator[Metric]:
        recorder = self._recorder
        prompt, local, remote = recorder.prompt_tokens, recorder.local_tokens, recorder.remote_tokens
        sources = {"local_compute": prompt - local - remote, "local_cache_hit": local, "external_kv_transfer": remote}
        asked_local = prompt if self._cache_info.enable_prefix_caching else 0
        asked_remote = prompt - local if self._tiers else 0
        yield self._counter("vllm:request_success", "Finished answers.", recorder.finished, "finished_reason")
        yield self._counter("vllm:prompt_tokens", "Prompt tokens, counted once they are computed.", prompt)
        yield self._counter("vllm:prompt_tokens_by_source", "Prompt tokens by their KV's source.", sources, "source")
        yield self._counter("vllm:prompt_tokens_cached", "Prompt tokens that were not computed.", local + remote)
        yield self._counter("vllm:generation_tokens", "Generated tokens.", recorder.generated_tokens)
        yield self._counter("vllm:prefix_cache_queries", "Tokens sought in the prefix cache.", asked_local)
        yield self._counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", local)
        yield self._counter("vllm:external_prefix_cache_queries", "Tokens left for the store.", asked_remote)
        yield self._counter("vllm:external_prefix_cache_hits", "Tokens loaded from the store.", remote)

    def _speculation(self) -> Iterator[Metric]:
        drafts, name = self._recorder.drafts_by_accepted.items(), "vllm:spec_decode_num_"
        positions = range(self._recorder.longest_draft or 1)
        reached = {str(at): sum(n for accepted, n in drafts if accepted > at) for at in positions}
        yield self._counter(f"{name}drafts", "Drafts that a step has checked.", self._recorder.drafts)
        yield self._counter(f"{name}draft_tokens", "Tokens in those drafts.", self._recorder.drafted_tokens)
        yield self._counter(f"{name}accepted_tokens", "Drafted tokens that were right.", sum(reached.values()))
        yield self._counter(f"{name}accepted_tokens_per_pos", "The same, by place in the draft.", reached, "position")

    def _device(self) -> Iterator[Metric]:
        pools = {name: pool.stats() for name, pool in self._ops.pools().items()}
        for family, field, description in (
            (self._counter, "hits", "Blocks served from the pool."),
            (self._counter, "misses", "Blocks that had to be allocated."),
            (self._gauge, "retained_bytes", "Idle memory kept for reuse."),
            (self._gauge, "classes", "Size classes with an idle block."),
            (self._gauge, "live_blocks", "Blocks in use."),
        ):
            values = {name: getattr(stats, field) for name, stats in pools.items()}
            yield family(f"asyncllm_pool_{field}", description, values, "pool")
        replaced = len(self._ops.replaced_kernels)
        yield self._gauge("asyncllm_replaced_kernels", "Kernels that failed their check at start.", replaced)

    def _stores(self) -> Iterator[Metric]:
        def family(
            kind: str, name: str, description: str, read: Callable[[TierStats], Values | None], label: str = ""
        ) -> Metric:
            metric = Metric(f"asyncllm_kv_store_{name}", description, kind)
            for tier in self._tiers:
                if (values := read(tier)) is not None:
                    fill(metric, self._labels | {"tier": tier.name}, values, label)
            return metric

        yield family("counter", "hit_tokens", "Tokens loaded, resumptions included.", lambda tier: tier.hit_tokens)
        yield family("counter", "chunks", "Chunks and tails, by outcome.", lambda tier: tier.objects, "outcome")
        yield family("counter", "bytes", "Bytes of chunks and tails.", lambda tier: tier.moved, "direction")
        yield family("counter", "errors", "Calls that failed or timed out.", lambda tier: tier.errors)
        yield family("gauge", "queued_bytes", "Copies that wait to be stored.", lambda tier: tier.queued_bytes)
        yield family("gauge", "backlog_bytes", "Cached KV to be stored or refreshed.", lambda tier: tier.backlog_bytes)
        yield family("gauge", "size_bytes", "What the store holds, where it can tell.", lambda tier: tier.used_bytes)
        yield family("gauge", "breaker_state", "0 closed, 1 half-open, 2 open.", _breaker_states, "direction")
        calls = None
        for (tier, call), histogram in self._recorder.store_calls.items():
            calls = histogram.export(self._labels | {"tier": tier, "call": call}, calls)
        yield from [calls] if calls else ()

    def _counter(self, name: str, description: str, values: Values, label: str = "") -> Metric:
        return fill(Metric(name, description, "counter"), self._labels, values, label)

    def _gauge(self, name: str, description: str, values: Values, label: str = "") -> Metric:
        return fill(Metric(name, description, "gauge"), self._labels, values, label)


def _breaker_states(tier: TierStats) -> dict[str, float]:
    sides = {"read": tier.reads, "write": tier.writes}
    return {side: breaker.is_tripped + bool(breaker.wait_seconds) for side, breaker in sides.items()}
