import asyncio

import pytest

from tests.engine.test_encode import encode, with_modules
from tests.server.conftest import CONTEXT, serving


async def test_floats_and_base64_equal_the_python_api(served):
    texts = ["tide", "ferry at noon"]
    expected = [(await encode(served.llm, served.llm.tokenizer.encode(text))).outputs.data.tolist() for text in texts]
    for options in ({}, {"encoding_format": "float"}):  # the client asks for base64 unless told otherwise
        response = await served.client.embeddings.create(model="tiny", input=texts, **options)
        assert [(one.index, one.embedding) for one in response.data] == list(enumerate(expected))
        assert response.usage.prompt_tokens == 17


async def test_token_ids_mean_pooling_and_dimensions(served):
    expected = await encode(served.llm, [5, 6, 7], pooling_type="MEAN", dimensions=8)
    options = {"dimensions": 8, "extra_body": {"pooling_type": "MEAN"}}
    (one,) = (await served.client.embeddings.create(model="tiny", input=[5, 6, 7], **options)).data
    assert one.embedding == expected.outputs.data.tolist()


@pytest.mark.parametrize(
    "body",
    [{}, {"input": []}, {"input": ["a", ""]}, {"input": [999]}, {"input": "a", "encoding_format": "hex"}],
    ids=str,
)
async def test_bad_input_is_a_400(served, body):
    assert (await served.http.post("/v1/embeddings", json=body)).status_code == 400
    await served.until_aborted()


async def test_a_disconnect_aborts(served):
    post = asyncio.create_task(served.http.post("/v1/embeddings", json={"input": [[5] * (CONTEXT - 1)]}))
    await served.until(num_requests_running=1)
    post.cancel()
    await served.until_aborted()
    assert await served.metric("generation_tokens_total") == 0


async def test_the_checkpoints_pooling_is_the_default(tmp_path):
    async with serving(with_modules(tmp_path, "mean")) as served:
        expected = await encode(served.llm, [5, 6, 7], pooling_type="MEAN", use_activation=False)
        (one,) = (await served.client.embeddings.create(model="tiny", input=[5, 6, 7])).data
    assert one.embedding == expected.outputs.data.tolist()


@pytest.mark.parametrize("over_http", [True, False])
async def test_an_input_can_be_kept_out_of_every_cache_and_from_reading_them(tiny_model, tmp_path, over_http):
    async def cached(served, **skips):
        if not over_http:
            return (await encode(served.llm, [5] * 300, **skips)).num_cached_tokens
        response = await served.http.post("/v1/embeddings", json={"input": [5] * 300} | skips)
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    async with serving(tiny_model, kv_store=tmp_path.as_uri()) as served:
        assert [await cached(served, skip_writing_prefix_cache=True) for _ in range(2)] == [0, 0]
    assert not list(tmp_path.rglob("*.chunk"))
    async with serving(tiny_model, kv_store=tmp_path.as_uri()) as served:
        assert [await cached(served), await cached(served)] == [0, 288]
        assert await cached(served, skip_reading_prefix_cache=True) == 0
    assert list(tmp_path.rglob("*.chunk"))
