"""A full queue, a crowd, and requests that could hold up the others."""

import asyncio
import json
from contextlib import closing

import pytest

from asyncllm.cli.listener import allow_many_connections
from asyncllm.engine.requests import request
from asyncllm.server.http.json_writer import SLICE_NUMBERS, in_slices, json_pieces
from tests.server.conftest import ENDLESS, serving, strict_json
from tests.server.crowd import Crowd, events, post

ROUTE = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}
OTHERS = {"/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]}, "/v1/embeddings": {"input": "a"}}
STREAM = ENDLESS | {"stream": True}


async def until_open(served, count):
    async with asyncio.timeout(20):
        while (await served.http.get("/load")).json() != {"server_load": count}:
            pass


async def test_a_full_queue_refuses_at_once_and_has_room_again_after_an_abort(long_tiny_model):
    async with serving(long_tiny_model, {"max_num_queued_reqs": 3}, max_num_seqs=1) as served:
        post = served.http.post
        async with served.http.stream("POST", ROUTE, json=STREAM | {"n": 2}):
            assert (await post(ROUTE, json=SHORT | {"prompt": ["a", "b"]})).status_code == 503
            async with served.http.stream("POST", ROUTE, json=STREAM):
                for route, body in (OTHERS | {ROUTE: SHORT | {"stream": True}}).items():
                    refusal = await post(route, json=body)
                    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
                    assert refusal.json()["error"]["type"] == "Service Unavailable"
                assert (await served.http.get("/health")).status_code == 200
                await until_open(served, 2)
        await until_open(served, 0)
        assert (await post(ROUTE, json=SHORT | {"prompt": ["a", "b", ""]})).status_code == 400
        for _ in range(3):
            assert (await post(ROUTE, json=SHORT | {"n": 3})).status_code == 200
        never_fits = await post(ROUTE, json=SHORT | {"n": 4})
        assert never_fits.status_code == 400
        assert "max_num_queued_reqs is 3" in never_fits.text


async def test_of_a_thousand_open_streams_a_third_leave_and_the_rest_complete(long_tiny_model):
    allow_many_connections()
    async with serving(long_tiny_model, max_num_seqs=16, max_model_len=8192) as served:
        crowd = Crowd(served.http.base_url.port, 1000, tokens=8)
        async with served.http.stream("POST", ROUTE, json=STREAM | {"prompt": ["a"] * 64}):  # fills max_num_seqs
            await crowd.open()
            await until_open(served, 1001)
        usages = await crowd.finish()
        assert [usage["completion_tokens"] for usage in usages] == [8] * 667
        await served.until(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)
        await until_open(served, 0)


async def test_a_client_that_stops_reading_holds_up_nobody_and_misses_nothing(long_tiny_model):
    large = "a" * 2**18  # each event has the model's name, so these are far more than the sockets' buffers hold
    async with serving(long_tiny_model, served_model_name=["tiny", large]) as served:
        body = STREAM | {"model": large, "n": 64, "max_tokens": 20, "return_token_ids": True}
        _, reader, writer = await post(served.http.base_url.port, ROUTE, body)
        with closing(writer):
            writer.transport.pause_reading()
            await served.until(generation_tokens_total=64 * 20)
            assert (await served.events(ROUTE, **SHORT))[-1]["choices"][0]["finish_reason"]
            assert (await served.http.get("/health")).status_code == 200
            await until_open(served, 1)
            writer.transport.resume_reading()
            choices = [json.loads(event)["choices"][0] async for event in events(reader)]
    assert sum(len(choice["token_ids"]) for choice in choices) == 64 * 20
    assert len(choices) < 64 * 10  # what it had missed was merged, and not queued


@pytest.mark.parametrize("stream", [False, True])
async def test_the_loop_turns_while_many_logprobs_are_written(served, monkeypatch, stream):
    tokenizer, waiting, queued = served.llm.tokenizer, [], []
    token_bytes = tokenizer.token_bytes

    def noted(token):
        if not waiting:
            asyncio.get_running_loop().call_soon(waiting.clear)
        waiting.append(None)
        queued.append(len(waiting))
        return token_bytes(token)

    monkeypatch.setattr(tokenizer, "token_bytes", noted)
    body = {"prompt": "a" * 1000, "echo": True, "logprobs": 20, "max_tokens": 0, "stream": stream}
    assert (await served.http.post(ROUTE, json=body)).status_code == 200
    assert len(queued) > 1000 * 20
    assert max(queued) < len(queued) / 4


@pytest.mark.parametrize("fields", [{"echo": True, "logprobs": 20}, {"prompt_logprobs": 20}])
async def test_few_logprobs_exist_at_once_for_the_garbage_collector_to_visit(served, monkeypatch, fields):
    alive, counts = set(), []

    class Counted(request.Logprob):
        def __init__(self, *values):
            super().__init__(*values)
            alive.add(id(self))
            counts.append(len(alive))

        def __del__(self):
            alive.discard(id(self))

    monkeypatch.setattr(request, "Logprob", Counted)
    body = {"prompt": "a" * 100, "max_tokens": 50, "ignore_eos": True} | fields
    assert (await served.http.post(ROUTE, json=body)).status_code == 200
    assert len(counts) > 2000
    assert max(counts) < 200


@pytest.mark.parametrize("count", [0, SLICE_NUMBERS, SLICE_NUMBERS + 1])
def test_slices_are_written_as_one_array(count):
    assert strict_json(b"".join(json_pieces(in_slices(list(range(count)))))) == list(range(count))


def test_iterators_are_written_as_arrays_and_functions_as_their_results():
    value = {"a": iter([{"b": iter([]), "c": "\0"}, iter(range(3))]), "\0": [iter("xy"), lambda: None]}
    assert strict_json(b"".join(json_pieces(value))) == {
        "a": [{"b": [], "c": "\0"}, [0, 1, 2]],
        "\0": [["x", "y"], None],
    }
