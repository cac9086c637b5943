"""Trained weights, speculation, grammars and embeddings on a real GPU."""

import asyncio
import inspect
import json
import re
from dataclasses import replace

import pytest
import torch

from asyncllm import AsyncLLM, PoolingParams, SamplingParams, StructuredOutputsParams
from tests.engine.helpers import GREEDY, SEEDED, bits, metric, run, run_all
from tests.engine.scheduling.simulation import Oracle
from tests.engine.scheduling.test_draft_model import drafting
from tests.gpu.trained import trained_slice
from tests.oracle import load_transformers

ENGINE = {"device": "cuda", "kv_cache_memory_bytes": 2**28, "max_num_seqs": 16}
EXACT = ENGINE | {"exact": True}
TEXTS = [inspect.getdoc(module)[:length] for module, length in [(json, 2500), (re, 900), (inspect, 40)]]


@pytest.fixture(scope="module")
def model():
    return trained_slice()


def with_engine(model, engine_args, use):
    async def main():
        async with AsyncLLM(model, **engine_args) as llm:
            return await use(llm)

    return asyncio.run(main())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("exact", [True, False])
def test_trained_weights_are_as_close_to_float32_as_transformers_own_16_bits(model, dtype, exact):
    """By the worst logprob of any token at any position."""
    params = replace(GREEDY, logprobs=-1, prompt_logprobs=-1, detokenize=False)
    engine_args = ENGINE | {"dtype": dtype, "exact": exact, "max_logprobs": -1}
    output = with_engine(model, engine_args, lambda llm: run(llm, TEXTS[1], params))
    rows = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
    ours = torch.tensor([[row[token].logprob for token in range(len(row))] for row in rows])

    tokens = torch.tensor([[*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]]], device="cuda")
    reference = load_transformers(model).cuda()
    with torch.no_grad():
        wide = reference(tokens).logits[0].log_softmax(-1).cpu()
        narrow = reference.to(getattr(torch, dtype))(tokens).logits[0].float().log_softmax(-1).cpu()
    assert (ours - wide).abs().max() < (narrow - wide).abs().max()


@pytest.mark.parametrize("params", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_drafts_change_no_bit(model, params):
    params = replace(params, max_tokens=60)
    expected = with_engine(model, EXACT | {"speculation": False}, lambda llm: run_all(llm, TEXTS, params))
    texts = {tuple(one.prompt_token_ids): one.prompt_token_ids + one.outputs[0].token_ids for one in expected}

    async def speculate(llm):
        guessed = await run_all(llm, TEXTS, params)
        llm._core.scheduler._drafter = Oracle(lambda one: texts[tuple(one.tokens[: one.prompt_length])])
        foretold = await run_all(llm, TEXTS, params)
        assert metric(llm, "vllm:spec_decode_num_accepted_tokens_total") > 10
        return guessed, foretold

    for outputs in with_engine(model, EXACT, speculate):
        assert [*map(bits, outputs)] == [*map(bits, expected)]


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8", "fp8"])
async def test_a_draft_model_changes_no_bit(model, kv_cache_dtype):
    params, args = replace(SEEDED, max_tokens=60), EXACT | {"kv_cache_dtype": kv_cache_dtype}
    async with AsyncLLM(model, speculation=False, **args) as llm:
        expected = await run_all(llm, TEXTS, params)
    async with drafting(model, model, **args) as llm:
        assert [*map(bits, await run_all(llm, TEXTS, params))] == [*map(bits, expected)]
        assert metric(llm, "vllm:spec_decode_num_accepted_tokens_total") > 60


def test_grammars_hold_beside_free_streams_and_give_the_bits_that_they_give_alone(model):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 22]}, "b": {"type": "boolean"}}}
    schema |= {"required": ["a", "b"], "additionalProperties": False}
    constraints = [{"json": schema}, {"regex": r"[a-f]{5}-\d{3}"}, {"choice": ["yes", "no"]}]
    held = [SamplingParams(structured_outputs=StructuredOutputsParams(**one), max_tokens=60) for one in constraints]
    requests = [replace(one, seed=3, logprobs=1) for one in (*held, replace(SEEDED, bad_words=["the"]), SEEDED)]

    async def use(llm):
        together = await asyncio.gather(*(run(llm, TEXTS[2], params) for params in requests))
        assert [*map(bits, together)] == [bits(await run(llm, TEXTS[2], params)) for params in requests]
        return [one.outputs[0].text for one in together]

    document, code, choice, *_ = with_engine(model, EXACT, use)
    assert json.loads(document) in [{"a": a, "b": b} for a in (1, 22) for b in (True, False)]
    assert re.fullmatch(r"[a-f]{5}-\d{3}", code)
    assert choice in ("yes", "no")


def test_a_long_prompt_that_is_cut_for_a_running_stream_changes_no_bit(model):
    params, long = replace(SEEDED, max_tokens=200), TEXTS[0] * 5

    async def alone(llm):
        return [bits(await run(llm, text, params)) for text in (TEXTS[2], long)]

    async def beside(llm):
        arrival = None
        async for output in llm.generate(TEXTS[2], params):
            if arrival is None and len(output.outputs[0].token_ids) > 20:
                arrival = asyncio.create_task(run(llm, long, params))
        return [bits(output), bits(await arrival)]

    assert with_engine(model, EXACT, beside) == with_engine(model, EXACT, alone)


@pytest.mark.parametrize("pooling_type", ["LAST", "MEAN"])
def test_embeddings_agree_with_transformers(model, pooling_type):
    async def embed(llm):
        return await anext(llm.encode(TEXTS[1], PoolingParams(pooling_type=pooling_type)))

    output = with_engine(model, ENGINE | {"dtype": "float16"}, embed)
    with torch.no_grad():
        states = load_transformers(model).model(torch.tensor([output.prompt_token_ids])).last_hidden_state[0]
    expected = torch.nn.functional.normalize(states[-1] if pooling_type == "LAST" else states.mean(0), dim=0)
    torch.testing.assert_close(output.outputs.data, expected, rtol=0, atol=2e-3)
