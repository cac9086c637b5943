"""What the engine promises of any model, on SmolLM2's Q4_K_M file. It mixes Q4_K, Q5_0, Q6_K and Q8_0."""

import asyncio
import math
import pydoc_data.topics
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from asyncllm import AsyncLLM, PoolingParams, SamplingParams
from asyncllm.checkpoints.folder import find_folder
from benchmarks.rivals import llama_cpp_logprobs
from tests.adapters import requests_for, write_adapter
from tests.engine.helpers import GREEDY, SEEDED, bits, metric, outputs, run
from tests.quantized.llama_files import CONVERTER, cached_gguf
from tests.servers import not_installed

MANUAL = pydoc_data.topics.topics["assignment"]
TEXTS = [MANUAL[:500], "Hello", "one, two, three, four; " * 9, MANUAL[2000:2200]]


@pytest.fixture(scope="module")
def gguf_of(real_model):
    if not CONVERTER.exists():
        not_installed("llama.cpp", "install-llama.sh")
    return lambda recipe: str(cached_gguf(real_model, find_folder(real_model), recipe))


@pytest.fixture(scope="module")
def file(gguf_of):
    return gguf_of("Q4_K_M")


@pytest.fixture(scope="module")
def adapter(real_model, tmp_path_factory):
    folder = write_adapter(tmp_path_factory.mktemp("adapter"), find_folder(real_model), 0, ["v_proj", "down_proj"])
    return requests_for([folder])[0]


async def test_the_same_bits_alone_batched_chunked_preempted_and_speculated(file, adapter):
    greedy, seeded = (replace(params, max_tokens=40) for params in (GREEDY, SEEDED))
    jobs = [(text, greedy, None) for text in TEXTS] + [(TEXTS[3], greedy, adapter), (TEXTS[1], seeded, None)]
    async with AsyncLLM(file, enable_lora=True, speculation=False, enable_prefix_caching=False) as llm:
        assert llm.exact
        alone = [bits(await run(llm, text, params, lora_request=lora)) for text, params, lora in jobs]
    assert alone[3] != alone[4]
    async with AsyncLLM(file, enable_lora=True, max_num_batched_tokens=29, num_gpu_blocks_override=20) as llm:
        results = await asyncio.gather(*(run(llm, text, params, lora_request=lora) for text, params, lora in jobs))
        assert [bits(result) for result in results] == alone
        assert metric(llm, "vllm:num_preemptions_total") > 0
        assert bits(await run(llm, TEXTS[2], greedy)) == alone[2]
        assert metric(llm, "vllm:spec_decode_num_accepted_tokens_total") > 0


async def test_stored_kv_comes_back_with_the_same_bits_and_only_to_the_same_file(gguf_of, tmp_path, certain_hits):
    results = []
    for recipe in ("Q4_K_M", "Q4_0", "Q4_K_M"):
        async with AsyncLLM(gguf_of(recipe), served_model_name="one", kv_store=tmp_path.as_uri()) as llm:
            results.append(await run(llm, TEXTS[0], SEEDED))
    assert [result.num_cached_tokens > 0 for result in results] == [False, False, True]
    assert bits(results[0]) == bits(results[2]) != bits(results[1])


async def test_embeddings_are_near_those_of_the_original_model(file, real_model):
    vectors = []
    for model in (file, real_model):
        async with AsyncLLM(model) as llm:
            results = [(await outputs(llm.encode(text, PoolingParams(pooling_type="MEAN"))))[-1] for text in TEXTS]
            vectors.append(torch.stack([torch.as_tensor(result.outputs.data) for result in results]))
    similarities = vectors[0] @ vectors[1].T
    assert similarities.diagonal().min() > 0.97
    assert similarities.argmax(1).tolist() == list(range(len(TEXTS)))


@pytest.mark.parametrize("recipe", ["Q4_K_M", "Q4_0", "Q8_0"])
async def test_logprobs_are_near_llama_cpps(gguf_of, recipe):
    async with AsyncLLM(gguf_of(recipe)) as llm:
        tokens = llm.get_tokenizer().encode(MANUAL)[:400]
        output = await run(llm, {"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=0))
    ours = [at[token].logprob for token, at in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)]
    (theirs,) = llama_cpp_logprobs(gguf_of(recipe), [tokens])
    assert fmean(abs(a - b) for a, b in zip(ours, theirs, strict=True)) < 0.1
    assert math.exp(fmean(theirs) - fmean(ours)) < 1.02
