"""The whole engine on a real GPU."""

import asyncio
import subprocess
import sys

import pytest
import torch

from asyncllm import AsyncLLM
from asyncllm.mocks import MockLmcacheServer
from asyncllm.types.errors import StartupError
from tests.families import CONFIGS, write_family
from tests.oracle import (
    WHOLE_ROWS,
    finish,
    load_transformers,
    max_error,
    mean_error,
    random_prompt,
    rounding_error,
    run_together,
    scored_tokens,
)
from tests.tiny_models import write_tiny_llama

ENGINE = {"device": "cuda", "kv_cache_memory_bytes": 2**28, "max_num_seqs": 48}
EXACT = ENGINE | {"exact": True}
PROMPTS = [random_prompt(seed, length) for seed, length in enumerate([700, 1, 16, 257, *range(20, 60)])]
SEEDED = {"temperature": 0.9, "top_p": 0.9, "top_k": 50, "seed": 7, "max_tokens": 24}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 512, "intermediate_size": 1280, "num_attention_heads": 8, "head_dim": 128}
    return str(write_tiny_llama(tmp_path_factory.mktemp("model"), num_hidden_layers=3, **sizes))


def answers(model, engine_args, prompts=PROMPTS, **params):
    return [scored_tokens(output) for output in run_together(model, prompts, engine_args, **params)]


@pytest.mark.parametrize(("dtype", "bound"), [("bfloat16", 0.08), ("float16", 0.01)])
@pytest.mark.parametrize("exact", [True, False])
def test_logprobs_agree_with_transformers(model, dtype, bound, exact):
    reference = load_transformers(model)
    for output in run_together(model, PROMPTS[:4], ENGINE | {"dtype": dtype, "exact": exact}, **WHOLE_ROWS):
        assert max_error(reference, output) < 2 * rounding_error(reference, output, getattr(torch, dtype))
        assert mean_error(reference, output) < bound


@pytest.mark.parametrize("name", CONFIGS)
def test_each_family_agrees_with_transformers_and_is_exact(tmp_path, name):
    dtype = torch.bfloat16 if name.startswith("gemma") else torch.float16  # Gemma overflows float16
    folder, prompts = write_family(tmp_path, name, dtype), PROMPTS[3:8]
    outputs, reference = run_together(folder, prompts, EXACT, **WHOLE_ROWS), load_transformers(folder)
    assert max_error(reference, outputs[0]) < 2 * rounding_error(reference, outputs[0], dtype)
    chunked = run_together(folder, prompts, EXACT | {"max_num_batched_tokens": 9}, prompt_logprobs=0)
    assert [*map(scored_tokens, chunked)] == [*map(scored_tokens, outputs)]


@pytest.mark.parametrize("params", [{}, SEEDED, {"repetition_penalty": 1.3, "logit_bias": {5: 2}}], ids=str)
def test_the_same_bits_with_graphs_or_without_alone_chunked_or_preempted(model, params):
    expected = answers(model, EXACT | {"enforce_eager": True}, **params)
    assert answers(model, EXACT, **params) == expected
    assert answers(model, EXACT | {"max_num_seqs": 1}, **params) == expected
    assert answers(model, EXACT | {"max_num_batched_tokens": 50}, **params) == expected
    assert answers(model, EXACT | {"num_gpu_blocks_override": 48}, **params) == expected


def test_kv_comes_back_from_a_store_with_the_same_bits(model, tmp_path, certain_hits):
    with MockLmcacheServer() as server:
        for url in (tmp_path.as_uri(), server.url):
            (cold,), (warm,) = (run_together(model, PROMPTS[:1], EXACT | {"kv_store": url}, **SEEDED) for _ in range(2))
            assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 512)
            assert scored_tokens(warm) == scored_tokens(cold)


def test_offload_beside_running_steps_changes_no_bit(model, tmp_path, certain_hits):
    prompts = [random_prompt(seed, 200 + 17 * seed) for seed in range(40)]
    settings = EXACT | {"kv_store": tmp_path.as_uri(), "kv_chunk_size": 32, "num_gpu_blocks_override": 300}
    expected = answers(model, EXACT, prompts, max_tokens=40)
    assert answers(model, settings, prompts, max_tokens=40) == expected
    warm = run_together(model, prompts, settings, max_tokens=40)
    assert [scored_tokens(output) for output in warm] == expected
    assert any(output.num_cached_tokens for output in warm)


def test_captures_and_replays_ask_the_driver_for_no_memory(model, monkeypatch):
    from asyncllm.ops.cuda.driver import DriverRuntime

    allocations, in_captures = [], []
    allocate, capture = DriverRuntime.allocate_device, DriverRuntime.capture

    def count():
        return len(allocations) + torch.cuda.memory_stats()["num_device_alloc"]

    def counted(launches):
        before = count()
        launches()
        in_captures.append(count() - before)

    monkeypatch.setattr(DriverRuntime, "allocate_device", lambda self, n: allocations.append(n) or allocate(self, n))
    monkeypatch.setattr(DriverRuntime, "capture", lambda self, launches: capture(self, lambda: counted(launches)))

    async def run():
        async with AsyncLLM(model, **ENGINE) as llm:
            await finish(llm, PROMPTS[0])
            before = count()
            await asyncio.gather(*(finish(llm, p, max_tokens=2 + i, logprobs=None) for i, p in enumerate(PROMPTS)))
            return count() - before

    assert asyncio.run(run()) == 0
    assert set(in_captures) == {0}


def test_the_kv_pool_fills_its_share_of_memory_and_closing_returns_it(model):
    run_together(model, PROMPTS[:1], ENGINE)  # the libraries' own memory stays for good

    async def run():
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        async with AsyncLLM(model, gpu_memory_utilization=0.3) as llm:
            await finish(llm, PROMPTS[0], prompt_logprobs=5)
            assert 0.3 * total - 2**30 < free - torch.cuda.mem_get_info()[0] <= 0.3 * total
        assert free - torch.cuda.mem_get_info()[0] < 2**28

    asyncio.run(run())


@pytest.mark.parametrize(
    ("config", "engine_args", "message"),
    [
        ({}, {"gpu_memory_utilization": 0.001}, "too little device memory.*--gpu-memory-utilization"),
        ({}, {"kv_cache_memory_bytes": 2**41}, "too little device memory"),
        ({"head_dim": 40}, {}, "head size 40.*--backend reference"),
        ({}, {"dtype": "float32"}, "bfloat16 or float16"),
        ({}, {"device": "cuda:63"}, "there is no cuda:63"),
    ],
)
def test_what_cannot_run_is_refused_with_a_remedy(tmp_path, config, engine_args, message):
    with pytest.raises(StartupError, match=message):
        AsyncLLM(str(write_tiny_llama(tmp_path, **config)), **engine_args)


def test_the_reference_back_end_serves_what_the_kernels_refuse(tmp_path):
    folder = write_tiny_llama(tmp_path, dtype=torch.float32, head_dim=40)
    (output,) = run_together(folder, PROMPTS[3:4], ENGINE | {"backend": "reference", "dtype": "float32"}, **WHOLE_ROWS)
    assert max_error(load_transformers(folder), output) < 1e-3


def test_doctor_finds_the_gpu_and_no_fault():
    doctor = subprocess.run([sys.executable, "-m", "asyncllm", "doctor", "--no-timing"], capture_output=True, text=True)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    assert torch.cuda.get_device_name() in doctor.stdout
