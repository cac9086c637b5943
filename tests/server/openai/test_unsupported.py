"""Every field is honoured, refused by name, or can't change the answer."""

import pytest
from openai.types import EmbeddingCreateParams
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParams

from asyncllm.server.openai.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    TokenizeRequest,
)
from asyncllm.types.errors import VLLMValidationError

OF_BILLING = {"metadata", "safety_identifier", "service_tier", "store", "user"}
OF_SPEED = {"prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
OF_A_CHATS_FRAME = {"add_generation_prompt", "continue_final_message", "parallel_tool_calls"}


@pytest.mark.parametrize(
    ("kind", "others", "idle"),
    [
        (ChatRequest, [ChatParams, CompletionRequest], set()),
        (CompletionRequest, [CompletionParams, ChatParams, ChatRequest], OF_A_CHATS_FRAME | {"chat_template_kwargs"}),
        (EmbeddingRequest, [EmbeddingCreateParams], set()),
    ],
)
def test_each_field_of_the_official_client_and_of_the_other_route_is_classed(kind, others, idle):
    names = {name for other in others for name in getattr(other, "__struct_fields__", other.__annotations__)}
    assert names - {*kind.__struct_fields__, *kind.unsupported} - OF_BILLING - OF_SPEED == idle


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (CompletionRequest, "messages", [{"role": "user", "content": "a"}]),
        (CompletionRequest, "tools", [{"type": "function"}]),
        (CompletionRequest, "top_logprobs", 2),
        (CompletionRequest, "reasoning_effort", "low"),
        (ChatRequest, "enable_thinking", False),
        (ChatRequest, "system", "Be brief."),
        (ChatRequest, "instructions", "Be brief."),
        (ChatRequest, "previous_response_id", "resp_1"),
        (ChatRequest, "max_new_tokens", 2),
        (ChatRequest, "prompt", "a"),
        (ChatRequest, "verbosity", "low"),
        (ChatRequest, "structural_tag", "{}"),
        (EmbeddingRequest, "messages", [{"role": "user", "content": "a"}]),
        (EmbeddingRequest, "embed_dtype", "float16"),
        (TokenizeRequest, "truncate_prompt_tokens", 5),
        (TokenizeRequest, "chat_template", "{{ 1 }}"),
        (DetokenizeRequest, "skip_special_tokens", True),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused(kind, name, value):
    with pytest.raises(VLLMValidationError, match=name) as raised:
        kind.check_fields({name: value})
    assert raised.value.parameter == name


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (ChatRequest, {"tools": [{}], "verbosity": "medium", "prompt": None, "dimensions": 2, "other": 1}),
        (CompletionRequest, {"tools": [], "tool_choice": "auto", "top_logprobs": 0}),
        (EmbeddingRequest, {"max_tokens": 1, "best_of": 2, "stream": False}),
        (TokenizeRequest, {"temperature": 1, "best_of": 2, "guided_json": {}, "reasoning_effort": "low"}),
    ],
)
def test_one_that_cannot_is_accepted(kind, body):
    assert kind.check_fields(body) is None


def test_normalize_is_use_activation():
    assert EmbeddingRequest(input="a", normalize=False).pooling_params("embed").use_activation is False


async def test_completions_take_the_newer_name_for_their_length(served):
    body = {"prompt": "a", "ignore_eos": True, "max_completion_tokens": 3}
    for also in ({}, {"max_tokens": 9}):
        assert (await served.http.post("/v1/completions", json=body | also)).json()["usage"]["completion_tokens"] == 3
    refused = await served.http.post("/v1/completions", json=body | {"max_completion_tokens": 0})
    assert refused.json()["error"]["param"] == "max_completion_tokens"


async def test_a_plain_prompt_is_not_counted_without_the_tools_beside_it(served):
    refused = await served.http.post("/tokenize", json={"prompt": "a", "tools": [{"function": {"name": "f"}}]})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "tools")


async def test_min_tokens_is_refused_when_every_token_stops(served):
    body = {"prompt": "a", "min_tokens": 1, "stop_token_ids": [token for token in range(259) if token != 2]}
    refused = await served.http.post("/v1/completions", json=body)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "min_tokens")
    assert (await served.http.post("/v1/completions", json=body | {"ignore_eos": True})).status_code == 200
