"""The engine's Prometheus metrics, under vLLM's names where it has them.

The loop only adds to plain numbers, and all that could fail happens in a scrape. That may come from any thread, so a
lock keeps it from seeing half of an event.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.connectors.tiers.tier import TierStats
from asyncllm.engine.metrics.export import Histogram, Values, fill
from asyncllm.engine.requests.request import Answer, Request
from asyncllm.engine.scheduling.scheduler import Scheduler
from asyncllm.lora.slots import Slots
from asyncllm.ops.backend import Ops
from asyncllm.ops.batch import StepLimits

_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160)
_PER_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_PER_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_PER_CALL = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)


class Metrics(Collector):
    def __init__(
        self, args: AsyncEngineArgs, limits: StepLimits, ops: Ops, scheduler: Scheduler, slots: Slots[Request]
    ) -> None:
        self._tiers: list[TierStats] = []
        self._store_calls: dict[tuple[str, str], Histogram] = {}
        self._args, self._ops, self._scheduler, self._slots = args, ops, scheduler, slots
        self._labels = {"model_name": args.served_model_names[0], "engine": "0"}
        self._prompt_tokens = self._local_tokens = self._remote_tokens = self._generated_tokens = 0
        self._finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._drafts = self._drafted_tokens = self._longest_draft = 0
        self._drafts_by_accepted: Counter[int] = Counter()
        self._histograms: list[Histogram] = []
        self._lock = threading.RLock()  # a signal handler may scrape
        self._is_stopped = False

        def histogram(name: str, description: str, bounds: tuple[float, ...]) -> Histogram:
            self._histograms.append(Histogram(f"vllm:{name}", description, bounds))
            return self._histograms[-1]

        lengths = tuple(n for power in range(10) for digit in (1, 2, 5) if (n := digit * 10**power) <= limits.context)
        self._first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", (*_FIRST_TOKEN, 640, 2560)
        )
        self._token_gap = histogram("inter_token_latency_seconds", "From one step's tokens to the next.", _PER_TOKEN)
        self._mean_gap = histogram("request_time_per_output_token_seconds", "An answer's mean.", _PER_TOKEN)
        self._end_to_end = histogram("e2e_request_latency_seconds", "From arrival to the end.", _PER_REQUEST)
        self._queue = histogram("request_queue_time_seconds", "From arrival to the first step.", _PER_REQUEST)
        self._inference = histogram("request_inference_time_seconds", "First step to last token.", _PER_REQUEST)
        self._prefill = histogram("request_prefill_time_seconds", "First step to first token.", _PER_REQUEST)
        self._decode = histogram("request_decode_time_seconds", "First token to last token.", _PER_REQUEST)
        self._prompt_length = histogram("request_prompt_tokens", "Tokens in a prompt.", lengths)
        self._computed = histogram(
            "request_prefill_kv_computed_tokens", "A prompt's tokens that no cache had.", lengths
        )
        self._answer_length = histogram("request_generation_tokens", "Tokens in an answer.", lengths)
        self._longest = histogram("request_max_num_generation_tokens", "Tokens in the longest of n answers.", lengths)
        self._max_tokens = histogram("request_params_max_tokens", "max_tokens, cut to the context.", lengths)
        self._n = histogram("request_params_n", "Answers asked for in a request.", (1, 2, 5, 10, 20))
        self._step_rows = histogram("iteration_tokens_total", "Tokens in a step.", (1, *(2**n for n in range(3, 15))))

    # Recording, on the loop

    def watch(self, tier: TierStats) -> None:
        self._tiers.append(tier)
        for call in ("lookup", "get", "put"):
            histogram = Histogram("asyncllm_kv_store_call_seconds", "Calls that were answered.", _PER_CALL)
            self._store_calls[tier.name, call] = histogram
        tier.timed = partial(self._time_call, tier.name)

    def stepped(self, rows: int) -> None:
        with self._lock:
            self._step_rows.observe(rows)

    def drew(self, answer: Answer, now: float) -> None:
        """Once for each token. Those of one step share `now`, and reach the reader together: no gap is between them."""
        with self._lock:
            self._generated_tokens += 1
            if not answer.first_token_at:
                answer.first_token_at = now
                self._first_token.observe(now - answer.request.arrived_at)
                self._prompt_tokens += answer.sequence.prompt_length
                self._local_tokens += answer.sequence.local_tokens
                self._remote_tokens += answer.sequence.remote_tokens
            elif now != answer.last_token_at:
                self._token_gap.observe(now - answer.last_token_at)
        answer.last_token_at = now

    def speculated(self, drafted: int, accepted: int) -> None:
        """Once for each sequence's draft in a step. The token that follows the accepted ones is not one of them."""
        with self._lock:
            self._drafts += 1
            self._drafted_tokens += drafted
            self._longest_draft = max(self._longest_draft, drafted)
            self._drafts_by_accepted[accepted] += 1

    def finished(self, answer: Answer, reason: str, now: float) -> None:
        """Called while the answer still counts among its request's `unfinished`."""
        request, sequence = answer.request, answer.sequence
        with self._lock:
            self._finished[reason] += 1
            if request.unfinished == 1 and request.answers[0].first_token_at:
                self._n.observe(len(request.answers))
                self._longest.observe(max(len(one.sequence.tokens) for one in request.answers) - sequence.prompt_length)
            if not answer.first_token_at:
                return
            generated = len(sequence.tokens) - sequence.prompt_length
            decoding = answer.last_token_at - answer.first_token_at
            self._end_to_end.observe(now - request.arrived_at)
            self._queue.observe(answer.scheduled_at - request.arrived_at)
            self._inference.observe(answer.last_token_at - answer.scheduled_at)
            self._prefill.observe(answer.first_token_at - answer.scheduled_at)
            self._decode.observe(decoding)
            self._prompt_length.observe(sequence.prompt_length)
            self._computed.observe(sequence.prompt_length - sequence.local_tokens - sequence.remote_tokens)
            self._answer_length.observe(generated)
            self._max_tokens.observe(sequence.max_length - sequence.prompt_length)
            if generated > 1:
                self._mean_gap.observe(decoding / (generated - 1))

    def stopped(self) -> None:
        """A stopped engine leaves its queues as they were, but has no load."""
        self._is_stopped = True

    def _time_call(self, tier: str, call: str, seconds: float) -> None:
        with self._lock:
            self._store_calls[tier, call].observe(seconds)

    # Scraping, on any thread

    def collect(self) -> list[Metric]:
        with self._lock:
            recorded = [*self._counts(), *self._speculation(), *(one.export(self._labels) for one in self._histograms)]
            recorded += self._stores() if self._tiers else ()
        return [*self._load(), *recorded, *self._device()]

    def _load(self) -> Iterator[Metric]:
        scheduler, blocks, live = self._scheduler, self._scheduler.blocks, not self._is_stopped
        running = list(scheduler.running) if live else []
        adapters = {"running": self._slots.running() if live else [], "waiting": self._slots.waiting() if live else []}
        reasons = {"capacity": scheduler.num_waiting if live else 0, "deferred": len(adapters["waiting"])}
        loading = sum(sequence.limit is not None for sequence in running)
        usage = blocks.held / blocks.num_blocks if live else 0
        yield self._gauge("vllm:num_requests_running", "Sequences that hold KV blocks.", len(running))
        yield self._gauge("vllm:num_requests_waiting", "In the queue, or without a slot.", sum(reasons.values()))
        yield self._gauge("vllm:num_requests_waiting_by_reason", "Deferred: for an adapter's slot.", reasons, "reason")
        yield self._gauge("asyncllm_num_requests_loading", "Running sequences that a store may still supply.", loading)
        yield self._gauge("vllm:kv_cache_usage_perc", "The share of blocks held, 0 to 1.", usage)
        yield self._counter("vllm:num_preemptions", "Sequences sent back to the queue.", scheduler.preemptions)
        config = self._labels | {
            "block_size": str(self._args.block_size),
            "num_gpu_blocks": str(blocks.num_blocks),
            "enable_prefix_caching": str(self._args.enable_prefix_caching),
            "gpu_memory_utilization": str(self._args.gpu_memory_utilization),
        }
        yield fill(Metric("vllm:cache_config_info", "The KV cache's settings, as labels.", "gauge"), config, 1)
        if self._slots.count:
            labels = {"max_lora": str(self._slots.count)}
            for state, used in adapters.items():
                labels[f"{state}_lora_adapters"] = ",".join(sorted({adapter.lora_name for adapter in used}))
            info = Metric("vllm:lora_requests_info", "The adapters in use, as labels; the value is the time.", "gauge")
            yield fill(info, labels, time.time())

    def _counts(self) -> Iterator[Metric]:
        prompt, local, remote = self._prompt_tokens, self._local_tokens, self._remote_tokens
        sources = {"local_compute": prompt - local - remote, "local_cache_hit": local, "external_kv_transfer": remote}
        asked_local = prompt if self._args.enable_prefix_caching else 0
        asked_remote = prompt - local if self._tiers else 0
        yield self._counter("vllm:request_success", "Finished answers.", self._finished, "finished_reason")
        yield self._counter("vllm:prompt_tokens", "Prompt tokens, counted at the first token.", prompt)
        yield self._counter("vllm:prompt_tokens_by_source", "Prompt tokens by their KV's source.", sources, "source")
        yield self._counter("vllm:prompt_tokens_cached", "Prompt tokens that were not computed.", local + remote)
        yield self._counter("vllm:generation_tokens", "Generated tokens.", self._generated_tokens)
        yield self._counter("vllm:prefix_cache_queries", "Tokens sought in the prefix cache.", asked_local)
        yield self._counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", local)
        yield self._counter("vllm:external_prefix_cache_queries", "Tokens left for the store.", asked_remote)
        yield self._counter("vllm:external_prefix_cache_hits", "Tokens loaded from the store.", remote)

    def _speculation(self) -> Iterator[Metric]:
        drafts, name = self._drafts_by_accepted.items(), "vllm:spec_decode_num_"
        reached = {str(at): sum(n for accepted, n in drafts if accepted > at) for at in range(self._longest_draft or 1)}
        yield self._counter(f"{name}drafts", "Drafts that a step has checked.", self._drafts)
        yield self._counter(f"{name}draft_tokens", "Tokens in those drafts.", self._drafted_tokens)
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
            kind: str, name: str, description: str, read: Callable[[TierStats], Values], label: str = ""
        ) -> Metric:
            metric = Metric(f"asyncllm_kv_store_{name}", description, kind)
            for tier in self._tiers:
                fill(metric, self._labels | {"tier": tier.name}, read(tier), label)
            return metric

        yield family("counter", "hit_tokens", "Tokens loaded, resumptions included.", lambda tier: tier.hit_tokens)
        yield family("counter", "chunks", "Chunks, by what became of them.", lambda tier: tier.chunks, "outcome")
        yield family("counter", "bytes", "Bytes of whole chunks.", lambda tier: tier.moved, "direction")
        yield family("counter", "errors", "Calls that failed or timed out.", lambda tier: tier.errors)
        yield family("gauge", "queued_bytes", "Copies that wait to be stored.", lambda tier: tier.queued_bytes)
        yield family("gauge", "breaker_state", "0 closed, 1 on trial, 2 open.", _breaker_states, "direction")
        calls = None
        for (tier, call), histogram in self._store_calls.items():
            calls = histogram.export(self._labels | {"tier": tier, "call": call}, calls)
        yield from [calls] if calls else ()

    def _counter(self, name: str, description: str, values: Values, label: str = "") -> Metric:
        return fill(Metric(name, description, "counter"), self._labels, values, label)

    def _gauge(self, name: str, description: str, values: Values, label: str = "") -> Metric:
        return fill(Metric(name, description, "gauge"), self._labels, values, label)


def _breaker_states(tier: TierStats) -> dict[str, float]:
    sides = {"read": tier.reads, "write": tier.writes}
    return {side: breaker.is_tripped + bool(breaker.wait_seconds) for side, breaker in sides.items()}
