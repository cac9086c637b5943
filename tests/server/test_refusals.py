import asyncio
import json
import random

import openai
import pytest

from asyncllm.server.http.body import MAX_BODY_BYTES
from asyncllm.server.openai.requests import ChatRequest, CompletionRequest
from tests.server.conftest import CONTEXT, ENDLESS, strict_json

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
}
BAD_ON_BOTH = [
    ("temperature", "hot"),
    ("temperature", 3),
    ("max_tokens", 0),
    ("n", 1025),
    ("seed", 2**64),
    ("logit_bias", {"259": 1}),
    ("logit_bias", {"x": 1}),
    ("stop_token_ids", [-1]),
    ("stop_token_ids", [1] * 1025),
    ("stop", ["a"] * 65),
    ("stop", "a" * 1025),
    ("cache_salt", ""),
    ("prompt_logprobs", 1),
    ("logit_bias", dict.fromkeys(range(4097), 1)),
    ("allowed_token_ids", [1] * 65537),
    ("bad_words", ["a"] * 1025),
    ("cache_salt", "a" * 1025),
    ("request_id", "a" * 257),
    ("response_format", {"type": "xml"}),
    ("guided_json", {}),
    ("best_of", 2),
    ("logprob_token_ids", [1]),
    ("truncate_prompt_tokens", 0),
    ("truncation_side", "middle"),
    ("chat_template", "{{ 1 }}"),
]
BAD = {
    COMPLETIONS: [
        *BAD_ON_BOTH,
        *[
            ("prompt", bad)
            for bad in (None, "", [], [[]], [259], [-1], ["a", 1], [1, "a"], [1] * CONTEXT, ["a"] * 1025)
        ],
        ("logprobs", 21),
        ("messages", GOOD[CHAT]["messages"]),
    ],
    CHAT: [
        *BAD_ON_BOTH,
        ("messages", []),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
        ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
        ("messages", [{"role": "user"}] * 16385),
        ("messages", [{"role": "user", "content": "a" * CONTEXT}]),
        ("max_completion_tokens", 0),
        ("tool_choice", "required"),
        ("return_tokens_as_token_ids", True),
        ("echo", True),
        ("prompt", "a"),
    ],
}


@pytest.mark.parametrize("route", GOOD)
async def test_a_bad_field_is_a_400_that_names_it_while_a_stream_goes_on(served, route):
    async with served.http.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}):
        for name, value in BAD[route]:
            response = await served.http.post(route, json=GOOD[route] | {"stream": True, name: value})
            assert response.status_code == 400, name
            error = response.json()["error"]
            assert (error["param"], error["code"], error["type"]) == (name, 400, "BadRequestError")
            assert name in error["message"]
        await served.until(num_requests_running=1, num_requests_waiting=0)


@pytest.mark.parametrize(
    ("route", "body", "field", "words"),
    [
        (
            CHAT,
            GOOD[CHAT] | {"logprobs": True, "top_logprobs": 21},
            "top_logprobs",
            "top_logprobs must be from 0 to 20",
        ),
        (CHAT, GOOD[CHAT] | {"top_logprobs": 1}, "logprobs", "logprobs must be true"),
        (CHAT, GOOD[CHAT] | {"guided_regex": "a"}, "guided_regex", "use structured_outputs.regex"),
        ("/v1/embeddings", {"input": [999]}, "input", "input must be made of token ids"),
        ("/tokenize", {}, "prompt", "either prompt or messages"),
        ("/tokenize", GOOD[CHAT] | {"prompt": "a"}, "prompt", "either prompt or messages"),
        ("/tokenize", {"messages": []}, "messages", "at least one message"),
        ("/detokenize", {"tokens": [-1]}, "tokens", "tokens must be made of token ids"),
        ("/detokenize", {"tokens": [2**32]}, "tokens", "tokens must be made of token ids"),
    ],
)
async def test_an_error_speaks_of_the_requests_own_fields(served, route, body, field, words):
    error = (await served.http.post(route, json=body)).json()["error"]
    assert (error["code"], error["param"]) == (400, field)
    assert words in error["message"]


async def test_one_bad_prompt_ends_the_good_ones_beside_it(served):
    response = await served.http.post(COMPLETIONS, json=ENDLESS | {"prompt": ["good", ""]})
    assert response.status_code == 400
    await served.until_aborted()


async def test_a_number_may_be_spelled_as_vllm_allows(served):
    body = {"prompt": "a", "max_tokens": "2", "top_k": 20.0, "ignore_eos": 1}
    assert (await served.http.post(COMPLETIONS, json=body)).json()["usage"]["completion_tokens"] == 2
    for name, value in (("top_k", 2.5), ("temperature", "nan"), ("n", "0")):
        assert (await served.http.post(COMPLETIONS, json=body | {name: value})).json()["error"]["param"] == name


async def test_fields_that_ask_for_nothing_are_accepted(served):
    idle = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "n": None, "user": "me"}
    assert (await served.http.post(CHAT, json=GOOD[CHAT] | idle)).status_code == 200


@pytest.mark.parametrize(("route", "kind"), [(COMPLETIONS, CompletionRequest), (CHAT, ChatRequest)])
async def test_no_body_gives_a_500(served, route, kind):
    for content in [b"", b"[]", b"{", b'{"a": "\xff"}', b'{"a": "\\ud800"}', b'{"a": NaN}', b'{"a":' + b"[" * 100_000]:
        assert (await served.http.post(route, content=content)).status_code == 400, content[:20]
    odd = [None, True, 0, -1, 2, 2**31, 10**30, 1e308, "", "\0é", [], [None], [[1]], {}, {"1": 1}, [{"role": 1}]]
    rng = random.Random(0)
    names = [name for name in kind.__struct_fields__ if not name.startswith("max_")]
    for _ in range(300):
        body = GOOD[route] | {name: rng.choice(odd) for name in rng.sample(names, rng.randint(1, 2))}
        response = await served.http.post(route, json=body)
        assert response.status_code in (200, 400, 404), body
        assert '"error"' not in response.text or response.status_code != 200, body


async def test_a_large_body_is_refused_by_its_size_or_its_length(served):
    response = await served.http.post(COMPLETIONS, content=b" " * (MAX_BODY_BYTES + 1))
    assert (response.status_code, strict_json(response.text)["error"]["code"]) == (413, 413)
    text = "word " * 1_000_000
    for route, body in ((COMPLETIONS, {"prompt": text}), (CHAT, {"messages": [{"role": "user", "content": text}]})):
        response = await served.http.post(route, content=json.dumps(body))
        assert response.status_code == 400
        assert f"characters, but this model's maximum context length is {CONTEXT}" in response.text


async def test_only_the_served_names_exist(served):
    cards = (await served.client.models.list()).data
    assert [(card.id, card.max_model_len, card.parent) for card in cards] == [
        ("tiny", CONTEXT, None),
        ("alias", CONTEXT, None),
    ]
    assert (await served.client.completions.create(model="alias", prompt="a", max_tokens=1)).model == "alias"
    with pytest.raises(openai.NotFoundError, match="other"):
        await served.client.completions.create(model="other", prompt="a")
    assert (await served.http.get("/v1/nothing")).json()["error"]["type"] == "NotFoundError"
    assert (await served.http.get(CHAT)).json()["error"]["code"] == 405


@pytest.mark.parametrize(("route", "field"), [(COMPLETIONS, "prompt"), ("/v1/embeddings", "input")])
async def test_the_loop_turns_while_many_short_prompts_are_tokenized(served, monkeypatch, route, field):
    encode, waiting, queued = served.llm.tokenizer.encode, [], []

    def noted(*args, **options):
        waiting.append(None)
        queued.append(len(waiting))
        asyncio.get_running_loop().call_soon(waiting.clear)
        return encode(*args, **options)

    monkeypatch.setattr(served.llm.tokenizer, "encode", noted)
    assert (await served.http.post(route, json={field: ["a"] * 200, "max_tokens": 1})).status_code == 200
    assert len(queued) == 200
    assert max(queued) < 50
