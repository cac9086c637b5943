"""Under a guide, a draft changes no bit and fails nothing; and the text that a grammar forces takes few steps."""

import asyncio
import os
import signal
import zlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tokenizers

from asyncllm import AsyncLLM, SamplingParams, StructuredOutputsParams
from asyncllm.engine.scheduling.cost_model import StepCostModel
from asyncllm.structured import lookahead, scout
from asyncllm.structured.guide import Basis
from asyncllm.structured.lark import as_grammar
from asyncllm.structured.mask_queue import MaskQueue
from asyncllm.structured.matcher import GrammarError, Matcher, build_tokenizer
from asyncllm.structured.messages import Forecast, MatcherSpec, Vocabulary, WorkerLimits
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import DeadEndError
from asyncllm.worker import logits_processors
from tests.engine.helpers import ENDLESS, NEVER, run, run_all, until, until_idle
from tests.engine.scheduling.simulation import Oracle
from tests.engine.scheduling.test_draft_model import drafting
from tests.engine.scheduling.test_speculation import PROMPTS, drafts, everything, foretell
from tests.server.conftest import serving
from tests.structured.conftest import held_to
from tests.structured.test_sandbox import frozen, hog, limited
from tests.text.conftest import write_sentencepiece_tokenizer
from tests.tiny_models import write_tiny_llama

EOS, END = 2, 257
TOKENIZER = build_tokenizer(Vocabulary([*(bytes([byte]) for byte in range(256)), b"<call>", b"<end>"], [256, END]))
FORM = {"regex": "[ab]:0123456789[cd]:abcdefghij[ef]:ABCDEFGHIJ"}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "pet": {"enum": ["cat", "dog"]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture
def cheap_rows(monkeypatch):
    monkeypatch.setattr(StepCostModel, "draft_slowdown", lambda self, inputs: lambda rows: 1 + rows / 50)


@pytest.fixture
def patient(monkeypatch):
    """Nothing is late, however busy the machine is."""
    monkeypatch.setattr(logits_processors, "MASK_WAIT_SECONDS", 30)
    monkeypatch.setattr(scout, "FORECAST_WAIT_SECONDS", 30)


def record_steps(llm):
    steps, submit = [], llm._core._executor.submit
    llm._core._executor.submit = lambda inputs: steps.append(inputs) or submit(inputs)
    return steps


async def undrafted(llm, prompts, params):
    scheduler = llm._core.scheduler
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "_drafter", None)
        patch.setattr(scheduler, "_lookahead", None)
        results = await run_all(llm, prompts, params)
    await until_idle(llm)
    await llm.reset_prefix_cache()
    return results


def matcher_after(constraint, text):
    lark = as_grammar(StructuredOutputsParams(**constraint))
    matcher = Matcher(MatcherSpec(zlib.compress(lark.encode()), frozenset([END])), TOKENIZER)
    return matcher, matcher.advance(text)


async def test_the_same_bits_whatever_is_guessed(tiny_model, patient):
    letters, words = {"regex": "([a-f]{2}[0-9]){3,12}"}, ["ab", "ba", "cc", "abc", "d"]
    async with AsyncLLM(tiny_model, num_gpu_blocks_override=10) as llm:
        abcd = llm.tokenizer.encode("abcd", add_special_tokens=False)
        for params in [
            held_to(letters, temperature=0),
            held_to(letters, n=2, frequency_penalty=1, repetition_penalty=1.2),
            held_to(letters, bad_words=words, logit_bias={EOS: 50}, min_tokens=17),
            held_to({"regex": "[a-f]{9}"}, min_tokens=20, ignore_eos=True),
            held_to({"regex": "[a-f]{19}"}, min_tokens=30),
            SamplingParams(seed=1, bad_words=words, allowed_token_ids=abcd),
        ]:
            params, before = replace(params, max_tokens=32, logprobs=2), drafts(llm)
            expected = await undrafted(llm, PROMPTS[1:], params)
            foretell(llm, expected)
            assert [*map(everything, await run_all(llm, PROMPTS[1:], params))] == [*map(everything, expected)]
            drafted, accepted = (now - then for now, then in zip(drafts(llm), before, strict=True))
            assert drafted > accepted > 10
        assert llm._core.scheduler.preemptions


async def test_no_token_is_taken_from_a_guessed_row_whose_mask_is_late(llm, patient, monkeypatch):
    params = held_to({"regex": "[a-f]{30}"}, logprobs=2)
    expected = await undrafted(llm, [[5]], params)
    foretell(llm, expected)
    monkeypatch.setattr(scout.DraftMasks, "get", lambda self, deadline: b"")
    assert everything(await run(llm, [5], params)) == everything(expected[0])
    drafted, accepted = drafts(llm)
    assert drafted > accepted == 0


async def test_a_dead_end_behind_right_guesses_fails_the_request_after_the_same_tokens(llm, patient):
    params, draft = held_to({"regex": "abcdefgh"}, bad_words=["efg"]), llm.tokenizer.encode("bcdefgh", False)
    llm._core.scheduler._drafter = oracle = Oracle(None)
    oracle.draft = lambda step: {0: draft} if step.sequences[0].planned == 2 else {}
    steps = record_steps(llm)
    with pytest.raises(DeadEndError, match="no token is left"):
        await run(llm, [5], params)
    assert [(inputs[0].start, inputs[0].drafted > 0) for inputs in steps] == [(0, False), (1, True), (6, False)]


async def test_an_expensive_guess_kills_only_the_scouts_worker(tiny_model, patient, monkeypatch):
    grammar = hog(4000, literal=1)["grammar"].replace("start: ALL", 'start: "q" (/a{30}/ | "z" ALL)')
    deaths, died = [], MaskQueue._worker_died
    monkeypatch.setattr(MaskQueue, "_worker_died", lambda queue, *rest: deaths.append(queue.name) or died(queue, *rest))
    async with limited(tiny_model, scout=WorkerLimits(60, 8 * 2**20)) as llm:
        wrong = llm.tokenizer.encode("zxaa", add_special_tokens=False)
        llm._core.scheduler._lookahead, llm._core.scheduler._drafter = None, (oracle := Oracle(None))
        oracle.draft = lambda step: {0: wrong} if step.sequences[0].room_for_drafts() else {}
        result = await run(llm, [5], held_to({"grammar": grammar}, logit_bias={wrong[0]: -100}))
        assert (result.outputs[0].text, set(deaths), drafts(llm)) == ("q" + "a" * 30, {"scout"}, [4, 0])


async def test_a_scout_that_is_frozen_or_killed_costs_only_guesses(cheap_rows, llm):
    params, queue = held_to(FORM, logprobs=2), llm._engine.guides._scout
    (expected,) = map(everything, await undrafted(llm, [[5]], params))
    await run(llm, [5], params)
    await until(lambda: queue._worker)
    async with asyncio.timeout(20):
        with frozen(queue):
            accepted = drafts(llm)[1]
            assert everything(await run(llm, [5], params)) == expected
            assert drafts(llm)[1] == accepted
        os.kill(queue._worker.pid, signal.SIGKILL)
        while drafts(llm)[1] == accepted:
            assert everything(await run(llm, [5], params)) == expected


async def test_nobody_waits_for_anothers_forecast(cheap_rows, llm, monkeypatch):
    monkeypatch.setattr(scout.GrammarForecaster, "look_ahead", lambda self: bool(self._tokens))
    held = asyncio.create_task(run(llm, [5], held_to(FORM)))
    await until(lambda: any(len(one.tokens) > 1 for one in llm._core.scheduler.running))
    async with asyncio.timeout(20):
        assert (await run(llm, [6], replace(ENDLESS, max_tokens=60))).finished
        assert (await held).finished


async def test_each_forced_run_takes_one_step(cheap_rows, llm, patient, monkeypatch):
    monkeypatch.setattr(llm._loop, "_set_backstop", lambda loop: None)
    monkeypatch.setattr(scout, "GUESS_SECONDS", NEVER)
    steps = record_steps(llm)
    async with asyncio.timeout(20):
        await run(llm, [5], held_to(FORM))
    assert [inputs[0].drafted for inputs in steps] == [0, 11, 11, 11]


async def test_a_forecast_has_no_token_that_the_model_lacks(cheap_rows, patient, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(path := str(write_tiny_llama(tmp_path) / "tokenizer.json"))
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save(path)
    async with AsyncLLM(tmp_path) as llm:
        steps = record_steps(llm)
        assert (await run(llm, [5], held_to({"regex": "[ab]:::<extra>xyz"}))).outputs[0].text[1:] == ":::<extra>xyz"
        assert any(inputs[0].drafted for inputs in steps)
        assert max(token for inputs in steps for token in inputs[0].tokens) < 259


async def test_a_draft_model_does_not_guess_for_a_grammar_that_takes_no_drafts(tiny_model, patient):
    async with drafting(tiny_model, tiny_model) as llm:
        guides, steps = llm._engine.guides, record_steps(llm)
        guides._cheap = guides._expensive
        await run(llm, [5], held_to({"regex": "a{30}"}))
        assert not any(inputs[0].for_draft_model and inputs[0].for_draft_model.guessing for inputs in steps)


async def test_an_answer_soon_stops_waiting_for_forecasts_that_are_good_but_late(monkeypatch):
    monkeypatch.setattr(scout, "FORECAST_WAIT_SECONDS", 0)
    asked, tokens, woken = [], [1], asyncio.Event()
    grammar = scout.ScoutedGrammar(None, SimpleNamespace(submit=asked.append))
    forecaster = scout.GrammarForecaster(grammar, tokens, SimpleNamespace(token_bytes=lambda _: b"b"), 9, woken.set)
    waits = 0
    for _ in range(10):
        woken.clear()
        if forecaster.look_ahead():
            waits += 1
            await woken.wait()
        asked.pop().mask.set_result(Forecast(b"a", b"\0").pack())
        tokens.append(1)
    assert waits == scout.MAX_POOR_FORECASTS


async def test_an_expensive_grammar_makes_no_work_for_the_scout(cheap_rows, llm):
    guides = llm._engine.guides
    guides._cheap = guides._expensive
    await run(llm, [5], held_to({"regex": "a{30}"}))
    assert (guides._scout._thread, drafts(llm)) == (None, [0, 0])


async def test_forecasts_stop_where_no_row_is_free(llm, monkeypatch):
    llm._core.scheduler._lookahead._slowdown, asked = lambda inputs: lambda rows: 1 + rows, []
    monkeypatch.setattr(scout.GrammarForecaster, "look_ahead", lambda self: asked.append(len(self._tokens)) or False)
    await run(llm, [5], held_to(FORM))
    assert max(asked, default=0) <= 1


async def test_in_prose_an_answer_soon_stops_waiting_for_forecasts(cheap_rows, llm, patient, monkeypatch):
    waits, look_ahead = set(), scout.GrammarForecaster.look_ahead

    def record(forecaster):
        if is_waiting := look_ahead(forecaster):
            waits.add(len(forecaster._tokens))
        return is_waiting

    monkeypatch.setattr(scout.GrammarForecaster, "look_ahead", record)
    await run(llm, [5], held_to({"regex": "[a-z]{40}"}))
    assert len(waits) <= scout.MAX_POOR_FORECASTS


@pytest.mark.parametrize(
    ("constraint", "text", "expected", "doubts"),
    [
        ({"json": PERSON}, "", '{"name": "', {}),
        ({"json": PERSON}, '{"name": "', "", {}),
        ({"json": PERSON}, '{"name": "Al', '", "age": ', {0: Basis.END}),
        ({"json": PERSON}, '{"name":"Al', '","age":', {0: Basis.END}),
        ({"json": PERSON}, '{"name": "Al", "age": 4', ', "pet": "', {0: Basis.END}),
        ({"json": PERSON}, '{"name": "Al", "age": 4 ', ', "pet": "', {0: Basis.COMMA}),
        ({"json": PERSON}, '{"name": "Al", "age": 4, "pet": "d', 'og"}', {}),
        ({"grammar": 'start: "é" <call> "f" <end>'}, "", "é<call>f", {}),
        ({"regex": "(?s:.*)"}, "He said", "", {}),
        ({"regex": "a{500}"}, "", "a" * lookahead.LONGEST_FORECAST, {}),
    ],
)
def test_a_forecast(constraint, text, expected, doubts, monkeypatch):
    monkeypatch.setattr(lookahead, "GUESS_SECONDS", NEVER)
    matcher, mask = matcher_after(constraint, text.encode())
    forecast = lookahead.forecast(matcher, mask)
    assert (forecast.text.decode(), len(forecast.bases)) == (expected, len(forecast.text))
    assert {place: basis for place, basis in enumerate(forecast.bases) if basis} == doubts
    assert matcher.advance(()) == mask


def test_a_drafts_masks_end_at_a_forbidden_guess_an_error_or_the_time_limit(monkeypatch):
    constraint = {"regex": "a(bc|x)"}
    matcher, mask = matcher_after(constraint, b"a")
    monkeypatch.setattr(lookahead, "GUESS_SECONDS", NEVER)
    expected = [matcher_after(constraint, text)[1] for text in (b"ab", b"abc")]
    for draft in (b"bc", b"bcd", [*b"bc", 10**6]):
        assert [*lookahead.draft_masks(matcher, mask, draft)] == expected
    assert not [*lookahead.draft_masks(matcher, mask, [END])]
    with monkeypatch.context() as patch:
        patch.setattr(Matcher, "mask_after", fail)
        assert not [*lookahead.draft_masks(matcher, mask, b"bc")]
    monkeypatch.setattr(lookahead, "GUESS_SECONDS", -1)
    assert not [*lookahead.draft_masks(matcher, mask, b"bc")]
    assert matcher.advance(b"b") == expected[0]


def fail(*_):
    raise GrammarError


def test_a_forecast_gets_no_space_from_a_tokenizer_that_puts_one_before_every_text(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    for text in (b'name": "', b' "name'):
        assert b"".join(map(tokenizer.token_bytes, scout._tokenize(text, tokenizer))) == text


async def test_a_real_tool_call_takes_a_third_of_the_steps(real_model, cheap_rows, patient):
    body = {
        "messages": [{"role": "user", "content": "Add Ann, who is 31."}],
        "tools": [{"type": "function", "function": {"name": "add_person", "parameters": PERSON}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
        "max_tokens": 60,
    }
    async with serving(real_model) as served:
        steps = record_steps(served.llm)
        reply = await served.client.chat.completions.create(model="tiny", **body)
    assert reply.choices[0].finish_reason == "tool_calls"
    assert reply.usage.completion_tokens >= 3 * len(steps)
