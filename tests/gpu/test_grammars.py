"""Grammars, and all else that changes the logits on the device before a token is drawn."""

import asyncio
import json
import re
from dataclasses import replace

import pytest
import torch

from asyncllm import SamplingParams, StructuredOutputsParams
from tests.engine.helpers import GREEDY, SEEDED, bits, run
from tests.gpu.support import ENGINE, EXACT, PROMPTS, with_engine

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 22]}, "b": {"type": "boolean"}}}
SCHEMA |= {"required": ["a", "b"], "additionalProperties": False}
CODE = r"[a-f]{5}-\d{3}"


def constrained(seed=3, **constraint):
    return SamplingParams(
        structured_outputs=StructuredOutputsParams(**constraint), max_tokens=200, seed=seed, logprobs=1
    )


def test_grammars_hold_beside_free_streams_and_give_the_bits_that_they_give_alone(model):
    requests = [
        constrained(json=SCHEMA),
        constrained(regex=CODE),
        constrained(choice=["yes", "no"]),
        replace(SEEDED, bad_words=["a"]),
        SEEDED,
    ]

    async def use(llm):
        together = await asyncio.gather(*(run(llm, PROMPTS[2], params) for params in requests))
        assert [*map(bits, together)] == [bits(await run(llm, PROMPTS[2], params)) for params in requests]
        return [one.outputs[0].text for one in together]

    document, code, choice, *_ = with_engine(model, EXACT, use)
    assert json.loads(document) in [{"a": a, "b": b} for a in (1, 22) for b in (True, False)]
    assert re.fullmatch(CODE, code)
    assert choice in ("yes", "no")


def test_each_of_many_rows_gets_its_own_mask(model):
    """There are more than the device expands at once."""
    patterns = [rf"{number}[a-f]{{12}}" for number in range(40)]

    async def use(llm):
        return await asyncio.gather(*(run(llm, PROMPTS[2], constrained(regex=one)) for one in patterns))

    texts = [output.outputs[0].text for output in with_engine(model, ENGINE, use)]
    assert [text for pattern, text in zip(patterns, texts, strict=True) if not re.fullmatch(pattern, text)] == []


@pytest.mark.parametrize("exact", [True, False])
def test_biases_penalties_and_allowed_tokens_change_the_logits_as_they_say(model, exact):
    """Logprobs are of the unchanged logits, so each greedy token can be worked out from them."""
    allowed, bias = list(range(40, 52)), {41: 1.5, 45: -100}
    params = replace(GREEDY, max_tokens=30, logprobs=-1, allowed_token_ids=allowed, logit_bias=bias)
    params = replace(params, frequency_penalty=0.4, presence_penalty=0.7)

    async def use(llm):
        return (await asyncio.gather(run(llm, PROMPTS[3]), run(llm, PROMPTS[2], params)))[1].outputs[0]

    answer = with_engine(model, ENGINE | {"exact": exact, "max_logprobs": -1}, use)
    for position, (token, row) in enumerate(zip(answer.token_ids, answer.logprobs, strict=True)):
        counts = torch.tensor([answer.token_ids[:position].count(one) for one in allowed])
        logits = torch.tensor([row[one].logprob + bias.get(one, 0) for one in allowed])
        logits -= 0.4 * counts + 0.7 * (counts > 0)
        assert logits[allowed.index(token)] == pytest.approx(float(logits.max()), abs=1e-4)
