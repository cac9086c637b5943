"""The engine's Prometheus metrics, under vLLM's names where it has them.

The loop only adds to plain numbers. Everything that could fail or take a lock happens in a scrape.
"""

import itertools
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from asyncllm.args import AsyncEngineArgs
from asyncllm.connectors.tier import TierStats
from asyncllm.engine.request import Answer, Request
from asyncllm.engine.scheduler import Scheduler
from asyncllm.lora.slots import Slots
from asyncllm.ops.batch import StepLimits
from asyncllm.ops.interface import Ops

_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160)
_PER_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_PER_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_PER_CALL = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)

_Values = float | Mapping[str, float]


class _Histogram:
    def __init__(self, name: str, description: str, bounds: Iterable[float], prefix: str = "vllm") -> None:
        self._name, self._description = f"{prefix}:{name}", description
        self._bounds = [float(bound) for bound in bounds]
        self._counts = [0] * (len(self._bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def export(self, labels: Mapping[str, str]) -> Metric:
        family = HistogramMetricFamily(self._name, self._description, labels=list(labels))
        buckets = zip([*map(str, self._bounds), "+Inf"], itertools.accumulate(self._counts), strict=True)
        family.add_metric(list(labels.values()), list(buckets), self._sum)
        return family


class Metrics(Collector):
    def __init__(
        self, args: AsyncEngineArgs, limits: StepLimits, ops: Ops, scheduler: Scheduler, slots: Slots[Request]
    ) -> None:
        self._tiers: list[TierStats] = []
        self._store_calls: dict[tuple[str, str], _Histogram] = {}
        self._args, self._ops, self._scheduler, self._slots = args, ops, scheduler, slots
        self._labels = {"model_name": args.served_model_names[0], "engine": "0"}
        self._prompt_tokens = self._local_tokens = self._remote_tokens = self._generated_tokens = 0
        self._finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)

        lengths = [n for power in range(10) for n in (10**power, 2 * 10**power, 5 * 10**power)]
        lengths = [n for n in lengths if n <= limits.context]
        self._first_token = _Histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", (*_FIRST_TOKEN, 640, 2560)
        )
        self._token_gap = _Histogram("inter_token_latency_seconds", "From one token to the next.", _PER_TOKEN)
        self._mean_gap = _Histogram("request_time_per_output_token_seconds", "A request's mean gap.", _PER_TOKEN)
        self._end_to_end = _Histogram("e2e_request_latency_seconds", "From arrival to the end.", _PER_REQUEST)
        self._queue = _Histogram("request_queue_time_seconds", "From arrival to the first step.", _PER_REQUEST)
        self._inference = _Histogram("request_inference_time_seconds", "First step to last token.", _PER_REQUEST)
        self._prefill = _Histogram("request_prefill_time_seconds", "First step to first token.", _PER_REQUEST)
        self._decode = _Histogram("request_decode_time_seconds", "First token to last token.", _PER_REQUEST)
        self._prompt_length = _Histogram("request_prompt_tokens", "Tokens in a prompt.", lengths)
        self._answer_length = _Histogram("request_generation_tokens", "Tokens in an answer.", lengths)
        self._step_rows = _Histogram("iteration_tokens_total", "Tokens in a step.", (1, *(2**n for n in range(3, 15))))

    def watch(self, tier: TierStats) -> None:
        self._tiers.append(tier)
        for call in ("lookup", "get", "put"):
            histogram = _Histogram("kv_store_call_seconds", "Calls that were answered.", _PER_CALL, "asyncllm")
            self._store_calls[tier.name, call] = histogram
        tier.timed = partial(self._time_call, tier.name)

    def stepped(self, rows: int) -> None:
        self._step_rows.observe(rows)

    def drew(self, answer: Answer, now: float) -> None:
        self._generated_tokens += 1
        if answer.first_token_at:
            self._token_gap.observe(now - answer.last_token_at)
        else:
            answer.first_token_at = now
            self._first_token.observe(now - answer.request.arrived_at)
            self._prompt_tokens += answer.sequence.prompt_length
            self._local_tokens += answer.sequence.local_tokens
            self._remote_tokens += answer.sequence.remote_tokens
        answer.last_token_at = now

    def finished(self, answer: Answer, reason: str, now: float) -> None:
        self._finished[reason] += 1
        if not answer.first_token_at:
            return
        sequence, arrived_at = answer.sequence, answer.request.arrived_at
        generated, decoding = (
            len(sequence.tokens) - sequence.prompt_length,
            answer.last_token_at - answer.first_token_at,
        )
        self._end_to_end.observe(now - arrived_at)
        self._queue.observe(answer.scheduled_at - arrived_at)
        self._inference.observe(answer.last_token_at - answer.scheduled_at)
        self._prefill.observe(answer.first_token_at - answer.scheduled_at)
        self._decode.observe(decoding)
        self._prompt_length.observe(sequence.prompt_length)
        self._answer_length.observe(generated)
        if generated > 1:
            self._mean_gap.observe(decoding / (generated - 1))

    def collect(self) -> Iterator[Metric]:
        yield from self._load()
        yield from self._tokens()
        yield from (value.export(self._labels) for value in vars(self).values() if isinstance(value, _Histogram))
        yield from self._device()
        if self._slots.count:
            yield self._adapters()
        if self._tiers:
            yield from self._stores()

    def _load(self) -> Iterator[Metric]:
        scheduler, blocks = self._scheduler, self._scheduler.blocks
        yield self._gauge("vllm:num_requests_running", "Sequences that hold KV blocks.", len(scheduler.running))
        waiting = scheduler.num_waiting + len(self._slots.waiting())
        yield self._gauge("vllm:num_requests_waiting", "Sequences in the queue, or without a slot.", waiting)
        yield self._gauge(
            "vllm:kv_cache_usage_perc", "The share of blocks held, 0 to 1.", blocks.held / blocks.num_blocks
        )
        yield self._counter("vllm:num_preemptions", "Sequences sent back to the queue.", scheduler.preemptions)
        yield self._counter("vllm:request_success", "Finished answers.", self._finished, "finished_reason")
        config = self._labels | {
            "block_size": str(self._args.block_size),
            "num_gpu_blocks": str(blocks.num_blocks),
            "enable_prefix_caching": str(self._args.enable_prefix_caching),
            "gpu_memory_utilization": str(self._args.gpu_memory_utilization),
        }
        info = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's settings, as labels.", labels=list(config))
        info.add_metric(list(config.values()), 1)
        yield info

    def _adapters(self) -> Metric:
        labels = {"max_lora": str(self._slots.count)}
        for state, adapters in (("running", self._slots.running()), ("waiting", self._slots.waiting())):
            labels[f"{state}_lora_adapters"] = ",".join(sorted({adapter.lora_name for adapter in adapters}))
        info = Metric("vllm:lora_requests_info", "The adapters in use, as labels; the value is the time.", "gauge")
        return _fill(info, labels, time.time(), "")

    def _tokens(self) -> Iterator[Metric]:
        prompt, local, remote = self._prompt_tokens, self._local_tokens, self._remote_tokens
        sources = {"local_compute": prompt - local - remote, "local_cache_hit": local, "external_kv_transfer": remote}
        asked_local = prompt if self._args.enable_prefix_caching else 0
        asked_remote = prompt - local if self._tiers else 0
        yield self._counter("vllm:prompt_tokens", "Prompt tokens, counted at the first token.", prompt)
        yield self._counter("vllm:prompt_tokens_by_source", "Prompt tokens by their KV's source.", sources, "source")
        yield self._counter("vllm:prompt_tokens_cached", "Prompt tokens that were not computed.", local + remote)
        yield self._counter("vllm:generation_tokens", "Generated tokens.", self._generated_tokens)
        yield self._counter("vllm:prefix_cache_queries", "Tokens sought in the prefix cache.", asked_local)
        yield self._counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", local)
        yield self._counter("vllm:external_prefix_cache_queries", "Tokens left for the store.", asked_remote)
        yield self._counter("vllm:external_prefix_cache_hits", "Tokens loaded from the store.", remote)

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
            yield family(f"asyncllm:pool_{field}", description, values, "pool")
        replaced = len(self._ops.replaced_kernels)
        yield self._gauge("asyncllm:replaced_kernels", "Kernels that failed their check at start.", replaced)

    def _stores(self) -> Iterator[Metric]:
        def family(
            kind: str, name: str, description: str, read: Callable[[TierStats], _Values], label: str = ""
        ) -> Metric:
            metric = Metric(f"asyncllm:kv_store_{name}", description, kind)
            for tier in self._tiers:
                _fill(metric, self._labels | {"tier": tier.name}, read(tier), label)
            return metric

        yield family("counter", "hit_tokens", "Tokens loaded, resumptions included.", lambda tier: tier.hit_tokens)
        yield family("counter", "chunks", "Chunks, by what became of them.", lambda tier: tier.chunks, "outcome")
        yield family("counter", "bytes", "Bytes of whole chunks.", lambda tier: tier.moved, "direction")
        yield family("counter", "errors", "Calls that failed or timed out.", lambda tier: tier.errors)
        yield family("gauge", "queued_bytes", "Copies that wait to be stored.", lambda tier: tier.queued_bytes)
        yield family("gauge", "breaker_state", "0 closed, 1 on trial, 2 open.", _breaker_states, "direction")
        first, *others = (
            histogram.export(self._labels | {"tier": tier, "call": call})
            for (tier, call), histogram in self._store_calls.items()
        )
        first.samples += [sample for other in others for sample in other.samples]
        yield first

    def _time_call(self, tier: str, call: str, seconds: float) -> None:
        self._store_calls[tier, call].observe(seconds)

    def _counter(self, name: str, description: str, values: _Values, label: str = "") -> Metric:
        return _fill(Metric(name, description, "counter"), self._labels, values, label)

    def _gauge(self, name: str, description: str, values: _Values, label: str = "") -> Metric:
        return _fill(Metric(name, description, "gauge"), self._labels, values, label)


def _fill(family: Metric, labels: dict[str, str], values: _Values, label: str) -> Metric:
    sample = f"{family.name}_total" if family.type == "counter" else family.name
    if isinstance(values, Mapping):
        for key, value in values.items():
            family.add_sample(sample, labels | {label: key}, value)
    else:
        family.add_sample(sample, labels, values)
    return family


def _breaker_states(tier: TierStats) -> dict[str, float]:
    sides = {"read": tier.reads, "write": tier.writes}
    return {side: breaker.is_tripped + bool(breaker.wait_seconds) for side, breaker in sides.items()}
