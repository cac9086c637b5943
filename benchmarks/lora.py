"""What adapters cost on the CPU: `python -m benchmarks.lora`.

The machine's speed drifts, so the contenders take turns, and each ratio is the median of its own pairs.
"""

import argparse
import asyncio
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from peft import LoraConfig, get_peft_model

from asyncllm import AsyncLLM, SamplingParams
from asyncllm.checkpoints.folder import find_folder
from tests.adapters import ATTENTION, requests_for
from tests.oracle import load_transformers
from tests.tiny_models import REAL_MODEL


def peft_model(model, count, folder):
    """In float32, with `count` adapters of rank 16, which are also saved in `folder`."""
    config = LoraConfig(r=16, lora_alpha=2, target_modules=ATTENTION, init_lora_weights=False)
    adapted = get_peft_model(load_transformers(model), config, adapter_name="0")
    for index in range(1, count):
        adapted.add_adapter(str(index), config)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    adapted.set_attn_implementation("sdpa")
    return adapted.eval()


async def measure(options, folder):
    model, streams = find_folder(options.model), options.streams
    peer = peft_model(model, streams, folder)
    adapters = requests_for([str(folder / str(index)) for index in range(streams)])
    params = SamplingParams(temperature=0, max_tokens=options.output_tokens, ignore_eos=True, detokenize=False)

    def prompts():
        return [random.choices(range(3, 259), k=options.prompt_tokens) for _ in range(streams)]

    async def ours(llm, requests=(None,) * streams):
        async def finish(prompt, request):
            return [output async for output in llm.generate(prompt, params, lora_request=request)]

        await asyncio.gather(*map(finish, prompts(), requests))

    async def theirs():
        tokens, lengths = (
            torch.tensor(prompts()),
            dict.fromkeys(("min_new_tokens", "max_new_tokens"), params.max_tokens),
        )
        mixed = {"adapter_names": [*map(str, range(streams))], "attention_mask": torch.ones_like(tokens)}
        peer.generate(input_ids=tokens, do_sample=False, pad_token_id=0, **mixed, **lengths)

    async def compare(title, target, turns, first, second):
        rates = {first: [], second: []}
        for turn in range(turns):
            for contender in (first, second)[:: -1 if turn % 2 else 1]:
                began = time.perf_counter()
                await contender()
                rates[contender].append(streams * params.max_tokens / (time.perf_counter() - began))
        ratios = sorted(one / other for one, other in zip(*rates.values(), strict=True))
        print(
            f"| {title} | {median(rates[first]):.0f} | {median(rates[second]):.0f} "
            f"| {median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f}) | {target} |"
        )

    settings = {"device": "cpu", "max_model_len": 512, "kv_cache_memory_bytes": 2**26}
    async with (
        AsyncLLM(str(model), **settings) as disabled,
        AsyncLLM(str(model), **settings, enable_lora=True, max_loras=streams) as enabled,
    ):
        base, unused, mixed = lambda: ours(disabled), lambda: ours(enabled), lambda: ours(enabled, adapters)
        for warm_up in (base, unused, mixed):
            await warm_up()
        print("| Comparison | Tokens/s | Against | Ratio (range) | Target |\n|---|---|---|---|---|")
        await compare(f"{streams} adapters against the base model", "0.85", options.turns, mixed, base)
        await compare("Enabled and unused against disabled", "0.99", 2 * options.turns, unused, base)
        await compare(f"{streams} adapters against peft's mixed batch", "3", min(options.turns, 3), mixed, theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    for name, default in (("streams", 16), ("prompt-tokens", 16), ("output-tokens", 24), ("turns", 7)):
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(parser.parse_args(), Path(folder)))


if __name__ == "__main__":
    main()
