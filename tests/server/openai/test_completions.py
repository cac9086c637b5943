import json
import math
import random

import pytest

from asyncllm import Logprob, SamplingParams
from asyncllm.server.openai import logprobs
from asyncllm.text.tokenizer import Tokenizer
from tests.server.conftest import serving, strict_json
from tests.tiny_models import write_tiny_llama

ROUTE = "/v1/completions"
EOS = 2


async def complete(served, prompt="Hello", stream=False, **fields):
    fields = {"temperature": 0, "ignore_eos": True} | fields
    return await served.client.completions.create(model="tiny", prompt=prompt, stream=stream, extra_body=fields)


async def test_text_and_ids_give_the_python_apis_answer(served):
    params = SamplingParams(temperature=0, ignore_eos=True)
    *_, expected = [output async for output in served.llm.generate("Hello", params)]
    for prompt in ("Hello", expected.prompt_token_ids):
        response = await complete(served, prompt, return_token_ids=True, request_id="mine")
        (choice,) = response.choices
        assert (choice.text, choice.token_ids) == (expected.outputs[0].text, expected.outputs[0].token_ids)
        assert (choice.prompt_token_ids, choice.finish_reason) == (expected.prompt_token_ids, "length")
        assert (response.id, response.object, response.model) == ("cmpl-mine", "text_completion", "tiny")
        assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (5, 16)


async def test_usage_counts_cached_tokens_within_a_salt(served):
    responses = [await complete(served, "x" * 40, max_tokens=1, cache_salt=salt) for salt in ("a", "a", "b")]
    assert [response.usage.prompt_tokens_details.cached_tokens for response in responses] == [0, 32, 0]


async def test_a_request_may_skip_writing_or_reading_the_cache(served):
    asked = [{"skip_writing_prefix_cache": True}, {}, {"skip_reading_prefix_cache": True}, {}]
    responses = [await complete(served, "y" * 40, max_tokens=1, **fields) for fields in asked]
    assert [response.usage.prompt_tokens_details.cached_tokens for response in responses] == [0, 0, 0, 32]


async def test_n_choices_for_each_of_several_prompts_streamed_and_not(served):
    fields = {"n": 3, "temperature": 1, "seed": 7, "max_tokens": 12, "echo": True, "logprobs": 1}
    whole = await complete(served, ["one", "three"], **fields)
    assert [choice.index for choice in whole.choices] == list(range(6))
    assert [choice.text[:3] for choice in whole.choices] == ["one"] * 3 + ["thr"] * 3
    assert len({choice.text for choice in whole.choices}) == 6
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (8, 72, 80)

    chunks = [chunk async for chunk in await complete(served, ["one", "three"], stream=True, **fields)]
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        for name in ("tokens", "text_offset"):
            assert [one for part in parts for one in getattr(part.logprobs, name)] == getattr(choice.logprobs, name)


async def test_streamed_text_is_the_whole_text_when_characters_span_tokens(served):
    pieces = served.llm.get_tokenizer().encode("é猫")
    texts = []
    for seed in range(4):
        fields = {"allowed_token_ids": pieces, "temperature": 2, "seed": seed, "max_tokens": 30}
        texts.append((await complete(served, **fields)).choices[0].text)
        assert (
            "".join([chunk.choices[0].text async for chunk in await complete(served, stream=True, **fields)])
            == texts[-1]
        )
    assert "é" in "".join(texts)


async def test_usage_is_streamed_only_when_asked_for(served):
    body = {"prompt": "abc", "max_tokens": 5, "ignore_eos": True}
    for options in (None, {}, {"include_usage": False}):
        events = await served.events(ROUTE, **body, stream_options=options)
        assert all(event["choices"] and "usage" not in event for event in events)
    *chunks, last = [
        chunk async for chunk in await complete(served, stream=True, stream_options={"include_usage": True})
    ]
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)
    assert (last.choices, last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == ([], 21, 0)
    events = await served.events(ROUTE, **body, return_token_ids=True, stream_options={"continuous_usage_stats": True})
    so_far = 0
    for event in events:
        so_far += len(event["choices"][0]["token_ids"])
        assert event["usage"]["completion_tokens"] == so_far
    assert so_far == 5


async def test_each_way_to_end_gives_exactly_one_finish_reason(served):
    (a,) = served.llm.get_tokenizer().encode("a")
    for fields, expected in [
        ({"allowed_token_ids": [EOS]}, ("", "stop", None)),
        ({"allowed_token_ids": [a], "stop": "aaa"}, ("", "stop", "aaa")),
        ({"allowed_token_ids": [a], "stop": "aaa", "include_stop_str_in_output": True}, ("aaa", "stop", "aaa")),
        ({"allowed_token_ids": [a], "stop": "aaa", "max_tokens": 2}, ("aa", "length", None)),
        ({"allowed_token_ids": [a], "stop_token_ids": [a]}, ("", "stop", a)),
        ({"logit_bias": {a: 100}, "max_tokens": 1}, ("a", "length", None)),
    ]:
        parts = [event["choices"][0] for event in await served.events(ROUTE, prompt="x", **fields)]
        assert (
            "".join(part["text"] for part in parts),
            parts[-1]["finish_reason"],
            parts[-1]["stop_reason"],
        ) == expected
        assert all(part["finish_reason"] is None for part in parts[:-1])


async def test_logprobs_are_finite_and_from_before_the_filters(served):
    body = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True, "logprobs": 5, "top_k": 1}
    whole = strict_json((await served.http.post(ROUTE, json=body)).text)["choices"][0]["logprobs"]
    streamed = [
        top for event in await served.events(ROUTE, **body) for top in event["choices"][0]["logprobs"]["top_logprobs"]
    ]
    assert streamed == whole["top_logprobs"]
    for token, logprob, top in zip(whole["tokens"], whole["token_logprobs"], whole["top_logprobs"], strict=True):
        assert len(top) == 5
        assert top[token] == logprob == max(top.values())
        assert all(-50 < value < 0 for value in top.values())
        assert sum(map(math.exp, top.values())) < 1


async def test_echo_scores_every_prompt_token_even_with_a_warm_cache(served):
    prompt = "".join(random.Random(0).choices("abc ", k=40)) + "é!"
    await complete(served, prompt)
    response = await complete(served, prompt, echo=True, logprobs=0, max_tokens=0)
    (choice,) = response.choices
    assert (choice.text, choice.finish_reason, response.usage.completion_tokens) == (prompt, "length", 0)
    assert choice.logprobs.tokens == [*prompt[:40], "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert choice.logprobs.text_offset == [*range(41), 41, 41]

    ids = served.llm.get_tokenizer().encode(prompt)
    scored = (await complete(served, ids, prompt_logprobs=0, max_tokens=1)).choices[0].prompt_logprobs
    assert [
        at and at[str(token)]["logprob"] for token, at in zip(ids, scored, strict=True)
    ] == choice.logprobs.token_logprobs
    assert [value is None for value in choice.logprobs.token_logprobs] == [True] + [False] * 42


@pytest.mark.parametrize("use_model_defaults", [True, False])
async def test_the_models_sampling_defaults_fill_what_a_request_leaves_out(tmp_path, use_model_defaults):
    write_tiny_llama(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    async with serving(tmp_path, generation_config="auto" if use_model_defaults else "vllm") as served:
        default, overridden = [await complete(served, n=2, temperature=1, seed=0, top_k=top_k) for top_k in (None, 0)]
    assert (default.choices[0].text == default.choices[1].text) == use_model_defaults
    assert overridden.choices[0].text != overridden.choices[1].text


@pytest.mark.parametrize("value", [-math.inf, math.nan])
def test_a_logprob_that_json_cannot_hold_becomes_the_lowest(tiny_model, value):
    tokenizer, positions = Tokenizer.load(tiny_model), [{5: Logprob(value)}]
    lists = logprobs.completion_logprobs(tokenizer, [5], [positions], [0], as_ids=False)
    assert [*lists["token_logprobs"]] == [*next(lists["top_logprobs"]).values()] == [-9999]
    assert next(logprobs.chat_logprobs(tokenizer, [5], positions, 1)["content"])["logprob"] == -9999
    assert next(logprobs.prompt_logprobs(positions))[5].logprob == -9999


async def test_tokens_can_be_named_by_their_ids(served):
    body = {"prompt": [5, 6], "echo": True, "max_tokens": 0, "logprobs": 0, "return_tokens_as_token_ids": True}
    lists = (await served.http.post(ROUTE, json=body)).json()["choices"][0]["logprobs"]
    assert lists["tokens"] == ["token_id:5", "token_id:6"]
    assert lists["top_logprobs"] == [None, {"token_id:6": lists["token_logprobs"][1]}]
