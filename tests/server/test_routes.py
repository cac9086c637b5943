"""The official client, sync and async, on every route; and every answer against our OpenAPI."""

import asyncio
import importlib.metadata
import inspect
import json

import jsonschema
import openai
import pytest

from tests.adapters import write_adapter
from tests.server.conftest import CONTEXT, serving

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 6}


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's opinion of /v1/completions
@pytest.mark.parametrize("kind", [openai.OpenAI, openai.AsyncOpenAI])
async def test_the_official_client_on_every_route(long_tiny_model, tmp_path, kind):
    adapter = write_adapter(tmp_path, long_tiny_model)
    options = {"api_keys": ["key"], "allow_lora_updates": True}
    async with serving(long_tiny_model, options, enable_lora=True) as served:
        client = kind(base_url=served.client.base_url, api_key="key", max_retries=0)
        root, visited = str(served.http.base_url).rstrip("/"), set()

        async def call(method, *arguments, **fields):
            result = await asyncio.to_thread(method, *arguments, **fields)
            result = await result if inspect.isawaitable(result) else result
            if isinstance(result, openai.AsyncStream):
                return [chunk async for chunk in result]
            return await asyncio.to_thread(list, result) if isinstance(result, openai.Stream) else result

        async def other(path, cast_to=object, **body):
            visited.add(path)
            method, fields = (client.post, {"body": body}) if body else (client.get, {})
            return await call(method, root + path, cast_to=cast_to, **fields)

        text = (await call(client.completions.create, prompt="Hello", **GREEDY)).choices[0].text
        chunks = await call(client.completions.create, prompt="Hello", stream=True, **GREEDY)
        assert "".join(chunk.choices[0].text for chunk in chunks) == text != ""
        chat = await call(client.chat.completions.create, messages=HELLO, **GREEDY)
        chunks = await call(client.chat.completions.create, messages=HELLO, stream=True, **GREEDY)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == chat.choices[0].message.content
        assert chat.id == f"chatcmpl-{chat._request_id}"
        assert len((await call(client.embeddings.create, model="tiny", input="Hello")).data[0].embedding) == 64
        response = await call(client.responses.create, model="tiny", input=HELLO, max_output_tokens=1)
        assert await call(client.responses.retrieve, response.id) == response
        assert (await call(client.models.retrieve, "alias")).root == "tiny"
        assert (await other("/v1/messages", messages=HELLO, max_tokens=1))["role"] == "assistant"
        assert await other("/v1/messages/count_tokens", messages=HELLO) == {"input_tokens": chat.usage.prompt_tokens}
        with pytest.raises(openai.BadRequestError) as refused:
            await call(client.chat.completions.create, messages=HELLO, top_p=2, **GREEDY)
        assert refused.value.param == "top_p"

        assert "Success" in await other("/v1/load_lora_adapter", str, lora_name="tuned", lora_path=adapter)
        assert [model.id for model in (await call(client.models.list)).data] == ["tiny", "alias", "tuned"]
        assert "Success" in await other("/v1/unload_lora_adapter", str, lora_name="tuned")
        tokens = await other("/tokenize", messages=HELLO)
        assert tokens["count"] == chat.usage.prompt_tokens
        assert (await other("/detokenize", tokens=tokens["tokens"]))["prompt"].startswith("<|im_start|>user\nHello")
        assert (await other("/reset_prefix_cache", cache_salt="a"))["success"]
        assert await other("/version") == {"version": importlib.metadata.version("asyncllm")}
        assert await other("/load") == {"server_load": 0}
        assert await other("/health", str) == await other("/ping", str) == ""
        assert "vllm:num_requests_running" in await other("/metrics", str)
        await call(client.close)

        typed = {"/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/v1/models", "/v1/models/{model}"}
        typed |= {"/v1/responses", "/v1/responses/{response_id}"}
        visited |= {"/v1/rerank", "/rerank", "/v2/rerank", "/score", "/v1/score", "/classify"}  # in tests/library
        assert visited | typed == (await served.http.get("/openapi.json")).json()["paths"].keys()


async def test_tokenize_gives_the_ids_that_the_engine_runs(served):
    async def post(route, **body):
        return (await served.http.post(route, json=body)).json()

    ran = {"max_tokens": 1, "return_token_ids": True}
    for fields in ({}, {"add_generation_prompt": False}, {"continue_final_message": True}):
        expected = (await post("/v1/chat/completions", messages=HELLO, **fields, **ran))["prompt_token_ids"]
        assert (await post("/tokenize", messages=HELLO, **fields))["tokens"] == expected
    expected = (await post("/v1/completions", prompt="a é", **ran))["choices"][0]["prompt_token_ids"]
    answer = {"count": 4, "max_model_len": CONTEXT, "tokens": expected, "token_strs": ["a", "Ġ", "Ã", "©"]}
    assert await post("/tokenize", prompt="a é", return_token_strs=True) == answer
    assert await post("/detokenize", tokens=expected) == {"prompt": "a é"}
    assert (await post("/tokenize", prompt="a" * 2 * CONTEXT))["count"] == 2 * CONTEXT
    assert (await post("/tokenize", prompt="a", model="other"))["error"]["code"] == 404


def closed(schema):
    """The schema, with no field allowed that it does not name."""
    if not isinstance(schema, dict):
        return schema
    return {key: closed(value) for key, value in schema.items()} | (
        {"additionalProperties": False} if "properties" in schema else {}
    )


async def test_openapi_describes_the_requests_and_all_of_each_answer(served):
    document = (await served.http.get("/openapi.json")).json()

    def check(value, schema):
        jsonschema.validate(value, schema | {"components": closed(document["components"])})

    scored = {"max_tokens": 3, "n": 2, "return_token_ids": True, "stop_token_ids": [5]}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
    for path, body in [
        *[
            (path, scored | body | more)
            for path, body in [
                ("/v1/completions", {"prompt": ["a", [5]], "echo": True, "logprobs": 2}),
                ("/v1/chat/completions", {"messages": HELLO, "logprobs": True, "top_logprobs": 2}),
                ("/v1/chat/completions", {"messages": HELLO, "tools": [tool], "tool_choice": "none"}),
            ]
            for more in (streamed, {"prompt_logprobs": 1})
        ],
        ("/v1/embeddings", {"input": [5, 6]}),
        ("/tokenize", {"prompt": "a", "return_token_strs": True}),
        ("/detokenize", {"tokens": [5]}),
        ("/reset_prefix_cache", {"cache_salt": "a"}),
        *[(path, None) for path in ("/v1/models", "/version", "/load")],
    ]:
        ((method, operation),) = document["paths"][path].items()
        if body:
            check(body, operation["requestBody"]["content"]["application/json"]["schema"])
        response = await served.http.request(method, path, json=body)
        assert response.status_code == 200, response.text
        content = operation["responses"]["200"]["content"]
        if body and body.get("stream"):
            for event in response.text.split("\n\n")[:-2]:
                check(json.loads(event.removeprefix("data: ")), content["text/event-stream"]["x-chunk"])
        else:
            check(response.json(), content["application/json"]["schema"])
    failure = document["paths"]["/tokenize"]["post"]["responses"]["default"]["content"]["application/json"]["schema"]
    check((await served.http.post("/tokenize", json={})).json(), failure)
