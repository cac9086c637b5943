"""The engine on a GPU, with random weights in Llama-3-8B's shape. Each figure is printed beside its target."""

import argparse
import asyncio
import gc
import json
import statistics
import tempfile
import time
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from unittest.mock import patch

import torch
import uvloop

from asyncllm import AsyncLLM, RequestOutputKind, SamplingParams
from asyncllm.models.config import ModelConfig
from asyncllm.models.spec import ModelSpec
from asyncllm.ops.select import select_device, select_ops
from asyncllm.ops.selftest.timing import measure_bandwidth, seconds
from benchmarks import workloads
from benchmarks.gpu_start import cold_and_warm
from benchmarks.random_quantized import RECIPES, RandomQuantized
from tests.tiny_models import TINY_CONFIG, write_tiny_llama

LLAMA_3_8B = TINY_CONFIG | {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "dtype": "bfloat16",
}
TINY = LLAMA_3_8B | {"vocab_size": 30000, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
WORKLOADS = workloads.WORKLOADS | {"crowd": workloads.Workload(256, 128, 64)}
DOCUMENT_TOKENS = 4096
DOCUMENT = workloads.Workload(1, DOCUMENT_TOKENS + 16, 1)  # with a question
NUCLEUS = {"temperature": 0.8, "top_p": 0.95}
QUANTIZATIONS = [*RECIPES, "int8", "fp8"]
POOL_TOKENS = 57344  # room for the crowd, and small enough that two engines fit on one GPU

report = partial(print, flush=True)


def report_target(figure, target, is_met):
    report(f"{figure}. Target: {target}, {'met' if is_met else 'MISSED'}")


async def wall_seconds(llm, load, prompts=None, **sampling):
    sampling = {"temperature": 0, "ignore_eos": True, "output_kind": RequestOutputKind.DELTA} | sampling
    params, prompts = SamplingParams(max_tokens=load.output_tokens, **sampling), prompts or load.prompts()

    async def read(prompt):
        outputs = llm.generate({"prompt_token_ids": prompt}, params)
        assert sum([len(output.outputs[0].token_ids) async for output in outputs]) == load.output_tokens

    began = time.perf_counter()
    await asyncio.gather(*map(read, prompts))
    return time.perf_counter() - began


async def decode_rate(llm):
    """Tokens a second of one stream, from its first token to its last."""
    load = WORKLOADS["decode"]
    params = SamplingParams(temperature=0, max_tokens=load.output_tokens, ignore_eos=True)
    outputs = llm.generate({"prompt_token_ids": load.prompts()[0]}, params)
    (began, first), *_, (end, last) = [(time.perf_counter(), len(one.outputs[0].token_ids)) async for one in outputs]
    return (last - first) / (end - began)


def idle_share(events):
    """Of the time from the first event's start to the last one's end, how much has none running."""
    spans = sorted((one.start_ns(), one.end_ns()) for one in events)
    idle, busy_until = 0, spans[0][0]
    for began, ended in spans:
        idle, busy_until = idle + max(began - busy_until, 0), max(busy_until, ended)
    return idle / (busy_until - spans[0][0])


def loaded_tokens(llm):
    labels = {"model_name": llm.served_model_names[0], "engine": "0", "source": "external_kv_transfer"}
    return llm.registry.get_sample_value("vllm:prompt_tokens_by_source_total", labels)


class Benchmark:
    """Each of PARTS is a method, which starts its own engines."""

    def __init__(self, folder, args):
        self._folder, self._ranks, self._quantizations = folder, args.tensor_parallel_size, args.quantized
        self._rounds = args.rounds
        self._device = select_device("cpu" if args.rehearse else "cuda")
        (write_tiny_llama(folder) / "config.json").write_text(json.dumps(TINY if args.rehearse else LLAMA_3_8B))
        self._config = config = ModelConfig.read(Path(folder))
        self._head_weights = config.vocab_size * config.hidden_size
        self._layer_weights = ModelSpec(config).matrix_elements - 2 * self._head_weights
        self._engine_args = {"model": folder, "load_format": "dummy", "device": self._device.type}
        self._engine_args["tensor_parallel_size"] = self._ranks

    async def decode(self):
        bandwidth = self._bandwidth
        async with self._engine() as llm:
            (rate,) = await self._in_turns(partial(decode_rate, llm))
        share = rate * 2 * (self._layer_weights + self._head_weights) / (self._ranks * bandwidth)
        report_target(f"one stream: {rate:.1f} tokens/s, {share:.1%} of the bandwidth", "85%", share >= 0.85)

    async def prefill(self):
        """It counts only the arithmetic of the layers' matrices, but all the time to the first token."""
        load, plain_rate = WORKLOADS["prefill"], self._product_rate
        async with self._engine() as llm:
            (taken,) = await self._in_turns(partial(wall_seconds, llm, load))
        share = 2 * self._layer_weights * load.prompt_tokens / taken / (self._ranks * plain_rate)
        figure = f"{load.prompt_tokens:,} tokens in {1000 * taken:.1f} ms, {share:.1%} of a plain product's rate"
        report_target(f"prefill: {figure}", "70%", share >= 0.7)

    async def idle(self):
        """With several ranks it sees the first one's GPU, which counts as busy while it waits for the others."""
        load, kind = WORKLOADS["crowd"], self._device.type.upper()
        async with self._engine() as llm:
            await wall_seconds(llm, load)
            with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
                torch.zeros(1, device=self._device)  # so that the wait for the first step counts too
                await wall_seconds(llm, load)
        share = idle_share(one for one in profile.profiler.kineto_results.events() if one.device_type().name == kind)
        report_target(f"{load.streams} streams: the GPU is idle {share:.1%} of the time", "under 5%", share < 0.05)

    async def hit(self):
        loaded = []

        async def from_the_store(llm):
            prompts = DOCUMENT.prompts()
            await llm.prefetch(prompts[0][:DOCUMENT_TOKENS])
            assert await llm.reset_prefix_cache()
            before, taken = loaded_tokens(llm), await wall_seconds(llm, DOCUMENT, prompts)
            loaded.append(loaded_tokens(llm) - before)
            return taken

        async with self._engine(kv_store="mem://") as llm:
            computed = partial(wall_seconds, llm, DOCUMENT, skip_writing_prefix_cache=True)
            cold, warm = await self._in_turns(computed, partial(from_the_store, llm))
        # The engine computes a part of the prompt if the store is late.
        times = f"{1000 * cold:.1f} ms cold, {1000 * warm:.1f} ms with {statistics.median(loaded[1:]):,.0f} from mem://"
        report_target(f"{DOCUMENT_TOKENS:,} tokens: {times}, {cold / warm:.2f}x sooner", "5x", cold / warm >= 5)

    async def exact(self):
        costs = {}
        async with self._engine(exact=False) as default, self._engine(exact=True) as exact:
            report(f"{'workload':10}{'default, s':>12}{'--exact':>9}{'top-p':>9}")
            for name, load in WORKLOADS.items():
                plain, sampled = partial(wall_seconds, default, load), partial(wall_seconds, default, load, **NUCLEUS)
                base, *others = await self._in_turns(plain, partial(wall_seconds, exact, load), sampled)
                costs[name], of_sampling = (other / base - 1 for other in others)
                report(f"{name:10}{base:12.4f}{costs[name]:+9.1%}{of_sampling:+9.1%}")
        worst = max(costs, key=costs.get)
        figure = f"--exact costs at most {costs[worst]:.1%}, in {worst}"
        report_target(figure, "under 5% to become the default", costs[worst] < 0.05)

    async def start(self):
        cold, warm = cold_and_warm(self._engine_args)
        report(f"start to healthy: {cold:.1f} s at first, {warm:.1f} s once the kernels are compiled. It has no target")

    async def quantized(self):
        """Reports how many times as fast as bfloat16 each workload is."""

        async def measure(llm):
            async with llm:
                loads = (partial(wall_seconds, llm, load) for load in WORKLOADS.values())
                return await self._in_turns(partial(decode_rate, llm), *loads)

        plain_rate, *plain_times = await measure(self._engine())
        for name in self._quantizations:
            if name in RECIPES and self._ranks > 1:
                report(f"{name}: left out, since its random weights are made in this process only")
                continue
            rate, *times = await measure(self._quantized_engine(name))
            speedups = (f"{load} {a / b:.2f}x" for load, a, b in zip(WORKLOADS, plain_times, times, strict=True))
            report(f"{name}: one stream {rate:.1f} tokens/s, {rate / plain_rate:.2f}x;", ", ".join(speedups))

    async def peer(self):
        from transformers import AutoConfig, AutoModelForCausalLM

        load = WORKLOADS["decode"]
        lengths = {"min_new_tokens": load.output_tokens, "max_new_tokens": load.output_tokens}

        async def generate():
            began = time.perf_counter()
            model.generate(torch.tensor(load.prompts(), device=self._device), do_sample=False, **lengths).cpu()
            return time.perf_counter() - began

        async with self._engine() as llm:
            with self._device:
                config = AutoConfig.from_pretrained(self._folder, pad_token_id=0)
                model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
            ours, theirs = await self._in_turns(partial(wall_seconds, llm, load), generate)
        report(f"decode: {ours:.3f} s, and {theirs:.3f} s with transformers on one device, so {theirs / ours:.2f}x")

    @cached_property
    def _bandwidth(self):
        with closing(select_ops("auto", self._device, torch.bfloat16)) as ops:
            bandwidth = measure_bandwidth(ops).memory
        report(f"a plain copy moves {bandwidth / 1e9:,.0f} GB/s on one device")
        return bandwidth

    @cached_property
    def _product_rate(self):
        side = 2 * self._config.hidden_size
        square = torch.randn(side, side, dtype=torch.bfloat16, device=self._device)
        rate = 2 * side**3 / seconds(lambda: square @ square.T, self._device)
        report(f"a plain bfloat16 product makes {rate / 1e12:,.1f} TFLOP/s on one device")
        return rate

    def _engine(self, **engine_args):
        gc.collect()
        # Random weights soon repeat themselves, which drafts would gain from.
        return AsyncLLM(
            **self._engine_args, num_gpu_blocks_override=POOL_TOKENS // 16, speculation=False, **engine_args
        )

    def _quantized_engine(self, name):
        if name not in RECIPES:
            return self._engine(quantization=name)
        weights = RandomQuantized(RECIPES[name], len(ModelSpec(self._config).layers), self._device)
        with patch("asyncllm.worker.startup.open_weights", return_value=weights):
            return self._engine()

    async def _in_turns(self, *measures):
        """Each one's median, after a round to warm up. They take turns, to meet the same clocks and temperatures."""
        rounds = [[await measure() for measure in measures] for _ in range(self._rounds + 1)]
        return [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]


PARTS = ["decode", "prefill", "idle", "hit", "exact", "start", "quantized", "peer"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", choices=PARTS, help="the default is all")
    parser.add_argument("--tensor-parallel-size", type=int, default=1, help="shares are of all the GPUs' ceilings")
    parser.add_argument("--quantized", nargs="+", choices=QUANTIZATIONS, default=QUANTIZATIONS, help="weights to try")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rehearse", action="store_true", help="try the benchmark itself: a tiny model, on the CPU")
    args = parser.parse_args()
    if args.rehearse:
        report("A rehearsal on the CPU, whose figures mean nothing")
    elif torch.cuda.is_available():
        report(f"{args.tensor_parallel_size} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
    else:
        parser.error("it needs an NVIDIA GPU and a CUDA build of torch, or --rehearse")
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(folder, args)
        for part in args.parts or PARTS:
            began = time.perf_counter()
            uvloop.run(getattr(benchmark, part)())
            gc.collect()
            torch.cuda.empty_cache()  # the next engine takes its memory from the driver
            report(f"({part} took {time.perf_counter() - began:.0f} s)")


if __name__ == "__main__":
    main()
