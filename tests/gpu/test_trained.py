"""Trained weights, whose outliers test the kernels' precision as random ones can't."""

import inspect
import json
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from tokenizers import Tokenizer

from asyncllm import StructuredOutputsParams
from tests.engine import helpers
from tests.engine.scheduling.drafting import drafting
from tests.engine.scheduling.test_speculation import drafts
from tests.gpu.support import ENGINE, EXACT, PROMPTS, REFERENCE, SEEDED, answers, with_engine
from tests.gpu.trained import find
from tests.oracle import (
    WHOLE_ROWS,
    load_transformers,
    max_error,
    mean_error,
    rounding_error,
    run_together,
    scored_tokens,
)

TEXT = inspect.getdoc(re)[:900]


@pytest.fixture(scope="module")
def model():
    return find()


@pytest.fixture(scope="module")
def prompt(model):
    return Tokenizer.from_file(f"{model}/tokenizer.json").encode(TEXT).ids


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("exact", [True, False])
def test_they_are_as_close_to_float32_as_transformers_own_16_bits(model, prompt, dtype, exact):
    """By the worst logprob of any token at any position."""
    (output,) = run_together(model, [prompt], ENGINE | {"dtype": dtype, "exact": exact}, **WHOLE_ROWS)
    reference = load_transformers(model)
    assert max_error(reference, output) < rounding_error(reference, output, getattr(torch, dtype))


def assert_exact(model, prompt, flag):
    def bits(**engine_args):
        return answers(model, EXACT | flag | engine_args, [prompt, *PROMPTS[1:3]], **SEEDED | {"max_tokens": 8})

    assert bits(enforce_eager=True) == bits() == bits(max_num_seqs=1, max_num_batched_tokens=50)


def scored(model, prompt, engine_args):
    return run_together(model, [prompt], engine_args | {"dtype": "float16"}, prompt_logprobs=0, max_tokens=1)[0]


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_rounded_to_8_bits_they_score_as_on_the_reference_and_are_exact(model, prompt, quantization):
    flag = {"quantization": quantization}
    ours, rounded, unrounded = (
        torch.tensor([logprob for _, logprob in scored_tokens(scored(model, prompt, args))][:-1])
        for args in (ENGINE | flag, ENGINE | flag | REFERENCE, ENGINE)
    )
    assert (ours - rounded).abs().mean() < (unrounded - rounded).abs().mean() / 2
    assert_exact(model, prompt, flag)


@pytest.mark.parametrize("kv_cache_dtype", ["int8", "fp8"])
def test_their_kv_loses_as_little_in_8_bits_as_on_the_reference_and_is_exact(model, prompt, kv_cache_dtype):
    """The two can't be compared with each other, since the least difference in a key may change its code."""
    flag, unrounded = {"kv_cache_dtype": kv_cache_dtype}, load_transformers(model)
    ours, least = (mean_error(unrounded, scored(model, prompt, ENGINE | flag | args)) for args in ({}, REFERENCE))
    assert ours < 1.5 * least
    assert_exact(model, prompt, flag)


def test_a_rounded_draft_model_under_a_grammar_changes_no_bit(model):
    schema = {"type": "array", "items": {"enum": ["the first of them", "another one"]}, "minItems": 4, "maxItems": 4}
    free = replace(helpers.SEEDED, max_tokens=60)
    constrained = replace(
        free, max_tokens=200, ignore_eos=False, structured_outputs=StructuredOutputsParams(json=schema)
    )

    async def answer(llm):
        return [await helpers.run(llm, TEXT, params) for params in (constrained, free)], drafts(llm)

    expected, _ = with_engine(model, EXACT | {"speculation": False}, answer)
    start = partial(drafting, draft=model, config={"quantization": "int8"})
    outputs, (_, accepted) = with_engine(model, EXACT, answer, start)
    assert [*map(helpers.bits, outputs)] == [*map(helpers.bits, expected)]
    assert len(json.loads(outputs[0].outputs[0].text)) == 4
    assert accepted > 10
