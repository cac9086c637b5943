"""Every field of SamplingParams, end to end."""

import math
from collections import Counter
from dataclasses import replace

import pytest

from asyncllm import AsyncLLM, RequestOutputKind, SamplingParams
from tests.engine.helpers import GREEDY, bits, metric, outputs, random_prompt, run, sources
from tests.tiny_models import write_tiny_llama

EOS = 2
PROMPT = random_prompt(20)


@pytest.fixture
async def llm(tiny_model):
    async with AsyncLLM(tiny_model, max_logprobs=-1) as llm:
        yield llm


async def answer(llm, prompt=PROMPT, **params):
    return (await run(llm, prompt, SamplingParams(**params))).outputs[0]


@pytest.fixture
def script(llm, monkeypatch):
    """Makes the sampler draw these tokens, whatever the model says."""

    def install(tokens):
        llm._core.scheduler._drafter = None  # the script says nothing to drafted rows
        executor = llm._core._executor
        submit = type(executor).submit

        def force(planned):
            if planned.sample is None:
                return planned
            token = tokens[planned.start + len(planned.tokens) - len(PROMPT)]
            return planned._replace(sample=planned.sample._replace(allowed_token_ids=[token]))

        monkeypatch.setattr(executor, "submit", lambda inputs: submit(executor, list(map(force, inputs))))

    return install


@pytest.mark.parametrize(
    "params", [{}, {"temperature": 0.5}, {"top_k": 4}, {"top_p": 0.3}, {"min_p": 0.4}, {"temperature": 2, "top_k": 3}]
)
async def test_draws_follow_the_filtered_distribution(llm, params):
    logprobs = (await answer(llm, max_tokens=1, logprobs=-1)).logprobs[0]
    ranked = sorted(logprobs, key=lambda token: logprobs[token].rank)
    weights = [math.exp(logprobs[token].logprob / params.get("temperature", 1)) for token in ranked]
    kept = {
        token: weight
        for place, (token, weight) in enumerate(zip(ranked, weights, strict=True))
        if place < params.get("top_k", math.inf)
        and sum(weights[:place]) < params.get("top_p", 1) * sum(weights)
        and weight >= params.get("min_p", 0) * weights[0]
    }
    draws = 1000
    result = await run(llm, PROMPT, SamplingParams(n=draws, seed=1, max_tokens=1, **params))
    counts = Counter(one.token_ids[0] for one in result.outputs)
    assert counts.keys() <= kept.keys()
    for token in list(kept)[:5]:
        expected = draws * kept[token] / sum(kept.values())
        assert abs(counts[token] - expected) < 4.5 * math.sqrt(expected)


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": -0.3}, {"frequency_penalty": 1}, {"logit_bias": {9: 5}}]
)
async def test_greedy_picks_the_best_token_after_additive_edits(llm, penalty):
    params = replace(GREEDY, max_tokens=60, logprobs=-1, **penalty)
    result = (await run(llm, PROMPT, params)).outputs[0]
    for position, (token, logprobs) in enumerate(zip(result.token_ids, result.logprobs, strict=True)):
        seen = Counter(result.token_ids[:position])
        edited = {
            other: entry.logprob
            + (params.logit_bias or {}).get(other, 0)
            - params.frequency_penalty * seen[other]
            - params.presence_penalty * (other in seen)
            for other, entry in logprobs.items()
        }
        assert edited[token] == pytest.approx(max(edited.values()), abs=1e-4)
    assert any(logprobs[token].rank > 1 for token, logprobs in zip(result.token_ids, result.logprobs, strict=True))


async def test_a_repetition_penalty_covers_the_prompt_and_the_answer(llm):
    def repeats(tokens):
        return sum(token in PROMPT + tokens[:place] for place, token in enumerate(tokens))

    options = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
    assert repeats((await answer(llm, **options)).token_ids) > 0
    assert repeats((await answer(llm, repetition_penalty=100, **options)).token_ids) == 0


async def test_only_allowed_tokens_are_drawn(llm):
    assert set((await answer(llm, allowed_token_ids=[10, 20], temperature=2, max_tokens=60)).token_ids) == {10, 20}


async def test_a_seed_fixes_the_answer_and_each_of_n_gets_its_own(llm):
    async def texts(seed, n=1):
        result = await run(llm, PROMPT, SamplingParams(seed=seed, n=n, ignore_eos=True))
        assert [one.index for one in result.outputs] == list(range(n))
        return [tuple(one.token_ids) for one in result.outputs]

    for seed in (0, 2**63 - 1, 2**63, 2**64 - 1):
        assert await texts(seed) == await texts(seed)
    assert await texts(0, n=3) == await texts(0, n=3)
    assert len({*await texts(0, n=3), *await texts(1, n=3), *await texts(None, n=2), *await texts(-1, n=2)}) == 10


async def test_unseeded_requests_follow_the_engines_seed(tiny_model):
    async def first_answer(seed):
        async with AsyncLLM(tiny_model, seed=seed) as llm:
            return (await answer(llm, ignore_eos=True)).token_ids

    assert await first_answer(1) == await first_answer(1) != await first_answer(2)


async def test_n_answers_compute_their_prompt_once(llm):
    await run(llm, random_prompt(33), SamplingParams(n=4))
    assert sources(llm) == (33 + 3, 3 * 32, 0)


@pytest.mark.parametrize(("max_tokens", "count"), [(1, 1), (5, 5), (None, 12), (10**9, 12)])
async def test_max_tokens_is_cut_to_the_context_and_no_row_is_wasted(tiny_model, max_tokens, count):
    async with AsyncLLM(tiny_model, max_model_len=32, speculation=False) as llm:
        result = await answer(llm, max_tokens=max_tokens, ignore_eos=True)
        assert (len(result.token_ids), result.finish_reason) == (count, "length")
        assert metric(llm, "vllm:iteration_tokens_total_sum") == len(PROMPT) + count - 1


@pytest.mark.parametrize("token", [EOS, 50])
async def test_min_tokens_holds_off_eos_and_stop_tokens(llm, token):
    result = await answer(llm, logit_bias={token: 100}, stop_token_ids=[50], min_tokens=3)
    assert (result.token_ids.index(token), len(result.token_ids), result.finish_reason) == (3, 4, "stop")
    assert result.stop_reason == (None if token == EOS else token)


@pytest.mark.parametrize("token", [EOS, 0, 70])
async def test_any_eos_id_stops_without_a_mark_unless_all_are_ignored(tmp_path, token):
    folder = write_tiny_llama(tmp_path, eos_token_id=0)
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 70]}')
    async with AsyncLLM(str(folder)) as llm:
        result = await answer(llm, allowed_token_ids=[token], skip_special_tokens=False)
        assert (result.token_ids, result.text, result.finish_reason, result.stop_reason) == ([token], "", "stop", None)
        assert (await answer(llm, allowed_token_ids=[token], ignore_eos=True)).token_ids == [token] * 16


@pytest.mark.parametrize(
    ("written", "params", "text", "finish_reason", "stop_reason"),
    [
        ("é猫🙂", {}, "é猫🙂", "length", None),
        ("é猫🙂", {"max_tokens": 7}, "é猫\ufffd", "length", None),
        ("one EN two END x", {"stop": ["END", "zzz"]}, "one EN two ", "stop", "END"),
        ("one END x", {"stop": "END", "include_stop_str_in_output": True}, "one END", "stop", "END"),
        ("END x", {"stop": "END"}, "", "stop", "END"),
        ("one END", {"stop": "END"}, "one ", "stop", "END"),
        ("one EN", {"stop": "END"}, "one EN", "length", None),
        ("a.bc.d", {"stop": ".", "min_tokens": 3}, "a.bc", "stop", "."),
        ("ab!c", {"stop_token_ids": [3]}, "ab", "stop", 3),
        ("ab!c", {"stop_token_ids": [3], "include_stop_str_in_output": True}, "ab!", "stop", 3),
        ("a<|im_start|>b", {}, "ab", "length", None),
        ("a<|im_start|>b", {"skip_special_tokens": False}, "a<|im_start|>b", "length", None),
        ("<|im_end|>b", {}, "", "stop", None),
        ("ab", {"detokenize": False}, "", "length", None),
    ],
)
async def test_text_and_endings_in_every_output_kind(llm, script, written, params, text, finish_reason, stop_reason):
    tokens = llm.tokenizer.encode(written)
    script(tokens)
    for kind in RequestOutputKind:
        stream = llm.generate(PROMPT, SamplingParams(**({"max_tokens": len(tokens)} | params), output_kind=kind))
        chunks = [output.outputs[0] for output in await outputs(stream)]
        assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [finish_reason]
        assert chunks[-1].stop_reason == stop_reason
        if kind is RequestOutputKind.DELTA:
            assert "".join(chunk.text for chunk in chunks) == text
        else:
            assert chunks[-1].text == text
            assert all(text.startswith(chunk.text) for chunk in chunks)
            assert kind is RequestOutputKind.CUMULATIVE or len(chunks) == 1


async def test_deltas_of_n_answers_join_up_and_each_finishes_once(llm):
    params = SamplingParams(n=3, seed=3, max_tokens=40, logprobs=1, logit_bias={EOS: 4}, prompt_logprobs=0)
    whole = await run(llm, PROMPT, params)
    deltas = await outputs(llm.generate(PROMPT, replace(params, output_kind=RequestOutputKind.DELTA)))
    assert len({len(one.token_ids) for one in whole.outputs}) > 1
    assert [delta.prompt_logprobs for delta in deltas] == [whole.prompt_logprobs] + [None] * (len(deltas) - 1)
    for one in whole.outputs:
        parts = [part for delta in deltas for part in delta.outputs if part.index == one.index]
        assert [token for part in parts for token in part.token_ids] == one.token_ids
        assert [entry for part in parts for entry in part.logprobs] == one.logprobs
        assert [part.finish_reason for part in parts if part.finished()] == [one.finish_reason]


async def test_logprobs_are_the_models_own_before_any_filter(llm):
    result = await answer(llm, logprobs=5, top_k=1, temperature=0.3, ignore_eos=True)
    assert bits(await run(llm, PROMPT, replace(GREEDY, logprobs=5, max_tokens=16))) == [
        (result.token_ids, result.logprobs)
    ]
    chosen = [logprobs[token] for token, logprobs in zip(result.token_ids, result.logprobs, strict=True)]
    assert result.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in chosen))
    assert [entry.decoded_token for entry in chosen] == [llm.tokenizer.decode([token]) for token in result.token_ids]
    assert all([entry.rank for entry in logprobs.values()] == [1, 2, 3, 4, 5] for logprobs in result.logprobs)
    assert [len(logprobs) for logprobs in (await answer(llm, logprobs=0, max_tokens=1)).logprobs] == [1]
    plain = await answer(llm)
    assert (plain.logprobs, plain.cumulative_logprob) == (None, None)


async def test_prompt_logprobs_cover_a_long_cached_prompt_and_equal_those_of_generation(llm):
    generated = (await run(llm, PROMPT, replace(GREEDY, max_tokens=600))).outputs[0]
    scored = await run(llm, PROMPT + generated.token_ids, SamplingParams(prompt_logprobs=3, max_tokens=1))
    assert (scored.num_cached_tokens, scored.prompt_logprobs[0]) == (0, None)
    assert scored.prompt_logprobs[len(PROMPT) :] == generated.logprobs
    assert (await run(llm, [5], SamplingParams(prompt_logprobs=0))).prompt_logprobs == [None]
