"""A client that stops reading, on the server that `asyncllm serve` runs."""

import asyncio
import signal
import socket
import sys
from contextlib import closing
from unittest.mock import Mock

import httpx
import uvicorn
from uvicorn.server import ServerState

from asyncllm import AsyncLLM
from asyncllm.server import connection, create_app
from asyncllm.server.run import run_server
from tests.server.conftest import ENDLESS, Served
from tests.server.crowd import post


async def test_a_stalled_client_loses_its_request_and_its_place(long_tiny_model, monkeypatch, request):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.1)
    interval = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    name = "a" * 2**18  # in each event, so that a few fill the sockets' buffers
    async with AsyncLLM(str(long_tiny_model), served_model_name=["tiny", name]) as llm:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port, app = listener.getsockname()[1], create_app(llm, max_num_queued_reqs=1)
            running = asyncio.create_task(run_server(app, llm, listener, None, 0))
            _, _, writer = await post(port, "/v1/completions", ENDLESS | {"model": name, "stream": True})
            try:
                with closing(writer):
                    writer.transport.pause_reading()
                    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as http, asyncio.timeout(20):
                        while (await http.get("/load")).json()["server_load"]:
                            pass
                        await Served(llm, None, http).until_aborted()
                        assert (await http.post("/v1/completions", json={"prompt": "a"})).status_code == 200
            finally:
                signal.raise_signal(signal.SIGTERM)
                await running


async def test_a_client_that_reads_at_all_is_kept():
    loop, transport = Mock(), Mock(**{"get_extra_info.return_value": None})
    transport.get_write_buffer_size.side_effect = [9, 8, 8, 8, 9]
    watched = connection.Connection(uvicorn.Config(Mock(), log_config=None), ServerState(), {}, loop)
    watched.connection_made(transport)
    watched.pause_writing()
    for cut in (False, True):
        _, check, unsent = loop.call_later.call_args.args
        check(unsent)
        assert transport.abort.called == cut
    watched.resume_writing()
    assert loop.call_later.return_value.cancel.called
