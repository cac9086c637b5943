"""A draft model changes no bit of an answer, has the right KV on every path, and fails no request."""

import json
import logging
import math
from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from asyncllm import AsyncLLM
from asyncllm.engine.scheduling.draft_model_proposer import HitRates
from asyncllm.types.errors import StartupError
from tests.engine.helpers import GREEDY, SEEDED, bits, random_prompt, run, run_all, until_idle
from tests.engine.scheduling.drafting import drafting
from tests.engine.scheduling.test_speculation import PROMPTS, drafts, everything
from tests.tiny_models import write_tiny_llama
from tests.windowed import poison, write_model

LONG_GREEDY, LONG_SEEDED = replace(GREEDY, max_tokens=50), replace(SEEDED, max_tokens=50)


@pytest.fixture
def scored(monkeypatch):
    """For each guess of a draft model that was compared with the real token: whether it was right."""
    hits, score = [], HitRates.score

    def record(self, guesses, tokens):
        hits.extend(guess.token == token for guess, token in zip(guesses, tokens, strict=False))
        score(self, guesses, tokens)

    monkeypatch.setattr(HitRates, "score", record)
    return hits


@pytest.mark.parametrize("params", [LONG_GREEDY, LONG_SEEDED], ids=["greedy", "seeded"])
@pytest.mark.parametrize(
    ("kind", "args"),
    [
        ("llama", {}),
        ("llama", {"num_gpu_blocks_override": 9}),
        ("llama", {"max_num_batched_tokens": 12, "max_model_len": 112}),
        ("gemma3", {"max_num_batched_tokens": 23}),
        ("gemma4", {}),
    ],
    ids=["plain", "preempted", "chunked", "windows", "shared KV"],
)
async def test_a_model_that_drafts_for_itself_is_never_wrong(tiny_model, tmp_path, scored, kind, args, params):
    """So its KV is right and it draws with the target's seed, though it guesses only now and then and is cached."""
    args = args | ({"model": tiny_model} if kind == "llama" else write_model(tmp_path, kind)) | {"quantization": "int8"}
    model = args.pop("model")
    async with AsyncLLM(model, speculation=False, **args) as llm:
        expected = await run_all(llm, PROMPTS, params)
        turns = [one.prompt_token_ids + one.outputs[0].token_ids[:30] for one in expected]
        expected += await run_all(llm, turns, params)
    async with poison(drafting(model, model, share_of_steps=0.15, **args)) as llm:
        results = await run_all(llm, PROMPTS, params) + await run_all(llm, turns, params)
        assert [*map(everything, results)] == [*map(everything, expected)]
        assert len(scored) > 20
        assert all(scored)
        assert llm._core._draft_model._greedy.overall.value >= 0.6 <= llm._core._draft_model._sampled.overall.value
        assert bool(llm._core.scheduler.preemptions) == ("num_gpu_blocks_override" in args)
        await until_idle(llm)
        assert llm._core._draft_model._offers == llm._core._draft_model._on_trial == {}


async def test_a_draft_model_that_is_behind_still_has_its_whole_window(tmp_path, scored):
    """The prompt ends late in a block, so a window from there has left a block that the backlog's first row reads."""
    model = write_model(tmp_path, "gemma3")["model"]
    async with poison(drafting(model, model, quantization="int8", enable_prefix_caching=False)) as llm:
        await run(llm, random_prompt(60), LONG_SEEDED)
        assert len(scored) > 20
        assert all(scored)


async def test_a_draft_model_that_rests_during_a_quote_still_fills_its_blocks(tiny_model, scored):
    async with poison(drafting(tiny_model, tiny_model, quantization="int8", enable_prefix_caching=False)) as llm:
        first, proposer = await run(llm, PROMPTS[1], LONG_SEEDED), llm._core._draft_model
        text = first.prompt_token_ids + first.outputs[0].token_ids
        proposer._quoted = lambda _, one: text[one.start + 1 : one.start + 1 + len(one.tokens)] * (one.start < 40)
        without_quote = len(scored)
        assert bits(await run(llm, PROMPTS[1], LONG_SEEDED)) == bits(first)
        assert all(scored)
        assert 5 < len(scored) - without_quote < without_quote


@pytest.mark.parametrize(
    "params",
    [
        LONG_GREEDY,
        replace(LONG_SEEDED, n=2, prompt_logprobs=1),
        replace(LONG_SEEDED, logit_bias={50: 100}, stop_token_ids=[50], min_tokens=19),
        replace(LONG_SEEDED, repetition_penalty=1.3, frequency_penalty=0.5),
    ],
    ids=["greedy", "two answers", "min_tokens", "penalties"],
)
async def test_the_same_bits_with_a_draft_that_is_sometimes_wrong(tiny_model, scored, params):
    async with AsyncLLM(tiny_model, speculation=False) as llm:
        expected = await run_all(llm, PROMPTS, params)
    async with poison(drafting(tiny_model, tiny_model, config={"quantization": "fp8"})) as llm:
        assert [*map(everything, await run_all(llm, PROMPTS, params))] == [*map(everything, expected)]
        assert drafts(llm)[1] > 10
        await until_idle(llm)


@pytest.mark.parametrize(("target_size", "draft_size"), [(320, 259), (259, 320)])
async def test_vocabularies_may_be_padded_to_different_sizes(tmp_path, scored, target_size, draft_size):
    target = write_tiny_llama(tmp_path / "target", vocab_size=target_size)
    draft = write_tiny_llama(tmp_path / "draft", vocab_size=draft_size, num_hidden_layers=1, num_key_value_heads=1)
    prompts, params = [[target_size - 1] * 20, *PROMPTS], replace(LONG_SEEDED, logit_bias={target_size - 1: 3})
    async with AsyncLLM(target, speculation=False) as llm:
        expected = await run_all(llm, prompts, params)
    async with drafting(target, draft) as llm:
        seen, program = [], llm._core._executor.runner.draft_runner._program
        launch, sampled = program.run, llm._core._executor.runner.draft_runner._buffer.sampled

        def run_and_record(spans):
            seen.extend(token if token >= 0 else int(sampled[~token]) for span in spans for token in span.tokens)
            launch(spans)

        program.run = run_and_record
        assert [*map(everything, await run_all(llm, prompts, params))] == [*map(everything, expected)]
        assert max(seen) == 258
        assert llm._core._draft_model.is_on
        assert scored


async def test_num_speculative_tokens_caps_a_draft(tiny_model):
    async with drafting(tiny_model, tiny_model, config={"num_speculative_tokens": 2}) as llm:
        del llm._core.scheduler._drafter._proposers[0]  # a quote may be longer
        await run(llm, PROMPTS[3], LONG_SEEDED)
        assert llm._core._metrics.longest_draft == 2


@pytest.mark.parametrize("passes", [0, 3], ids=["on the prompt", "while it guesses"])
async def test_a_draft_model_that_fails_is_turned_off_and_fails_no_request(tiny_model, reference, caplog, passes):
    expected = await reference(*PROMPTS, params=LONG_SEEDED)
    async with drafting(tiny_model, tiny_model) as llm:
        program, calls = llm._core._executor.runner.draft_runner._program, []
        launch = program.run

        def fail_in_the_end(spans):
            calls.append(spans)
            if len(calls) > passes:
                raise MemoryError
            launch(spans)

        program.run = fail_in_the_end
        for _ in range(2):
            assert [*map(bits, await run_all(llm, PROMPTS[::-1], LONG_SEEDED))] == expected[::-1]
        assert (len(calls), llm._core._draft_model.is_on) == (passes + 1, False)
    assert [record.levelno for record in caplog.records if "draft model has failed" in record.message] == [
        logging.ERROR
    ]


async def test_a_draft_model_that_makes_nans_only_stops_guessing(tiny_model, reference):
    async with drafting(tiny_model, tiny_model) as llm:
        llm._core._executor.runner.draft_runner._program.run = lambda spans: None
        llm._core._executor.runner.draft_runner._logits.fill_(math.nan)
        assert [bits(await run(llm, PROMPTS[3], LONG_SEEDED))] == await reference(PROMPTS[3], params=LONG_SEEDED)
        assert llm._core._draft_model._sampled.overall.value < 0.1


def refusal(model, draft, **args):
    with pytest.raises(StartupError) as error:
        AsyncLLM(model, speculative_config={"model": str(draft)}, **args)
    assert "\n" not in str(error.value)
    return str(error.value).removeprefix(f"can't use the draft model {draft}: ")


def test_another_tokenizer_is_refused_before_any_weights_are_read(tmp_path, real_model):
    target, draft = write_tiny_llama(tmp_path / "target"), write_tiny_llama(tmp_path / "draft")
    (target / "model.safetensors").write_bytes(b"never read")
    assert refusal(target, real_model).startswith("it has another tokenizer, in which '!' is token")

    saved = json.loads((draft / "tokenizer.json").read_text())
    saved["model"]["vocab"] |= {f"word{index}": 259 + index for index in range(10)}
    (draft / "tokenizer.json").write_text(json.dumps(saved))
    assert refusal(target, draft) == "it has another tokenizer, which shares only 259 of 269 tokens"


async def test_a_tuning_that_has_added_a_special_token_may_draft(tiny_model, tmp_path):
    tokenizer = Tokenizer.from_file(path := str(write_tiny_llama(tmp_path, vocab_size=260) / "tokenizer.json"))
    tokenizer.add_special_tokens(["<think>"])
    tokenizer.save(path)
    async with drafting(tiny_model, tmp_path) as llm:
        assert len((await run(llm, random_prompt(20))).outputs[0].token_ids) == 8


def test_other_draft_models_that_cannot_work_are_refused_by_name(tiny_model, tmp_path):
    def variant(name, **settings):
        folder = write_tiny_llama(tmp_path / name)
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
        return folder

    hybrid = variant(
        "hybrid", model_type="lfm2", architectures=["Lfm2ForCausalLM"], layer_types=["conv", "full_attention"]
    )
    assert refusal(tiny_model, hybrid).startswith("it has recurrent layers")
    assert refusal(hybrid, tiny_model).startswith("the model that it would draft for has recurrent layers")
    gpt2 = write_tiny_llama(tmp_path / "gpt2")
    sizes = {"n_embd": 64, "n_head": 2, "n_layer": 1, "n_positions": 128, "vocab_size": 259}
    (gpt2 / "config.json").write_text(json.dumps({"model_type": "gpt2"} | sizes))
    assert refusal(tiny_model, gpt2) == "it has only 128 positions: lower --max-model-len to that"
    assert "model.layers.2" in refusal(tiny_model, variant("damaged", num_hidden_layers=3))
