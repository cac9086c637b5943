"""Speculation. The parts for kinds of model also verify drafts on each."""

from dataclasses import replace
from functools import partial

import pytest

from tests.engine.helpers import GREEDY, SEEDED, bits, run, run_all
from tests.engine.scheduling.drafting import drafting
from tests.engine.scheduling.test_speculation import drafts, foretell
from tests.gpu.support import EXACT, PROMPTS, with_engine
from tests.tiny_models import write_tiny_llama

SOME = PROMPTS[:4]
LONG = replace(SEEDED, max_tokens=60)
PENALIZED = replace(LONG, repetition_penalty=1.2, frequency_penalty=0.3, logit_bias={5: 2})


def without_drafts(model, engine_args, params):
    return with_engine(model, engine_args | {"speculation": False}, lambda llm: run_all(llm, SOME, params))


@pytest.mark.parametrize(
    "params", [replace(GREEDY, max_tokens=60), LONG, PENALIZED], ids=["greedy", "seeded", "penalized"]
)
def test_drafts_change_no_bit(model, params):
    expected = without_drafts(model, EXACT, params)

    async def speculate(llm):
        guessed = await run_all(llm, SOME, params)
        foretell(llm, expected)
        foretold = await run_all(llm, SOME, params)
        drafted, accepted = drafts(llm)
        assert drafted > accepted > 10
        return guessed, foretold

    for outputs in with_engine(model, EXACT, speculate):
        assert [*map(bits, outputs)] == [*map(bits, expected)]


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8", "fp8"])
def test_a_model_that_drafts_for_itself_changes_no_bit_and_is_mostly_right(model, kv_cache_dtype):
    args = EXACT | {"kv_cache_dtype": kv_cache_dtype}
    expected = without_drafts(model, args, LONG)

    async def speculate(llm):
        assert [*map(bits, await run_all(llm, SOME, LONG))] == [*map(bits, expected)]
        return drafts(llm)

    _, accepted = with_engine(model, args, speculate, partial(drafting, draft=model))
    assert accepted > len(SOME) * LONG.max_tokens / 2


def test_a_draft_model_of_another_shape_changes_no_bit_though_it_guesses_only_now_and_then(model, tmp_path):
    """In the other steps it follows tokens that are still on the device."""
    expected = without_drafts(model, EXACT, LONG)

    async def speculate(llm):
        assert [bits(await run(llm, prompt, LONG)) for prompt in SOME] == [*map(bits, expected)]
        return drafts(llm)

    start = partial(drafting, draft=write_tiny_llama(tmp_path), share_of_steps=0.3)
    drafted, _ = with_engine(model, EXACT, speculate, start)
    assert drafted > 0
