import math
import threading

import numpy as np
import pytest

from asyncllm.chat.encoder import ChatEncoder
from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.engine.requests import input_checker
from asyncllm.engine.requests.input_checker import InputChecker
from asyncllm.text.prompt_encoder import PromptEncoder
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import SamplingParams

VOCAB = 49152
BAD_VALUES = {
    "n": [0, 16385, 1.0, True, None],
    "temperature": [-0.1, 2.1, math.nan, "1", 10**400],
    "top_p": [0, 1.1, math.nan],
    "top_k": [-2, 1.5, 2**31],
    "min_p": [-0.1, 1.1],
    "presence_penalty": [2.1],
    "frequency_penalty": [-2.1],
    "repetition_penalty": [0, math.inf, 1e-60],
    "seed": [2**64, -(2**63) - 1, 0.5],
    "logit_bias": [[1], {"1": 1}, {-1: 1}, {VOCAB: 1}, {1: math.nan}, {1: "1"}],
    "allowed_token_ids": [[], [-1], [VOCAB], 3],
    "bad_words": ["a", [""], [" "], [1], ["a"] * 1025, ["a" * 257]],
    "structured_outputs": [{"regex": "a"}],
    "extra_args": [{"a": 1}, 0],
    "spaces_between_special_tokens": [None],
    "max_tokens": [0, "4"],
    "min_tokens": [-1, 17],
    "stop": ["", ["a", ""], [1], 1],
    "stop_token_ids": [[-1], [VOCAB], [True], "1"],
    "logprobs": [-2, -1, 21, True],
    "prompt_logprobs": [-2, 21],
    "ignore_eos": ["no"],
    "output_kind": [1],
}


def checker_for(tokenizer, max_model_len):
    return InputChecker(PromptEncoder(tokenizer, max_model_len), VOCAB, max_logprobs=20)


async def chat_ids(checker, messages, **options):
    return await ChatEncoder(checker.encoder, ChatFormat(checker.encoder.tokenizer)).encode(messages, **options)


@pytest.fixture
def checker(byte_level):
    return checker_for(byte_level, 100)


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_parameter_is_named_even_when_set_afterwards(checker, name):
    for value in BAD_VALUES[name]:
        params = SamplingParams()
        setattr(params, name, value)
        with pytest.raises(VLLMValidationError, match=f"^{name} must be") as raised:
            checker.params(params, 1)
        assert raised.value.parameter == name


@pytest.mark.parametrize("fields", [{"temperature": 0, "n": 2}, {"stop": "a", "detokenize": False}])
def test_fields_that_contradict_each_other_are_refused(fields):
    with pytest.raises(VLLMValidationError):
        SamplingParams(**fields)


def test_values_are_normalized():
    greedy = SamplingParams(temperature=0, top_p=0.5, top_k=3, min_p=0.5, stop="a", logit_bias={np.int64(1): -math.inf})
    assert (greedy.top_p, greedy.top_k, greedy.min_p, greedy.stop, greedy.logit_bias) == (1, 0, 0, ["a"], {1: -100})
    assert SamplingParams(allowed_token_ids=[5, 3] * 1000).allowed_token_ids == [5, 3]
    assert SamplingParams(temperature=1e-9).temperature == 0.01
    seeds = [SamplingParams(seed=seed).clone().seed for seed in (0, -1, -2, 2**63, 2**64 - 1)]
    assert seeds == [0, None, 2**64 - 2, 2**63, 2**64 - 1]


def test_a_request_gets_its_own_copy_cut_to_the_context(checker):
    mine = SamplingParams(max_tokens=500, stop_token_ids=[1])
    copy = checker.params(mine, 90)
    mine.stop_token_ids.append(2)
    assert (mine.max_tokens, copy.max_tokens, copy.stop_token_ids) == (500, 10, [1])
    assert checker.params(SamplingParams(max_tokens=None), 30).max_tokens == 70
    with pytest.raises(VLLMValidationError, match="min_tokens must be at most 10"):
        checker.params(SamplingParams(min_tokens=11), 90)


async def test_every_form_of_prompt_gives_the_same_ids(checker, byte_level):
    ids = byte_level.encode("Hello there")
    for prompt in ("Hello there", {"prompt": "Hello there"}, ids, {"prompt_token_ids": np.array(ids)}):
        checked = (await checker.prompt(prompt)).token_ids
        assert checked == ids
        assert checked is not ids
        assert type(checked[0]) is int
    assert len((await checker.prompt([5] * 99)).token_ids) == 99
    assert len((await checker.prompt("a b " * 9000, {"truncation": True, "max_length": 7})).token_ids) == 7


@pytest.mark.parametrize(
    ("prompt", "error"),
    [
        ("", "empty"),
        ([], "empty"),
        ([-1], "-1"),
        ([VOCAB], "0 to 49151, got 49152"),
        ([1.0], "token ids"),
        ([5] * 100, "100 tokens.* 100 tokens"),
        ("word " * 1000, "1001 tokens"),
        ("word " * 30_000, "150000 characters"),
        ("\ud800", "surrogate"),
        (None, "a string"),
        ({}, "a string"),
        ({"prompt": "a", "cache_salt": ""}, "cache_salt"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, "multi_modal_data"),
    ],
    ids=lambda value: ascii(value)[:20],
)
async def test_a_bad_prompt_is_refused_with_the_numbers(checker, prompt, error):
    with pytest.raises(VLLMValidationError, match=error):
        await checker.prompt(prompt)


async def test_most_of_a_text_that_cannot_fit_is_never_tokenized(byte_level, monkeypatch):
    checker, read, encode = checker_for(byte_level, 20_000), [], byte_level._pieces._piece
    monkeypatch.setattr(byte_level._pieces, "_piece", lambda *given: read.append(given[-1]) or encode(*given))
    with pytest.raises(VLLMValidationError, match="1000000 characters"):
        await checker.prompt("word " * 200_000)
    assert 0 < sum(read) < 200_000


async def test_a_text_of_long_tokens_that_just_fits_is_taken(byte_level):
    text = " internationally" * 20_000
    ids = byte_level.encode(text + ".")
    assert (await checker_for(byte_level, len(ids) + 2).prompt("." + text)).token_ids[1:] == ids[:-1]


async def test_a_bad_tokenizer_option_is_named(checker):
    with pytest.raises(VLLMValidationError, match=r"^add_special_tokens must be"):
        await checker.prompt("a", {"add_special_tokens": "no"})
    with pytest.raises(VLLMValidationError, match=r"^add_special_tokens must be"):
        await chat_ids(checker, [{"role": "user", "content": "a"}], add_special_tokens="no")


def test_options_that_change_nothing_are_taken(checker):
    params = SamplingParams(extra_args={}, spaces_between_special_tokens=False)
    assert checker.params(params, 1).bad_words == []


@pytest.mark.parametrize("prompt", ["é b " * 20_000, [5] * 20_000], ids=["text", "ids"])
async def test_a_long_prompt_is_not_read_on_the_loop(byte_level, monkeypatch, prompt):
    threads = []

    def spy(check):
        return lambda *args: (threads.append(threading.current_thread()), check(*args))[1]

    for name in ("check_text", "check_token_ids"):
        monkeypatch.setattr(input_checker, name, spy(getattr(input_checker, name)))
    await checker_for(byte_level, 10**6).prompt(prompt)
    assert threads
    assert threading.current_thread() not in threads


async def test_a_chat_is_truncated_if_asked_and_never_a_tensor(checker, byte_level):
    chat = [{"role": "user", "content": "Hello there"}]
    whole = byte_level.apply_chat_template(chat)
    assert byte_level.apply_chat_template(chat, max_length=5) == whole
    assert byte_level.apply_chat_template(chat, truncation=True, max_length=5) == whole[:5]
    assert await chat_ids(checker, chat, truncation=True, max_length=5) == whole[:5]
    for options in ({"return_tensors": "pt"}, {"padding": "max_length"}, {"truncation": True}):
        with pytest.raises(VLLMValidationError, match=next(iter(options))):
            byte_level.apply_chat_template(chat, **options)
        with pytest.raises(VLLMValidationError, match=next(iter(options))):
            await chat_ids(checker, chat, **options)
