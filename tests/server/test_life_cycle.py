import asyncio
import threading

import openai
import pytest

from asyncllm.server.openai.requests import MAX_CHOICES
from asyncllm.text.tokenizer import Tokenizer
from tests.server.conftest import ENDLESS, serving


def ask(served, **fields):
    return asyncio.create_task(served.http.post("/v1/completions", json=ENDLESS | fields))


async def hang_up(request):
    request.cancel()
    await asyncio.wait([request])


@pytest.mark.parametrize("stream", [True, False])
async def test_a_disconnect_aborts_a_running_and_a_queued_request(long_tiny_model, stream):
    async with serving(long_tiny_model, max_num_seqs=2) as served:
        running = ask(served, stream=stream, prompt=["a", "b"])
        await served.until(num_requests_running=2)
        queued = ask(served, stream=stream)
        await served.until(num_requests_waiting=1)
        await hang_up(queued)
        await served.until(num_requests_running=2, num_requests_waiting=0)
        await hang_up(running)
        await served.until_aborted()


async def test_the_most_choices_that_a_request_may_have_all_end(served):
    events = await served.events("/v1/completions", prompt=["a"] * (MAX_CHOICES // 4), n=4, max_tokens=1)
    assert sorted(event["choices"][0]["index"] for event in events) == list(range(MAX_CHOICES))


async def test_when_the_engine_ends_every_client_is_told(served):
    assert (await served.http.get("/health")).status_code == 200
    waiting = ask(served)
    stream = await served.client.completions.create(model="tiny", prompt="a", stream=True, extra_body=ENDLESS)
    await anext(stream)
    await served.until(num_requests_running=2)
    await served.llm.aclose()
    with pytest.raises(openai.APIError) as raised:
        async for _ in stream:
            pass
    assert raised.value.body["code"] == 503
    for response in (await waiting, await ask(served, stream=True), await served.http.get("/health")):
        assert (response.status_code, response.json()["error"]["code"]) == (503, 503)


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
async def test_health_answers_while_a_long_text_is_tokenized(served, monkeypatch, route):
    entered, release = threading.Event(), threading.Event()
    encode = Tokenizer.encode

    def held_encode(*arguments, **options):
        entered.set()
        assert release.wait(10)
        return encode(*arguments, **options)[:5]

    monkeypatch.setattr(Tokenizer, "encode", held_encode)
    text = "word " * 1000
    body = {"messages": [{"role": "user", "content": text}]} if "chat" in route else {"prompt": text}
    request = asyncio.create_task(served.http.post(route, json=body | {"max_tokens": 1}))
    while not (entered.is_set() or request.done()):
        await served.http.get("/health")
    assert (await served.http.get("/health")).status_code == 200
    assert not request.done()
    release.set()
    assert (await request).status_code == 200
