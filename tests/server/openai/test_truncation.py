"""`truncate_prompt_tokens`. The tiny model has a token for each byte."""

import pytest

from tests.server.conftest import serving

CONTEXT = 64
TEXT = "".join(map(str, range(100)))
CHAT = {"messages": [{"role": "user", "content": TEXT}]}


@pytest.fixture
async def post(long_tiny_model):
    async with serving(long_tiny_model, max_model_len=CONTEXT) as served:

        async def post(route, **body):
            return (await served.http.post(route, json=body)).raise_for_status().json()

        yield post


async def test_a_completion_keeps_the_end_unless_told_otherwise(post):
    ids = (await post("/tokenize", prompt=TEXT))["tokens"]
    for prompt in (TEXT, ids):
        for fields, kept in [
            ({"truncate_prompt_tokens": 5}, TEXT[-5:]),
            ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, TEXT[:5]),
            ({"truncate_prompt_tokens": -1}, TEXT[-CONTEXT + 1 :]),
        ]:
            answer = await post("/v1/completions", prompt=prompt, echo=True, max_tokens=0, **fields)
            assert (answer["choices"][0]["text"], answer["usage"]["prompt_tokens"]) == (kept, len(kept))
    usage = (await post("/v1/completions", prompt=TEXT, truncate_prompt_tokens=-1, ignore_eos=True))["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (CONTEXT - 16, 16)


async def test_a_chat_leaves_room_for_its_answer(post):
    ids = (await post("/tokenize", **CHAT))["tokens"]
    fields = {"truncate_prompt_tokens": -1, "max_completion_tokens": 4, "return_token_ids": True}
    assert (await post("/v1/chat/completions", **CHAT, **fields))["prompt_token_ids"] == ids[-CONTEXT + 4 :]


async def test_an_embedding_keeps_the_start(post):
    cut = await post("/v1/embeddings", input=TEXT, truncate_prompt_tokens=5)
    assert cut["data"] == (await post("/v1/embeddings", input=TEXT[:5]))["data"]


async def test_a_chat_far_longer_than_the_context_can_be_counted(post):
    short, long = [await post("/tokenize", messages=[{"role": "user", "content": "a" * n}]) for n in (1, 200_001)]
    assert len(long["tokens"]) == long["count"] == short["count"] + 200_000
