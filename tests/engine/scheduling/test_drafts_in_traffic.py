"""Drafts among everything else that an engine does at once: no answer and no stored byte may differ."""

import asyncio
import random
from typing import NamedTuple

import pytest

from asyncllm import AsyncLLM, LoRARequest, PoolingParams, SamplingParams
from asyncllm.engine.scheduling.ngram_proposer import NgramProposer
from asyncllm.engine.scheduling.speculation import Speculator
from asyncllm.mocks import MockLmcacheServer
from tests.adapters import requests_for, write_adapter
from tests.engine.helpers import metric, outputs, random_prompt, run, sources, until_idle
from tests.engine.scheduling.simulation import Oracle
from tests.engine.scheduling.test_speculation import drafts, everything
from tests.families import write_family

OPTIONS = [
    {"n": 2},
    {"logprobs": 2},
    {"prompt_logprobs": 1},
    {"min_tokens": 9, "logit_bias": {2: 8.0}, "ignore_eos": False},
    {"stop": ["aa", "b"]},
    {"allowed_token_ids": [67, 68, 69, 70]},  # a to d, which makes for loops
    {"max_tokens": None},
    {"presence_penalty": 0.5},
    {"temperature": 0, "n": 1},
]


class Case(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    adapter: LoRARequest | None


def random_case(rng, index, adapters):
    options = {"seed": index, "max_tokens": rng.randint(10, 50), "ignore_eos": True, "logprobs": 0}
    for option in OPTIONS:
        options |= option if rng.random() < 0.25 else {}
    prompt = [*(random_prompt(11, index % 3) * 5)[: rng.randint(0, 55)], 100 + index]
    return Case(prompt, SamplingParams(**options), rng.choice(adapters))


async def embed(llm, case):
    (output,) = await outputs(llm.encode(case.prompt, PoolingParams(pooling_type="MEAN"), lora_request=case.adapter))
    return output.outputs.data.tolist()


def oracle(results):
    texts = [result.prompt_token_ids + one.token_ids for result in results for one in result.outputs]
    return Oracle(lambda sequence: next(one for one in texts if one[: len(sequence.tokens)] == sequence.tokens))


@pytest.mark.parametrize("variant", ["adapters", "int8", "a window"])
@pytest.mark.usefixtures("certain_hits")
async def test_no_answer_and_no_stored_chunk_differs(tiny_model, tmp_path, mock_server, variant):
    rng, model, adapters = random.Random(0), tiny_model, [None]
    args = {"max_model_len": 90, "kv_chunk_size": 16, "quantization": "int8" if variant == "int8" else None}
    if variant == "adapters":
        adapters += requests_for([write_adapter(tmp_path / str(seed), model, seed) for seed in range(3)])
        args |= {"enable_lora": True, "max_loras": 2}
    elif variant == "a window":
        model = str(write_family(tmp_path, "gemma2"))
    cases = [random_case(rng, index, adapters) for index in range(24)]

    async with AsyncLLM(model, kv_store=mock_server.url, speculation=False, **args) as llm:
        expected = []
        for case in cases:
            expected.append(await run(llm, case.prompt, case.params, lora_request=case.adapter))
            await until_idle(llm)
        embedding = await embed(llm, cases[0])

    async def client(case, whole, leaves_after):
        stream = await llm.submit(case.prompt, case.params, lora_request=case.adapter)
        async for result in stream:
            if len(result.outputs[0].token_ids) >= leaves_after:
                stream.close()
        assert result.prompt_logprobs == whole.prompt_logprobs
        for found, wanted in zip(everything(result), everything(whole), strict=True):
            count = len(found[0])
            if found[4] == "abort":
                assert (found[0], found[2]) == (wanted[0][:count], wanted[2][:count])
            else:
                assert found == wanted

    async def meddle():
        for _ in range(3):
            assert await embed(llm, cases[0]) == embedding
            assert await llm.reset_prefix_cache(reset_running_requests=True)

    args |= {"num_gpu_blocks_override": 14, "max_num_batched_tokens": 40}
    eager = Speculator(lambda inputs: lambda rows: 1 + rows / 1000, [quotes := NgramProposer()])
    with MockLmcacheServer() as store:
        async with AsyncLLM(model, kv_store=store.url, **args) as llm:
            for drafter in (oracle(expected), eager, oracle(expected)):
                llm._core.scheduler._drafter = drafter
                clients = (client(*pair, rng.randint(1, 100)) for pair in zip(cases, expected, strict=True))
                await asyncio.gather(meddle(), *clients)
                await until_idle(llm)
            drafted, accepted = drafts(llm)
            assert drafted > accepted > 100
            assert min(*sources(llm), metric(llm, "vllm:num_preemptions_total")) > 0
            assert metric(llm, "vllm:request_success_total", finished_reason="abort")
        assert store.chunks.items() <= mock_server.chunks.items()
    assert not quotes._indexes
