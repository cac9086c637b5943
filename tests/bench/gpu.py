"""The engine on a GPU, with random weights in Llama-3-8B's shape, beside `transformers` and the memory's bandwidth."""

import argparse
import asyncio
import gc
import json
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch
import uvloop

from asyncllm import AsyncLLM, RequestOutputKind, SamplingParams
from asyncllm.models.config import ModelConfig
from asyncllm.models.weights import matrix_elements
from asyncllm.ops.select import select_device, select_ops
from asyncllm.ops.timing import measure_bandwidth
from tests.bench import workloads
from tests.checkpoints import TINY_CONFIG, write_tiny_llama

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
REPEATS = 3


async def wall_seconds(llm, load):
    output_tokens = load.output_tokens
    params = SamplingParams(
        temperature=0, max_tokens=output_tokens, ignore_eos=True, output_kind=RequestOutputKind.DELTA
    )
    prompts = load.prompts()

    async def read(prompt):
        outputs = llm.generate({"prompt_token_ids": prompt}, params)
        assert sum([len(output.outputs[0].token_ids) async for output in outputs]) == output_tokens

    start = time.perf_counter()
    await asyncio.gather(*map(read, prompts))
    return time.perf_counter() - start


async def decode_rate(llm):
    """Tokens a second of one stream, from its first token to its last."""
    load = WORKLOADS["decode"]
    params = SamplingParams(temperature=0, max_tokens=load.output_tokens, ignore_eos=True)
    outputs = llm.generate({"prompt_token_ids": load.prompts()[0]}, params)
    (start, first), *_, (end, last) = [(time.perf_counter(), len(one.outputs[0].token_ids)) async for one in outputs]
    return (last - first) / (end - start)


async def measure_engines(folder, variants):
    """The engines take turns, so that they meet the same clocks and temperatures."""
    engines = {
        name: AsyncLLM(str(folder), load_format="dummy", kv_cache_memory_bytes=7 * 2**30, **engine_args)
        for name, engine_args in variants.items()
    }
    times = {name: {workload: [] for workload in WORKLOADS} for name in engines}
    for workload, load in WORKLOADS.items():
        for _ in range(REPEATS + 1):
            for name, llm in engines.items():
                times[name][workload].append(await wall_seconds(llm, load))
    rate = statistics.median([await decode_rate(engines["default"]) for _ in range(REPEATS)])
    for llm in engines.values():
        await llm.aclose()
    return rate, {name: {one: statistics.median(runs[1:]) for one, runs in own.items()} for name, own in times.items()}


def transformers_decode_seconds(folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).eval()
    output_tokens = WORKLOADS["decode"].output_tokens
    prompt = torch.tensor(WORKLOADS["decode"].prompts(), device="cuda")
    times = []
    for _ in range(REPEATS + 1):
        start = time.perf_counter()
        model.generate(prompt, min_new_tokens=output_tokens, max_new_tokens=output_tokens, do_sample=False).cpu()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peer", action="store_true", help="leave out transformers")
    peer = not parser.parse_args().no_peer
    with closing(select_ops("auto", select_device("cuda"), torch.bfloat16)) as ops:
        bandwidth = measure_bandwidth(ops).memory
    with tempfile.TemporaryDirectory() as folder:
        (write_tiny_llama(folder) / "config.json").write_text(json.dumps(LLAMA_3_8B))
        config = ModelConfig.read(Path(folder))
        rate, seconds = uvloop.run(measure_engines(folder, {"default": {"exact": False}, "exact": {"exact": True}}))
        gc.collect()
        peer_seconds = transformers_decode_seconds(folder) if peer else None

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; a plain copy moves {bandwidth / 1e9:,.0f} GB/s")
    print(f"{'workload':10}{'default, s':>12}{'exact, s':>12}{'cost':>8}")
    for workload in WORKLOADS:
        default, exact = seconds["default"][workload], seconds["exact"][workload]
        print(f"{workload:10}{default:12.4f}{exact:12.4f}{exact / default - 1:8.1%}")
    # A step reads every matrix but the embedding.
    step_bytes = 2 * (matrix_elements(config) - config.vocab_size * config.hidden_size)
    print(
        f"decode: {rate:.1f} tokens/s, {rate * step_bytes / 1e9:,.0f} GB/s, {rate * step_bytes / bandwidth:.1%} of that"
    )
    if peer:
        print(f"transformers: {peer_seconds:.3f} s, so {peer_seconds / seconds['default']['decode']:.2f}x")


if __name__ == "__main__":
    main()
