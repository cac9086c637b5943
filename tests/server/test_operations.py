"""Keys, request ids, logs, and the app inside a user's own."""

import asyncio
import logging
import re

import pytest
from fastapi import FastAPI, Response

from asyncllm import StartupError
from asyncllm.server import create_app
from asyncllm.server.openai.completions import CompletionWriter
from tests.cli.conftest import run
from tests.server.conftest import ENDLESS, serving

ROUTE = "/v1/completions"
SHORT = {"prompt": "a secret", "max_tokens": 2, "ignore_eos": True}
OPEN = {"/", "/health", "/ping", "/load", "/metrics", "/version", "/docs", "/openapi.json"}


async def test_only_a_whole_bearer_key_is_taken(long_tiny_model):
    async with serving(long_tiny_model, {"api_keys": ["first\r\n", "key"]}) as served:
        for header in (b"", b"Bearer", b"Bearer ke", b"Bearer keys", b"Basic key", b"Bearer \xff", b"bearer first"):
            response = await served.http.post(ROUTE, json=SHORT, headers={"authorization": header} if header else {})
            assert response.status_code == (200 if header == b"bearer first" else 401)
            assert response.headers["x-request-id"]
        assert (await served.client.models.list()).data
        for bad in ({"api_keys": "key"}, {"api_keys": [" "]}, {"max_num_queued_reqs": 0}, {"tool_call_parser": "mine"}):
            with pytest.raises(StartupError):
                create_app(served.llm, **bad)


@pytest.mark.parametrize("flag", ["--tool-call-parser", "--reasoning-parser"])
def test_an_unknown_parser_is_refused_before_the_model_is_read(tmp_path, flag):
    done = run("serve", tmp_path, "--port", 0, flag, "mine", without=("torch",))
    assert done.returncode == 1
    assert f"{flag} must be one of" in done.stderr


async def test_a_route_needs_the_key_unless_it_is_known_to_be_harmless(long_tiny_model):
    routes = []

    def with_a_new_route(llm):
        app = create_app(llm, api_keys=["key"], allow_lora_updates=True)
        app.add_route("/healthy", lambda _: Response())
        routes.extend((method, route.path) for route in app.routes for method in getattr(route, "methods", ()))
        return app

    async with serving(long_tiny_model, make_app=with_a_new_route) as served:
        assert {("POST", "/tokenize"), ("POST", "/v1/load_lora_adapter"), ("GET", "/healthy")} < set(routes)
        for method, path in routes:
            expected = 200 if path in OPEN or path.startswith("/page/") else 401
            assert (await served.http.request(method, path)).status_code == expected, (method, path)
        for path in ("/docs/..%2Fv1%2Fmodels", "/v1/models/", "/v1/models%3F/health", "/health%0A"):
            assert (await served.http.get(path)).status_code == 401, path


async def test_a_request_has_one_id_everywhere_and_it_stays_text(long_tiny_model, caplog):
    caplog.set_level(logging.INFO, "asyncllm.server")
    async with serving(long_tiny_model, {"enable_log_requests": True}) as served:
        made_up = await served.http.post(ROUTE, json=SHORT)
        assert made_up.json()["id"] == f"cmpl-{made_up.headers['x-request-id']}"
        by_header = await served.http.post(ROUTE, json=SHORT | {"request_id": "b"}, headers={"x-request-id": "a"})
        assert (by_header.json()["id"], by_header.headers["x-request-id"]) == ("cmpl-a", "a")
        forged = await served.http.post(ROUTE, json=SHORT | {"request_id": "%s\r\né\x1b", "stream": True})
        assert forged.headers["x-request-id"] == "%s%0D%0A%C3%A9%1B"
        await served.http.post(ROUTE, json=SHORT | {"prompt": ["a secret", 1], "request_id": "bad"})
        await served.http.post("/a%0Ab", headers={"x-request-id": "lost"})
        await served.http.get("/health")
        gone = asyncio.create_task(served.http.post(ROUTE, json=ENDLESS | {"request_id": "gone"}))
        await served.until(num_requests_running=1)
        gone.cancel()
        await served.until_aborted()
    lines = [re.sub(r" in \S+ s", "", one.message) for one in caplog.records if one.name.startswith("asyncllm.server")]
    served_well = f"POST {ROUTE} 200, 8 prompt tokens (0 cached), 2 generated"
    assert lines == [
        f"Request {made_up.headers['x-request-id']}: {served_well}",
        f"Request a: {served_well}",
        f"Request %s%0D%0A%C3%A9%1B: {served_well}",
        f"Request bad: POST {ROUTE} 400, BadRequestError: prompt must be a list of token ids, got ...",
        "Request lost: POST /a%0Ab 404, NotFoundError: Not Found",
        f"Request gone: POST {ROUTE} 499, the client left",
    ]


async def test_only_failures_are_logged_by_default_and_one_in_a_stream_is_an_event(served, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "asyncllm.server")
    await served.http.post(ROUTE, json=SHORT)
    assert not [one for one in caplog.records if one.name.startswith("asyncllm.server")]
    monkeypatch.setattr(CompletionWriter, "events", lambda *_: 1 / 0)
    (event,) = await served.events(ROUTE, **ENDLESS, request_id="mine")
    assert (event["error"]["code"], event["error"]["type"]) == (500, "InternalServerError")
    assert "Request mine failed" in caplog.text
    await served.until_aborted()


async def test_a_header_sets_the_priority(long_tiny_model):
    async with serving(long_tiny_model, max_num_seqs=1, scheduling_policy="priority") as served:
        async with served.http.stream("POST", ROUTE, json=ENDLESS | {"stream": True}):
            ahead = asyncio.create_task(served.http.post(ROUTE, json=ENDLESS))
            await served.until(num_requests_waiting=1)
            urgent = asyncio.create_task(served.http.post(ROUTE, json=SHORT, headers={"x-vllm-priority": "-1"}))
            while not urgent.done() and await served.metric("num_requests_waiting") < 2:
                pass
        assert (await asyncio.wait_for(urgent, 20)).status_code == 200
        assert not ahead.done()
        ahead.cancel()
        assert (await served.http.post(ROUTE, json=SHORT, headers={"x-vllm-priority": "high"})).status_code == 400


async def test_the_app_works_under_a_prefix_in_a_users_own(long_tiny_model):
    def mounted(llm):
        app = FastAPI()
        app.get("/mine")(lambda: "mine")
        app.middleware("http")(lambda request, call_next: call_next(request))
        app.mount("/llm", create_app(llm, api_keys=["key"]))
        return app

    async with serving(long_tiny_model, make_app=mounted) as served:
        http = served.http
        assert (await http.get("/mine")).json() == "mine"
        assert (await http.post(f"/llm{ROUTE}", json=SHORT)).status_code == 401
        docs = await http.get("/llm/docs")
        addresses = re.findall(r"""(?:src=|href=|url: )["'](?!data:)(.*?)["']""", docs.text)
        assert len(addresses) == 4
        for address in addresses:
            assert str(docs.url.join(address)).startswith(str(http.base_url.join("/llm/")))
            assert (await http.get(docs.url.join(address))).status_code == 200
        assert (await http.get("/llm/openapi.json")).json()["servers"] == [{"url": "/llm"}]

        http.base_url, http.headers = http.base_url.join("/llm"), {"authorization": "Bearer key"}
        assert (await served.events(ROUTE, **SHORT))[-1]["choices"][0]["finish_reason"] == "length"
        assert (await http.post(ROUTE, json=SHORT)).json()["usage"]["completion_tokens"] == 2
        async with http.stream("POST", ROUTE, json=ENDLESS | {"stream": True}):
            await served.until(num_requests_running=1)
        await served.until_aborted()
