"""The engine on a GPU, with random weights in Llama-3-8B's shape, beside `transformers` and the device's ceilings."""

import argparse
import asyncio
import gc
import json
import statistics
import tempfile
import time
from contextlib import closing, nullcontext
from functools import partial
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
WORKLOADS = workloads.WORKLOADS | {"crowd": workloads.Workload(256, 128, 64)}
DOCUMENT = workloads.Workload(1, 4096 + 32, 1)
NUCLEUS = {"temperature": 0.8, "top_p": 0.95}
REPEATS = 3
QUANTIZATIONS = [*RECIPES, "int8", "fp8"]

report = partial(print, flush=True)


def start(folder, **engine_args):
    began = time.perf_counter()
    # Random weights soon repeat themselves, which drafts would gain from.
    llm = AsyncLLM(str(folder), load_format="dummy", kv_cache_memory_bytes=7 * 2**30, speculation=False, **engine_args)
    report(f"started with {engine_args} in {time.perf_counter() - began:.1f} s")
    return llm


async def wall_seconds(llm, load, prompts=None, **sampling):
    sampling = {"temperature": 0, "ignore_eos": True, "output_kind": RequestOutputKind.DELTA} | sampling
    params, prompts = SamplingParams(max_tokens=load.output_tokens, **sampling), prompts or load.prompts()

    async def read(prompt):
        outputs = llm.generate({"prompt_token_ids": prompt}, params)
        assert sum([len(output.outputs[0].token_ids) async for output in outputs]) == load.output_tokens

    began = time.perf_counter()
    await asyncio.gather(*map(read, prompts))
    return time.perf_counter() - began


async def in_turns(*measures):
    """Each one's median, after a round to warm up. They take turns, to meet the same clocks and temperatures."""
    rounds = [[await measure() for measure in measures] for _ in range(REPEATS + 1)]
    return [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]


async def decode_rate(llm):
    """Tokens a second of one stream, from its first token to its last."""
    load = WORKLOADS["decode"]
    params = SamplingParams(temperature=0, max_tokens=load.output_tokens, ignore_eos=True)
    outputs = llm.generate({"prompt_token_ids": load.prompts()[0]}, params)
    (began, first), *_, (end, last) = [(time.perf_counter(), len(one.outputs[0].token_ids)) async for one in outputs]
    return (last - first) / (end - began)


async def idle_share(llm, load):
    """Of the time from the first kernel to the last, how much has none running."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        await wall_seconds(llm, load)
    events = profile.profiler.kineto_results.events()
    spans = sorted((one.start_ns(), one.end_ns()) for one in events if one.device_type().name == "CUDA")
    idle, busy_until = 0, spans[0][0]
    for began, ended in spans:
        idle, busy_until = idle + max(began - busy_until, 0), max(busy_until, ended)
    return idle / (busy_until - spans[0][0])


async def measure_workloads(folder, bandwidth, flops):
    config = ModelConfig.read(Path(folder))
    head = config.vocab_size * config.hidden_size
    layers = ModelSpec(config).matrix_elements - 2 * head
    async with start(folder, exact=False) as default, start(folder, exact=True) as exact:
        report(f"{'workload':10}{'default, s':>12}{'exact':>8}{'top-p':>8}")
        times = {}
        for name, load in WORKLOADS.items():
            plain, sampled = partial(wall_seconds, default, load), partial(wall_seconds, default, load, **NUCLEUS)
            times[name], *others = await in_turns(plain, partial(wall_seconds, exact, load), sampled)
            report(f"{name:10}{times[name]:12.4f}", *(f"{other / times[name] - 1:+7.1%}" for other in others))
        (rate,) = await in_turns(partial(decode_rate, default))
        report(f"one stream: {rate:.1f} tokens/s, {rate * 2 * (layers + head) / bandwidth:.1%} of the copy's bandwidth")
        prefill = 2 * layers * WORKLOADS["prefill"].prompt_tokens / times["prefill"]
        report(f"prefill: {prefill / 1e12:.0f} TFLOP/s in the layers' matrices, {prefill / flops:.1%} of the product's")
        report(f"crowd: the GPU is idle {await idle_share(default, WORKLOADS['crowd']):.1%} of the time")
    return rate, times


async def measure_quantized(folder, name, plain_rate, plain_times):
    """Reports how many times as fast as bfloat16 each workload is."""
    if name in RECIPES:
        weights = RandomQuantized(RECIPES[name], LLAMA_3_8B["num_hidden_layers"], select_device("cuda"))
        source, flags = patch("asyncllm.worker.startup.open_weights", return_value=weights), {}
    else:
        source, flags = nullcontext(), {"quantization": name}
    with source:
        llm = start(folder, **flags)
    async with llm:
        rate, *times = await in_turns(
            partial(decode_rate, llm), *(partial(wall_seconds, llm, load) for load in WORKLOADS.values())
        )
    speedups = (f"{load} {plain_times[load] / own:.2f}x" for load, own in zip(WORKLOADS, times, strict=True))
    report(f"{name}: one stream {rate:.1f} tokens/s, {rate / plain_rate:.2f}x;", ", ".join(speedups))


async def measure_hit(folder):
    async with start(folder, kv_store="mem://") as llm:

        async def hit():
            prompts = DOCUMENT.prompts()
            await llm.prefetch(prompts[0])
            await llm.reset_prefix_cache()
            return await wall_seconds(llm, DOCUMENT, prompts)

        cold, warm = await in_turns(partial(wall_seconds, llm, DOCUMENT, skip_writing_prefix_cache=True), hit)
    report(f"first token of 4,096: {1000 * cold:.1f} ms cold, {1000 * warm:.1f} ms from mem://, {cold / warm:.2f}x")


def transformers_decode_seconds(folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).eval()
    output_tokens = WORKLOADS["decode"].output_tokens
    prompt = torch.tensor(WORKLOADS["decode"].prompts(), device="cuda")
    times = []
    for _ in range(REPEATS + 1):
        began = time.perf_counter()
        model.generate(prompt, min_new_tokens=output_tokens, max_new_tokens=output_tokens, do_sample=False).cpu()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def measure_ceilings():
    """Bytes a second of a plain copy, and FLOPs a second of a plain product."""
    with closing(select_ops("auto", select_device("cuda"), torch.bfloat16)) as ops:
        bandwidth = measure_bandwidth(ops).memory
    square = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    return bandwidth, 2 * 8192**3 / seconds(lambda: square @ square.T, square.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peer", action="store_true", help="leave out transformers")
    parser.add_argument("--quantized", nargs="*", choices=QUANTIZATIONS, default=QUANTIZATIONS, help="weights to try")
    args = parser.parse_args()
    bandwidth, flops = measure_ceilings()
    report(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    report(f"a plain copy moves {bandwidth / 1e9:,.0f} GB/s, and a plain product makes {flops / 1e12:.0f} TFLOP/s")
    with tempfile.TemporaryDirectory() as folder:
        (write_tiny_llama(folder) / "config.json").write_text(json.dumps(LLAMA_3_8B))
        rate, times = uvloop.run(measure_workloads(folder, bandwidth, flops))
        for name in args.quantized:
            gc.collect()
            uvloop.run(measure_quantized(folder, name, rate, times))
        uvloop.run(measure_hit(folder))
        gc.collect()
        if not args.no_peer:
            peer_seconds = transformers_decode_seconds(folder)
            report(f"transformers: {peer_seconds:.3f} s for decode, so {peer_seconds / times['decode']:.2f}x")


if __name__ == "__main__":
    main()
