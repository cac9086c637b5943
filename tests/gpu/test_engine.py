"""The whole engine, with dense models."""

import asyncio
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from asyncllm import AsyncLLM
from asyncllm.types.errors import StartupError
from tests.engine import helpers
from tests.families import CONFIGS, write_family
from tests.gpu.support import ENGINE, EXACT, PROMPTS, SEEDED, answers, with_engine
from tests.oracle import (
    WHOLE_ROWS,
    load_transformers,
    max_error,
    mean_error,
    random_prompt,
    rounding_error,
    run_together,
    scored_tokens,
)
from tests.tiny_models import write_tiny_llama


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
    assert answers(model, EXACT | {"kv_cache_memory_bytes": None, "num_gpu_blocks_override": 48}, **params) == expected


def test_a_long_prompt_that_is_cut_for_a_running_stream_changes_no_bit(model):
    params, long = replace(helpers.SEEDED, max_tokens=200), random_prompt(0, 3000)

    async def alone(llm):
        return [helpers.bits(await helpers.run(llm, prompt, params)) for prompt in (PROMPTS[2], long)]

    async def beside(llm):
        arrival = None
        async for output in llm.generate(PROMPTS[2], params):
            if arrival is None and len(output.outputs[0].token_ids) > 20:
                arrival = asyncio.create_task(helpers.run(llm, long, params))
        return [helpers.bits(output), helpers.bits(await arrival)]

    assert with_engine(model, EXACT, beside) == with_engine(model, EXACT, alone)


@pytest.mark.parametrize(
    ("config", "engine_args", "message"),
    [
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


@pytest.mark.no_rehearsal
def test_doctor_finds_the_gpu_and_no_fault():
    doctor = subprocess.run([sys.executable, "-m", "asyncllm", "doctor", "--no-timing"], capture_output=True, text=True)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    assert torch.cuda.get_device_name() in doctor.stdout
