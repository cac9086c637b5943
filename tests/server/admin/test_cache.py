import logging

import pytest

from asyncllm import AsyncLLM
from tests.server.conftest import ENDLESS, serving

ROUTE = "/reset_prefix_cache"
TOKENS = 64


async def cached(served, salt=None):
    """How many of one prompt's tokens each tier supplies."""
    body = {"prompt": [5] * (TOKENS + 1), "max_tokens": 1, "cache_salt": salt}
    response = await served.http.post("/v1/completions", json=body)
    tiers = response.json()["usage"]["prompt_tokens_details"]["cached_tokens_by_tier"]
    return {name: count for name, count in tiers.items() if count}


async def store(served, salt=None):
    prompt = {"prompt_token_ids": [5] * (TOKENS + 1), "cache_salt": salt}
    await served.llm.prefetch(prompt)


async def test_with_no_body_it_is_vllms_route(long_tiny_model, certain_hits):
    async with serving(long_tiny_model, kv_store="mem://", kv_chunk_size=16) as served:
        await store(served)
        response = await served.http.post(ROUTE)
        assert response.json() == {"success": True, "cleared": ["local"], "kept": ["mem://"]}
        assert await cached(served) == {"mem://": TOKENS}
        response = await served.http.post(f"{ROUTE}?reset_external=True")
        assert response.json() == {"success": True, "cleared": ["local", "mem://"], "kept": []}
        assert await cached(served) == {}

        async with served.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}):
            await served.until(num_requests_running=1)
            assert not (await served.http.post(ROUTE)).json()["success"]
            assert (await served.http.post(f"{ROUTE}?reset_running_requests=1")).json()["success"]


async def test_a_salt_is_erased_from_each_tier_that_can_delete(tiny_model, mock_server, certain_hits, caplog):
    caplog.set_level(logging.INFO)
    options = {"enable_log_requests": True}
    async with serving(tiny_model, options, kv_store=["mem://", mock_server.url], kv_chunk_size=16) as served:
        for salt in ("hunter2", "another", None):
            await store(served, salt)
        response = await served.http.post(ROUTE, json={"cache_salt": "hunter2"})
        assert response.json() == {"success": False, "cleared": ["local", "mem://"], "kept": [mock_server.url]}
        assert await cached(served, "hunter2") == {mock_server.url: TOKENS}
        assert await cached(served, "another") == await cached(served) == {"local": TOKENS}
    assert f"reset one salt: cleared local, mem://; kept {mock_server.url}" in caplog.text
    assert "hunter2" not in caplog.text


async def test_nothing_doubtful_is_taken_for_a_reset(tiny_model, monkeypatch):
    monkeypatch.setattr(AsyncLLM, "reset_prefix_cache", lambda *_, **__: pytest.fail("the cache was reset"))
    async with serving(tiny_model) as served:
        for request, status, words in [
            ({"json": {"cache_slat": "a"}}, 400, "'cache_slat' is not one of cache_salt"),
            *[({"json": {"cache_salt": salt}}, 400, "cache_salt") for salt in (None, "", 7, ["a"], "a" * 1025)],
            ({"json": "a"}, 400, "JSON object"),
            ({"data": {"cache_salt": "a"}}, 400, "JSON object"),
            ({"params": {"cache_salt": "a"}}, 400, "JSON body"),
            ({"params": {"reset_extrenal": "true"}}, 400, "'reset_extrenal'"),
            ({"params": {"reset_external": "maybe"}}, 400, "reset_external"),
            ({"params": {"reset_external": ["false", "true"]}}, 400, "twice"),
            ({"params": {"reset_external": "true"}, "json": {"reset_external": False}}, 400, "twice"),
            ({"headers": {"origin": "https://page.test"}}, 415, "web page"),
            ({"headers": {"origin": "null", "content-type": "text/plain"}, "content": "{}"}, 415, "web page"),
        ]:
            error = (await served.http.post(ROUTE, **request)).json()["error"]
            assert error["code"] == status, request
            assert words in error["message"]
        assert (await served.http.get(ROUTE)).status_code == 405


async def test_it_needs_the_key_and_openapi_says_what_it_takes(tiny_model):
    async with serving(tiny_model, {"api_keys": ["key"]}) as served:
        assert (await served.http.post(ROUTE)).status_code == 401
        assert (await served.http.post(ROUTE, headers={"authorization": "Bearer key"})).status_code == 200
        operation = (await served.http.get("/openapi.json")).json()["paths"][ROUTE]["post"]
    assert [one["name"] for one in operation["parameters"]] == ["reset_running_requests", "reset_external"]
    assert not operation["requestBody"]["required"]
