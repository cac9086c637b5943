"""The memory that open requests may hold, and the deadline for a body."""

import asyncio
import gc
import json
import tracemalloc
import weakref
from contextlib import ExitStack, asynccontextmanager, closing

import pytest

from asyncllm.chat.tools.chat_format import ChatFormat
from asyncllm.chat.turn_store import MemoryTurnStore
from asyncllm.server.app import build_app
from asyncllm.server.http.admission import Admission
from asyncllm.server.http.budget import MemoryBudget
from asyncllm.server.http.limits import DEFAULT_LIMITS, HttpLimits
from asyncllm.server.http.trace import Tracing
from tests.server.conftest import ENDLESS, serving
from tests.server.crowd import post

MIB = 2**20
ROUTE = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


def app_with(llm, memory):
    app = build_app(llm, ChatFormat(llm.tokenizer), Admission(4096), memory, memory.limits, MemoryTurnStore(0))
    app.add_middleware(Tracing, log_requests=False)
    return app


@asynccontextmanager
async def with_budget(model, size, limits=DEFAULT_LIMITS, **settings):
    memory = MemoryBudget(size, limits)
    async with serving(model, {"memory": memory}, app_with, **settings) as served, asyncio.timeout(60):
        yield served, memory
        await until(served, lambda: memory.used == memory.in_bodies == 0)


async def until(served, condition):
    while not condition():
        assert (await served.http.get("/health")).status_code == 200


async def upload(served, stack, announced, sent):
    reader, writer = await asyncio.open_connection("127.0.0.1", served.http.base_url.port)
    stack.enter_context(closing(writer)).write(HEAD % announced + b" " * sent)
    return reader, writer


async def test_stalled_uploads_get_a_part_of_the_budget_and_others_go_on(tiny_model):
    async with with_budget(tiny_model, 16 * MIB) as (served, memory):
        with ExitStack() as stack:
            for count in range(1, 5):
                await upload(served, stack, 3 * MIB, MIB)
                await until(served, lambda count=count: memory.in_bodies > count * MIB)
            reader, _ = await upload(served, stack, 3 * MIB, 3 * MIB // 2)
            head = await reader.readuntil(b"\r\n\r\n")
            assert b" 503 " in head
            assert b"retry-after: 1" in head
            assert (await served.http.post(ROUTE, json=SHORT)).status_code == 200


@pytest.mark.parametrize("trickles", [False, True])
async def test_a_body_has_a_deadline(tiny_model, trickles):
    limits = HttpLimits(body_patience_seconds=0.2)
    async with with_budget(tiny_model, 16 * MIB, limits) as (served, _):
        with ExitStack() as stack:
            reader, writer = await upload(served, stack, 4 * MIB, 2 * MIB)
            answer = asyncio.create_task(reader.readline())
            while not (await asyncio.wait([answer], timeout=0.02))[0]:
                writer.write(b" " * trickles)
            assert b" 408 " in answer.result()


@pytest.mark.parametrize("freed", [True, False])
async def test_a_long_text_waits_for_the_memory_to_be_tokenized(long_tiny_model, freed):
    limits = HttpLimits(memory_wait_seconds=60 if freed else 0.05)
    async with with_budget(long_tiny_model, 16 * MIB, limits) as (served, memory):
        async with served.http.stream("POST", ROUTE, json=ENDLESS | {"prompt": "a" * 2000, "n": 200, "stream": True}):
            waiting = asyncio.create_task(served.http.post("/tokenize", json={"prompt": "a" * 400_000}))
            await until(served, lambda: memory.waiting if freed else waiting.done())
        assert (await waiting).status_code == (200 if freed else 503)


async def test_bodies_that_fill_their_share_together_are_all_served(tiny_model):
    content = json.dumps(SHORT | {"user": "a" * (MIB - 100)}).encode()
    async with with_budget(tiny_model, 16 * MIB) as (served, memory):
        with ExitStack() as stack:
            clients = [await upload(served, stack, len(content) + 1, 0) for _ in range(4)]
            for _, writer in clients:
                writer.write(content)
            await until(served, lambda: memory.in_bodies > 4 * len(content))
            for _, writer in clients:
                writer.write(b" ")
            assert [(await reader.readline()).split()[1] for reader, _ in clients] == [b"200"] * 4


async def test_unread_assets_are_charged(tiny_model):
    async with with_budget(tiny_model, MIB) as (served, _):
        script = await served.http.get("/docs/swagger-ui-bundle.js")
        assert (script.headers["content-type"].split(";")[0], len(script.content) > MIB) == ("text/javascript", True)
        with ExitStack() as stack:
            statuses = set()
            for _ in range(8):
                reader, writer = await asyncio.open_connection("127.0.0.1", served.http.base_url.port)
                stack.enter_context(closing(writer))
                writer.write(b"GET /docs/swagger-ui-bundle.js HTTP/1.1\r\nHost: localhost\r\n\r\n" * 16)
                statuses.add((await reader.readline()).split()[1])
                writer.transport.pause_reading()
            assert statuses == {b"200", b"503"}


async def test_queued_requests_fill_the_budget_and_one_that_never_fits_is_told_so(long_tiny_model):
    limits = HttpLimits(memory_wait_seconds=0.01)
    large = ENDLESS | {"prompt": "a" * 2000, "n": 128, "stream": True}
    async with with_budget(long_tiny_model, 16 * MIB, limits, max_num_seqs=1) as (served, _):
        with ExitStack() as stack:
            statuses = []
            for _ in range(4):
                status, _, writer = await post(served.http.base_url.port, ROUTE, large)
                statuses.append(status)
                stack.callback(writer.close)
            assert statuses == [200, 200, 503, 503]
        await served.until_aborted()
        refusal = await served.http.post(ROUTE, json=large | {"n": 1024})
        assert refusal.status_code == 413
        assert "request_memory_bytes" in refusal.text


@pytest.mark.parametrize("stream", [False, True])
async def test_the_largest_request_ends_when_answers_outgrow_the_budget(long_tiny_model, stream):
    limits = HttpLimits(measure_seconds=0.01)
    async with with_budget(long_tiny_model, MIB, limits) as (served, _):
        async with served.http.stream("POST", ROUTE, json=ENDLESS | {"stream": True}):
            if stream:
                error = (await served.events(ROUTE, **ENDLESS, n=64))[-1]["error"]
            else:
                error = (await served.http.post(ROUTE, json=ENDLESS | {"n": 16, "logprobs": 20})).json()["error"]
            assert error["code"] == 503
            await served.until(num_requests_running=1)
        await served.until_aborted()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_large_response_is_never_whole(long_tiny_model, stream):
    limits = HttpLimits(chunk_bytes=2**12)
    sizes = []

    def make_app(llm):
        async def app(scope, receive, send):
            await inner(scope, receive, lambda message: sizes.append(len(message.get("body", b""))) or send(message))

        inner = app_with(llm, MemoryBudget(512 * MIB, limits))
        return app

    body = {"prompt": ["a" * 100, "b" * 100], "echo": True, "logprobs": 20, "n": 2, "max_tokens": 0}
    async with serving(long_tiny_model, make_app=make_app) as served:
        if stream:
            choices = [event["choices"][0] for event in await served.events(ROUTE, **body)]
        else:
            choices = (await served.http.post(ROUTE, json=body)).json()["choices"]
    assert sorted(choice["text"] for choice in choices) == ["a" * 100] * 2 + ["b" * 100] * 2
    assert max(sizes) < 2**13 < sum(sizes) / 10


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"n": 64},
        {"prompt": "😀" + "a" * 200_000, "truncate_prompt_tokens": 10},
        {"prompt": [100_000] * 50_000 + [1], "truncate_prompt_tokens": 1},
        {"prompt": "a" * 10_000, "n": 8},
        {"allowed_token_ids": list(range(256)), "logit_bias": dict.fromkeys(range(256), 1)},
        {"n": 16, "stop_token_ids": list(range(200)), "bad_words": [f"word {number}" * 9 for number in range(200)]},
        {"messages": [{"role": "user", "content": "a"}] * 500},
    ],
    ids=["plain", "n", "wide text", "ids", "long prompt", "tables", "stops", "chat"],
)
async def test_a_waiting_request_holds_no_more_than_its_charge_and_frees_it_at_once(long_tiny_model, fields):
    route = "/v1/chat/completions" if "messages" in fields else ROUTE
    body = ENDLESS | {"stream": True} | fields
    content = json.dumps({name: body[name] for name in body if route == ROUTE or name != "prompt"}).encode()

    async def open_some(stack, count):
        for _ in range(count):
            status, _, writer = await post(served.http.base_url.port, route, content)
            assert status == 200
            stack.callback(writer.close)

    async with with_budget(long_tiny_model, 512 * MIB, max_num_seqs=1) as (served, memory):
        with ExitStack() as first, ExitStack() as measured:
            served.llm._core.scheduler.plan = lambda: None  # so that all of them wait
            await open_some(first, 1)
            before = memory.used
            gc.collect()
            gc.disable()
            tracemalloc.start()
            try:
                await open_some(measured, 8)
                held, charged = tracemalloc.get_traced_memory()[0], memory.used - before
                measured.close()
                await until(served, lambda: memory.used <= before)
                left = tracemalloc.get_traced_memory()[0]
            finally:
                tracemalloc.stop()
                gc.enable()
    assert held < charged < 8 * held
    assert left < 8 * 2**16


async def test_what_cancelled_requests_leave_in_cycles_is_collected(long_tiny_model, monkeypatch, request):
    body, alive = ENDLESS | {"prompt": ["a" * 5000] * 4, "stream": True}, weakref.WeakSet()
    async with with_budget(long_tiny_model, 16 * MIB) as (served, memory):
        add = served.llm._core.add
        monkeypatch.setattr(served.llm._core, "add", lambda one: alive.add(one) or add(one))
        monkeypatch.setattr(served.llm._core.scheduler, "plan", lambda: None)
        request.addfinalizer(gc.enable)
        gc.disable()
        for _ in range(12):
            (await post(served.http.base_url.port, ROUTE, body))[2].close()
            await until(served, lambda: memory.used == 0)
        assert len(alive) <= 4 * 4
