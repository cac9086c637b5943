"""The tiny model's tokens are random, so only the guide can make them match."""

import asyncio
import calendar
import datetime
import itertools
import json
import re
import subprocess
import sys

import jsonschema
import numpy as np
import pytest
import torch

from asyncllm import AsyncLLM, EngineGenerateError, SamplingParams, StructuredOutputsParams, VLLMValidationError
from asyncllm.structured.bad_words import bitmask
from asyncllm.structured.json_schema import tighten_schema
from asyncllm.structured.lark import as_rule
from asyncllm.worker import logits_processors
from tests.engine.helpers import GREEDY, bits, metric, random_prompt, run
from tests.structured.conftest import answers, held_to
from tests.text.conftest import write_sentencepiece_tokenizer
from tests.tiny_models import write_tiny_llama

EOS = 2
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
CLOSED = {"json": FLAG, "disable_additional_properties": True}
CASES = {
    "regex": ({"regex": r"^\d{2}/[a-cé😀]{1,3}\n$"}, r"[0-9]{2}/[a-cé😀]{1,3}\n"),
    "empty": ({"regex": ""}, ""),
    "choice": ({"choice": ["a", "ab", "", '"/.\\\x7f', "青"]}, r'a|ab||"/\.\\\x7f|青'),
    "many choices": ({"choice": [f"n{i}" for i in range(5000)]}, r"n\d{1,4}"),
    "lark": ({"grammar": '?start: "(" N ("+" N)? ")"\nN: /[0-9]/'}, r"\(\d(\+\d)?\)"),
    "gbnf": ({"grammar": 'root ::= key "=" [x-z] # why\nkey ::= "b"'}, "b=[x-z]"),
    "json in lark": ({"grammar": 'start: "<" %json {"type": "boolean"} <|im_start|> ">"'}, r"<(true|false)\s*>"),
    "without a word": (
        {"grammar": "start: TEXT\nTEXT: /[ab]{4}/ & ~/(?s:.*)ab(?s:.*)/"},
        "b*a*",
    ),
    "token by id": ({"grammar": "start: <[67]> <[68-69]>"}, "a[bc]"),
    "compact json": (CLOSED | {"disable_any_whitespace": True}, r'\{"on":(true|false)\}'),
    "own whitespace": (CLOSED | {"whitespace_pattern": "\t"}, r'\{\t?"on"\t?:\t?(true|false)\t?\}'),
    "any whitespace": (
        CLOSED | {"whitespace_pattern": r"[\s]"},
        r'\{W"on"W:W(true|false)W\}'.replace("W", "[ \t\n\r]?"),
    ),
    "recursive": ({"json": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}}, r"(\[ ?)+( ?\])+"),
    "schema as text": ({"json": '{"enum": [1, "é"]}'}, '1|"é"'),
}


@pytest.mark.parametrize("name", CASES)
async def test_every_answer_matches_alone_and_inside_a_grammar(llm, name):
    constraint, pattern = CASES[name]
    inside = {"grammar": f"start: /[xy]{{2}}/ <|im_start|> {as_rule(StructuredOutputsParams(**constraint))}"}
    for one, prefix in ((constraint, ""), (inside, "[xy]{2}")):
        for answer in await answers(llm, one, n=8):
            assert re.fullmatch(f"{prefix}({pattern})", answer.text)
            assert (answer.finish_reason, answer.token_ids[-1]) == ("stop", EOS)


async def test_a_model_that_loves_whitespace_still_finishes(llm):
    love = {llm.tokenizer.encode(space)[0]: 100 for space in " \n\t"}
    for answer in await answers(llm, CLOSED, logit_bias=love, n=4):
        assert re.fullmatch(r'\{ "on" : (true|false) \}', answer.text)


async def test_stop_tokens_wait_until_the_text_is_whole(llm):
    (stop,) = llm.tokenizer.encode("b")
    (answer,) = await answers(llm, {"regex": "[ab]{3}c*"}, stop_token_ids=[stop], logit_bias={stop: 100})
    assert (answer.text, answer.stop_reason) == ("aaa", stop)


async def test_a_grammar_may_name_the_token_that_ends_it(llm):
    (answer,) = await answers(llm, {"grammar": 'start: "a" <|im_end|>'})
    assert (answer.text, answer.finish_reason) == ("a", "stop")


async def test_a_stop_token_in_the_middle_of_a_grammar_does_not_end_it(llm):
    (answer,) = await answers(llm, {"grammar": 'start: "a" (<|im_end|> | "-") "b"'}, logit_bias={EOS: 100})
    assert answer.text == "a-b"


@pytest.mark.parametrize(
    "bounds",
    [
        {"exclusiveMinimum": 0, "maximum": 0.5},
        {"exclusiveMinimum": 1, "exclusiveMaximum": 1.5},
        {"minimum": -0.5, "exclusiveMaximum": 0},
        {"minimum": -(2**63), "maximum": 2**63 - 1},
        {"exclusiveMinimum": 5, "maximum": 3.4e38},
    ],
)
async def test_numbers_stay_within_their_bounds(llm, bounds):
    schema = {"anyOf": [{"type": "number"} | bounds]}
    for answer in await answers(llm, {"json": schema}, n=8, logit_bias={EOS: 100}):
        jsonschema.validate(json.loads(answer.text), schema)


@pytest.mark.parametrize("form", ["date", "time", "date-time"])
async def test_dates_and_times_exist(llm, form):
    read = datetime.time.fromisoformat if form == "time" else datetime.datetime.fromisoformat
    for loved in ("0", "6", "92", ""):
        biases = {token: 100 - 20 * rank for rank, token in enumerate(llm.tokenizer.encode(f"Z{loved}"))}
        for answer in await answers(llm, {"json": {"type": "string", "format": form}}, n=2, logit_bias=biases):
            read(json.loads(answer.text))


DATE = {"type": "string", "format": "date"}


@pytest.mark.parametrize(
    ("schema", "ending"),
    [
        (DATE | {"pattern": "-02-29$"}, "-02-29"),
        (DATE | {"pattern": "-02-", "allOf": [{"pattern": "29$"}]}, "-02-29"),
        ({"$ref": "#/components/a%20b/0", "components": {"a b": [DATE]}}, ""),
    ],
    ids=["pattern", "patterns", "components"],
)
async def test_a_date_exists_beside_a_pattern_and_wherever_a_ref_finds_it(llm, schema, ending):
    for biases in ({}, {llm.tokenizer.encode("0")[0]: 100}):
        for answer in await answers(llm, {"json": schema}, n=4, logit_bias=biases):
            assert datetime.date.fromisoformat(json.loads(answer.text)).isoformat().endswith(ending)


def test_the_days_of_a_date_are_the_calendars():
    tighten_schema(schema := {"format": "date"}, "json")
    for year, month, day in itertools.product([4, 1900, 1996, 2000, 2023, 2024], range(14), range(33)):
        exists = 1 <= month <= 12 and 1 <= day <= calendar.monthrange(year, month)[1]
        assert bool(re.match(schema["pattern"], f"{year:04}-{month:02}-{day:02}")) == exists


async def test_a_stop_string_cuts_the_text(llm):
    (answer,) = await answers(llm, {"regex": "abcd"}, stop="c")
    assert (answer.text, answer.stop_reason) == ("ab", "c")


async def test_ignore_eos_pads_a_whole_text(llm):
    (answer,) = await answers(llm, {"regex": "ab+"}, ignore_eos=True, max_tokens=6, logit_bias={EOS: 100})
    assert (answer.text, answer.token_ids[2:], answer.finish_reason) == ("ab", [EOS] * 4, "length")


async def test_min_tokens_holds_while_the_text_can_go_on(llm):
    for regex, text in (("a+", "aaaaa"), ("a{1,3}", "aaa")):
        (answer,) = await answers(llm, {"regex": regex}, min_tokens=5, logit_bias={EOS: 100})
        assert (answer.text, answer.finish_reason) == (text, "stop")


async def test_each_of_several_eos_tokens_ends_it(tmp_path):
    async with AsyncLLM(str(write_tiny_llama(tmp_path, eos_token_id=[0, 2]))) as llm:
        for eos in (0, 2):
            (answer,) = await answers(llm, {"regex": "ab"}, logit_bias={eos: 100})
            assert (answer.text, answer.token_ids[-1]) == ("ab", eos)


async def test_a_model_without_eos_needs_a_stop_token(tmp_path):
    (write_tiny_llama(tmp_path, eos_token_id=None) / "tokenizer_config.json").write_text("{}")
    async with AsyncLLM(str(tmp_path)) as llm:
        with pytest.raises(VLLMValidationError, match="needs stop_token_ids"):
            await answers(llm, {"regex": "ab"})
        assert (await answers(llm, {"regex": "ab"}, stop_token_ids=[0]))[0].text == "ab"


@pytest.mark.parametrize("vocab_size", [128, 130, 320])
async def test_the_model_may_have_more_or_fewer_tokens_than_its_tokenizer(tmp_path, vocab_size):
    async with AsyncLLM(str(write_tiny_llama(tmp_path, vocab_size=vocab_size))) as llm:
        padding = dict.fromkeys(range(259, vocab_size), 100)
        for answer in await answers(llm, {"regex": "[!-~]{5}"}, n=4, logit_bias=padding):
            assert (len(answer.text), len(answer.token_ids)) == (5, 6)


async def test_sentencepiece_spaces_and_fallback_bytes_count_as_they_are_read(tmp_path):
    write_sentencepiece_tokenizer(write_tiny_llama(tmp_path, vocab_size=268))
    async with AsyncLLM(str(tmp_path)) as llm:
        loved = dict.fromkeys(llm.tokenizer.convert_tokens_to_ids(["▁a", "<0xFF>"]), 100)
        for text in ("ab a", " ab", "é😀"):
            grammar = {"grammar": f'start: "{text}" <s>'}
            assert {answer.text for answer in await answers(llm, grammar, n=4, logit_bias=loved)} == {text}


async def test_logprobs_are_the_models_own(llm):
    free = (await run(llm, "Go:", SamplingParams(max_tokens=1, logprobs=3, temperature=0))).outputs[0]
    (held,) = await answers(llm, {"regex": "q"}, logprobs=3)
    assert free.logprobs[0].items() < held.logprobs[0].items()


async def test_the_same_bits_alone_in_a_batch_and_preempted(llm, tiny_model):
    held = [held_to({"regex": "([a-m][0-9][N-Z]){20}"}, seed=seed, logprobs=2, n=2) for seed in range(4)]
    requests = [(random_prompt(20, seed), params) for seed, params in enumerate([*held, GREEDY])]
    alone = [bits(await run(llm, *request)) for request in requests]
    async with AsyncLLM(tiny_model, num_gpu_blocks_override=12, max_num_batched_tokens=16) as small:
        together = await asyncio.gather(*(run(small, *request) for request in requests))
        assert metric(small, "vllm:num_preemptions_total") > 0
    assert list(map(bits, together)) == alone


async def test_a_grammar_that_fails_midway_fails_only_its_request(llm):
    too_ambiguous = held_to({"regex": "xyz" + "a?" * 2000})
    sound = held_to({"regex": "[ab]{50}"})
    failed, other = await asyncio.gather(
        *(run(llm, "Go:", one) for one in (too_ambiguous, sound)), return_exceptions=True
    )
    assert isinstance(failed, EngineGenerateError)
    assert "the grammar failed" in str(failed)
    assert len(other.outputs[0].text) == 50


async def test_bad_words_ban_a_words_last_token_also_inside_a_grammar(llm):
    allowed = llm.tokenizer.encode("abc")
    free = SamplingParams(allowed_token_ids=allowed, max_tokens=60, seed=1, n=4, bad_words=["aab", "c"])
    held = held_to({"regex": "[abc]{60}"}, n=4, bad_words=["aab", "c"])
    for params in (free, held):
        text = "/".join(answer.text for answer in (await run(llm, "aa", params)).outputs)
        assert ("aab" in text, "c" in text, "bab" in text) == (False, False, True)


async def test_a_bad_word_is_banned_without_the_space_that_its_tokenizer_adds(tmp_path):
    write_sentencepiece_tokenizer(write_tiny_llama(tmp_path, vocab_size=268))
    async with AsyncLLM(str(tmp_path)) as llm:
        *banned, other = llm.tokenizer.convert_tokens_to_ids(["a", "▁a", "c"])
        params = SamplingParams(bad_words=["a"], logit_bias=dict.fromkeys(banned, 100) | {other: 50}, max_tokens=4)
        assert (await run(llm, "b", params)).outputs[0].token_ids == [other] * 4


async def test_the_bits_past_the_vocabulary_are_not_taken_for_tokens(tmp_path):
    """With all else banned, a stop token ends the answer short of `min_tokens`."""
    async with AsyncLLM(str(write_tiny_llama(tmp_path, vocab_size=130))) as llm:
        params = SamplingParams(bad_words=["a"], stop_token_ids=[i for i in range(130) if i != 67], min_tokens=3)
        (answer,) = (await run(llm, [5], params)).outputs
        assert (len(answer.token_ids), answer.finish_reason) == (1, "stop")


def test_masks_are_applied_alike_in_numpy_and_in_torch():
    rng, size = np.random.default_rng(0), 77
    kept = {row: np.flatnonzero(rng.random(size) < 0.5) for row in range(1, 80, 2)}
    logits = torch.from_numpy(rng.standard_normal((80, size), np.float32))
    expected = logits.clone()
    for row, tokens in kept.items():
        expected[row, np.setdiff1d(np.arange(size), tokens)] = -torch.inf
    for apply in (logits_processors._apply_masks, logits_processors._apply_masks_in_torch):
        edited = logits.clone()
        apply(edited, {row: bitmask(tokens, size) for row, tokens in kept.items()}, torch.tensor)
        assert torch.equal(edited, expected)


def test_llguidance_is_not_imported_without_a_grammar():
    code = "import sys, asyncllm.structured.guides; sys.exit('llguidance' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
