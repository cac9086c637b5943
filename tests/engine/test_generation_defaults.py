"""`generation_config` and `override_generation_config`."""

import json

import pytest
from tokenizers import Tokenizer

from asyncllm import AsyncEngineArgs, AsyncLLM, StartupError
from tests.server.conftest import serving
from tests.tiny_models import write_tiny_llama


@pytest.fixture
def model(tmp_path):
    folder = write_tiny_llama(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 7, "max_new_tokens": 2}')
    return folder


async def lengths(served, *asked):
    bodies = [{"prompt": "a", "max_tokens": count, "ignore_eos": True} for count in asked]
    return [
        (await served.http.post("/v1/completions", json=one)).json()["usage"]["completion_tokens"] for one in bodies
    ]


async def test_overrides_win_over_the_models_defaults_and_a_request_over_both(model):
    overrides = '{"temperature": 0, "top_k": null, "presence_penalty": 0.5}'
    async with serving(model, override_generation_config=overrides) as served:
        assert served.llm.generation_defaults == {"temperature": 0, "presence_penalty": 0.5, "max_tokens": 2}
        assert await lengths(served, None, 5) == [2, 5]


async def test_a_length_that_the_operator_sets_is_a_limit(model):
    async with serving(model, generation_config="vllm", override_generation_config={"max_new_tokens": 3}) as served:
        assert served.llm.generation_defaults == {"max_tokens": 3}
        assert await lengths(served, None, 1, 5) == [3, 1, 3]
        refused = await served.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 9, "min_tokens": 4})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "min_tokens")


async def test_a_folder_takes_the_place_of_the_models_file(model, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_p": 0.25, "max_new_tokens": 4, "eos_token_id": 77}')
    async with serving(model, generation_config=tmp_path) as served:
        assert served.llm.generation_defaults == {"top_p": 0.25, "max_tokens": 4}
        assert await lengths(served, 9) == [4]
        ended = await served.http.post("/v1/completions", json={"prompt": "a", "allowed_token_ids": [77]})
        assert ended.json()["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize(("source", "text"), [("auto", "bbb"), ("vllm", "aaa")])
async def test_the_models_suppressed_tokens_are_never_sampled(model, source, text):
    a, b = Tokenizer.from_file(str(model / "tokenizer.json")).encode("ab", add_special_tokens=False).ids
    (model / "generation_config.json").write_text(json.dumps({"suppress_tokens": [a, 10**6]}))
    body = {"prompt": "a", "max_tokens": 3, "min_tokens": 1, "logit_bias": {a: 100, b: 50}}
    async with serving(model, generation_config=source) as served:
        assert (await served.http.post("/v1/completions", json=body)).json()["choices"][0]["text"] == text


def test_suppressed_tokens_that_are_no_ids_are_refused(model):
    (model / "generation_config.json").write_text('{"suppress_tokens": ["<image>"]}')
    with pytest.raises(StartupError, match="suppress_tokens must be token ids"):
        AsyncLLM(str(model))


def test_an_override_mends_a_default_that_no_request_could_use(model):
    (model / "generation_config.json").write_text('{"temperature": 3}')
    llm = AsyncLLM(str(model), override_generation_config={"do_sample": False})
    llm.shutdown()
    assert llm.generation_defaults == {"temperature": 0}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (json.dumps({"num_beams": 4}), "can't set 'num_beams', only temperature"),
        ({"temperature": -1}, "override_generation_config: temperature"),
        ("{temperature: 0}", "must be a JSON object"),
        ("[]", "must be a JSON object"),
    ],
)
def test_a_bad_override_is_named_before_the_model_is_read(overrides, cause):
    with pytest.raises(StartupError, match=cause):
        AsyncEngineArgs("mine", override_generation_config=overrides).check()
