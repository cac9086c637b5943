"""Clients that stop reading or sending, on the server that `asyncllm serve` runs."""

import asyncio
import json
import resource
import signal
import socket
import sys
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from unittest.mock import Mock

import httpx
import pytest
import uvicorn
from uvicorn.server import ServerState

from asyncllm import AsyncLLM
from asyncllm.config.proxy_settings import ProxySettings
from asyncllm.server import create_app
from asyncllm.server.http import connection
from asyncllm.server.http.limits import DEFAULT_LIMITS, HttpLimits
from asyncllm.server.run import run_server
from tests.server.conftest import ENDLESS, Served
from tests.server.crowd import post

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
UPLOAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{"


@asynccontextmanager
async def running(model, app_options=None, limits=DEFAULT_LIMITS, proxy=None, **settings):
    interval = sys.getswitchinterval()
    async with AsyncLLM(str(model), **{"served_model_name": "tiny"} | settings) as llm:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            app = create_app(llm, **app_options or {})
            server = asyncio.create_task(run_server(app, llm, listener, None, 0, limits, proxy or ProxySettings()))
            try:
                async with httpx.AsyncClient(base_url=url) as http, asyncio.timeout(20):
                    await http.get("/health", headers={"connection": "close"})
                    yield Served(llm, None, http)
            finally:
                signal.raise_signal(signal.SIGTERM)
                await server
                sys.setswitchinterval(interval)


async def send(served, stack, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", served.http.base_url.port)
    stack.enter_context(closing(writer)).write(data)
    return reader


async def until_closed(reader):
    with suppress(ConnectionError):
        return await reader.read()
    return b""


@pytest.mark.parametrize("data", [b"", HEALTH, HEALTH + b"\r\n" + HEALTH], ids=["silent", "first", "second"])
async def test_a_head_has_a_deadline(tiny_model, data):
    async with running(tiny_model, limits=HttpLimits(head_seconds=0.5)) as served:
        with ExitStack() as stack:
            reader = await send(served, stack, data)
            await until_closed(reader)


@pytest.mark.parametrize(
    "data",
    [HEALTH + b"a: " + b"b" * 2**16, HEALTH + b"a: b\r\n" * 200 + b"\r\n", (HEALTH + b"\r\n") * 100],
    ids=["one endless header", "many headers", "many pipelined"],
)
async def test_what_a_connection_can_make_the_server_hold_is_bounded(tiny_model, data):
    async with running(tiny_model) as served:
        with ExitStack() as stack:
            assert b" 200 " not in await until_closed(await send(served, stack, data))
            fair = (HEALTH + b"Cookie: %b\r\n\r\n" % (b"a" * 30000)) * 7 + HEALTH + b"Connection: close\r\n\r\n"
            assert (await until_closed(await send(served, stack, fair))).count(b" 200 ") == 8


@pytest.fixture
def few_files(monkeypatch):
    """Room for 32 connections."""
    monkeypatch.setattr(connection, "resource", Mock(resource, **{"getrlimit.return_value": (128, 128)}))


@pytest.mark.parametrize("data", [b"", HEALTH, UPLOAD], ids=["silent", "half a head", "half a body"])
async def test_stalled_clients_make_room_for_others(long_tiny_model, few_files, caplog, data):
    async with running(long_tiny_model) as served:
        with ExitStack() as stack:
            _, stream, writer = await post(served.http.base_url.port, "/v1/completions", ENDLESS | {"stream": True})
            stack.callback(writer.close)
            stalled = [await send(served, stack, data) for _ in range(60)]
            assert (await served.http.post("/v1/completions", json={"prompt": "a"})).status_code == 200
            await asyncio.gather(*map(until_closed, stalled[:30]))
            assert not stalled[-1].at_eof()
            assert (await served.http.get("/load")).json()["server_load"] == 1
            assert not stream.at_eof()
    assert caplog.text.count("Dropping connections") == 1


async def test_open_requests_leave_connections_for_probes(long_tiny_model, few_files):
    async with running(long_tiny_model, max_num_seqs=1) as served:
        with ExitStack() as stack:
            statuses = []
            for _ in range(40):
                status, _, writer = await post(served.http.base_url.port, "/v1/completions", ENDLESS | {"stream": True})
                statuses.append(status)
                stack.callback(writer.close)
            assert statuses == [200] * 16 + [503] * 24
            assert (await served.http.get("/health")).status_code == 200


async def test_requests_whose_heads_all_come_first_leave_connections_for_probes(long_tiny_model, few_files):
    content = json.dumps(ENDLESS | {"stream": True}).encode()
    head = UPLOAD.replace(b"100", b"%d" % len(content)).replace(b"\r\n\r\n{", b"\r\nExpect: 100-continue\r\n\r\n")
    async with running(long_tiny_model, max_num_seqs=1) as served:
        with ExitStack() as stack:
            clients = []
            for _ in range(32):
                reader, writer = await asyncio.open_connection("127.0.0.1", served.http.base_url.port)
                stack.enter_context(closing(writer)).write(head)
                assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
                clients.append((reader, writer))
            for reader, writer in clients[16:]:
                writer.write(content)
                assert b" 200 " in await reader.readline()
            await asyncio.gather(*(until_closed(reader) for reader, _ in clients[:16]))
            assert (await served.http.get("/health")).status_code == 200


async def test_a_stalled_client_loses_its_request_and_its_place(long_tiny_model):
    limits = HttpLimits(stall_seconds=0.1)
    name = "a" * 2**18  # in each event, so that a few fill the sockets' buffers
    async with running(long_tiny_model, {"max_num_queued_reqs": 1}, limits, served_model_name=["tiny", name]) as served:
        http = served.http
        _, _, writer = await post(http.base_url.port, "/v1/completions", ENDLESS | {"model": name, "stream": True})
        with closing(writer):
            writer.transport.pause_reading()
            while (await http.get("/load")).json()["server_load"]:
                pass
            await served.until_aborted()
            assert (await http.post("/v1/completions", json={"prompt": "a"})).status_code == 200


async def test_a_client_that_reads_at_all_is_kept():
    loop, transport = Mock(), Mock(**{"get_extra_info.return_value": None})
    transport.get_write_buffer_size.side_effect = [9, 8, 8, 8, 9]
    config = uvicorn.Config(Mock(), log_config=None)
    limiter = connection.ConnectionLimiter()
    watched = connection.HttpConnection(config, ServerState(), {}, loop, limiter=limiter, limits=DEFAULT_LIMITS)
    watched.connection_made(transport)
    watched.pause_writing()
    for cut in (False, True):
        _, check, unsent = loop.call_later.call_args.args
        check(unsent)
        assert transport.abort.called == cut
    watched.resume_writing()
    assert loop.call_later.return_value.cancel.called
