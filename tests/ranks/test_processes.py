"""A process for each rank, as users run it."""

import asyncio
import ipaddress
from dataclasses import replace

import psutil
import pytest

from asyncllm import AsyncLLM, LoRARequest
from asyncllm.checkpoints.folder import find_folder
from tests.architectures.adapters import write_adapter
from tests.engine.helpers import SEEDED, bits, metric, outputs, random_prompt, run, until_idle
from tests.ranks.support import PROMPT, followers

MODELS = {"dense": ("llama", None), "quantized": ("qwen2", "int8"), "experts": ("glm4_moe", None)}
MODELS["hybrid"] = ("qwen3_next", None)
LONG = replace(SEEDED, max_tokens=24)


async def answers(llm, adapters, preempt):
    prompts = [random_prompt(length, seed=length) for length in (50, 1, 17)]
    first = await llm.submit({"prompt_token_ids": prompts[0]}, LONG, lora_request=adapters[0])
    rest = asyncio.gather(
        *(run(llm, one, LONG, lora_request=own) for one, own in zip(prompts[1:], adapters[1:], strict=True))
    )
    await anext(first)
    if preempt:
        await llm.reset_prefix_cache(reset_running_requests=True)
    return [*map(bits, [(await outputs(first))[-1], *await rest])]


@pytest.mark.parametrize("kind", MODELS)
async def test_one_ranks_bits_with_adapters_preemption_and_stores(written, kind, tmp_path, certain_hits):
    """Each engine stores a prompt of its own, and loads those of the engines before it."""
    name, quantization = MODELS[kind]
    folders = [write_adapter(tmp_path / str(seed), written(name), seed).folder for seed in (1, 2)]
    adapters = [*(LoRARequest(f"adapter{index}", index, one) for index, one in enumerate(folders, 1)), None]
    args = {"dtype": "bfloat16", "quantization": quantization, "enable_lora": True, "max_model_len": 128}
    stored = {"kv_store": (tmp_path / "store").as_uri(), "kv_chunk_size": 32, "max_num_batched_tokens": 23}
    full_hit = 80 if kind == "hybrid" else 96  # a snapshot is a block short of its prompt's end
    documents = [random_prompt(100, seed) for seed in range(4)]
    async with AsyncLLM(str(written(name).folder), **args) as llm:
        expected = await answers(llm, adapters, preempt=False)
        of_documents = [bits(await run(llm, one, SEEDED)) for one in documents]

    for index, size in enumerate((1, 2, 4, 1)):
        async with AsyncLLM(str(written(name).folder), tensor_parallel_size=size, **args | stored) as llm:
            results = [await run(llm, one, SEEDED) for one in documents[: index + 1]]
            assert [one.num_cached_tokens for one in results] == [full_hit] * index + [0]
            assert [*map(bits, results)] == of_documents[: index + 1]
            await until_idle(llm)
            assert await answers(llm, adapters, preempt=True) == expected
            assert metric(llm, "vllm:num_preemptions_total") > 0


async def test_a_trained_model_on_three_ranks_which_listen_only_on_loopback_and_end_with_it(real_model):
    folder, prompt, results = str(find_folder(real_model)), "The capital of France is", []
    to_the_hub = {one.laddr for one in psutil.Process().net_connections()}
    for size in (1, 3):
        async with AsyncLLM(folder, tensor_parallel_size=size) as llm:
            results.append(await run(llm, prompt))
            if size > 1:
                processes = [psutil.Process(one.pid) for one in followers(llm)]
                everyones = {one.laddr for each in (psutil.Process(), *processes) for one in each.net_connections()}
                addresses = everyones - to_the_hub
    assert "Paris" in results[1].outputs[0].text
    assert bits(results[1]) == bits(results[0])
    assert len(processes) == 2 < len(addresses)
    assert all(ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback for address in addresses)
    assert not any(process.is_running() for process in processes)


async def test_two_engines_with_ranks_share_a_process(tiny_model):
    async with (
        AsyncLLM(tiny_model, tensor_parallel_size=2) as first,
        AsyncLLM(tiny_model, tensor_parallel_size=2) as second,
    ):
        assert bits((both := await asyncio.gather(run(first, PROMPT), run(second, PROMPT)))[0]) == bits(both[1])
