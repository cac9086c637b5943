"""What proxies and HTTP clients do on the way: offers to upgrade, idle connections, and prefixes."""

import asyncio
import json
import re
from contextlib import ExitStack, closing

import pytest

from asyncllm.config.proxy_settings import ProxySettings
from asyncllm.server.http.limits import HttpLimits
from tests.server.http.test_connection import HEALTH, running, send, until_closed

BODY = b'{"prompt": "abc", "max_tokens": 2}'
POST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"
SIZED = b"Content-Length: %d\r\n\r\n" % len(BODY), BODY
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n", b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)


async def connect(served, stack):
    reader, writer = await asyncio.open_connection("127.0.0.1", served.http.base_url.port)
    return reader, stack.enter_context(closing(writer))


async def response(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
    return int(head.split()[1]), body and json.loads(body)


async def assert_completed(reader):
    status, body = await response(reader)
    assert (status, body["usage"]["completion_tokens"]) == (200, 2)


async def test_an_offer_to_upgrade_is_declined_and_the_connection_goes_on(tiny_model, caplog):
    async with running(tiny_model) as served:
        with ExitStack() as stack:
            reader, writer = await connect(served, stack)
            for framing, body in (SIZED, CHUNKED):
                writer.write((POST + OFFER + framing + body) * 2 + HEALTH + OFFER + b"\r\n")
                await assert_completed(reader)
                await assert_completed(reader)
                assert await response(reader) == (200, b"")
                writer.write(POST + OFFER + b"Expect: 100-continue\r\n" + framing)  # so the body comes later
                assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
                writer.write(body)
                await assert_completed(reader)
            writer.write(POST + OFFER.replace(b"Upgrade,", b"close, Upgrade,") + b"".join(SIZED))
            await assert_completed(reader)
            assert await until_closed(reader) == b""

            smuggled = HEALTH + b"\r\n"  # a body must never be read as the next request
            reader, writer = await connect(served, stack)
            writer.write(POST + OFFER + b"Content-Length: %d\r\n\r\n%b" % (len(smuggled), smuggled))
            writer.write(b"GET /nowhere HTTP/1.1\r\n\r\n")
            assert [(await response(reader))[0] for _ in range(2)] == [400, 404]
            for data in (b"CONNECT / HTTP/1.1\r\n\r\n", POST + OFFER + SIZED[0][:-2] + b"".join(CHUNKED)):
                assert (await until_closed(await send(served, stack, data))).startswith(b"HTTP/1.1 400")

        url = str(served.http.base_url.join("/v1/completions"))
        flags = ["-sS", "--noproxy", "*", "--http2", "--write-out", " %{http_code}\n", "--data", BODY]
        curl = await asyncio.create_subprocess_exec("curl", *flags, url, url, stdout=asyncio.subprocess.PIPE)
        assert re.findall(rb" (\d+)\n", (await curl.communicate())[0]) == [b"200", b"200"]
    assert "upgrade" not in caplog.text.lower()


async def test_a_websocket_gets_the_status_that_sends_codex_to_http(tiny_model):
    handshake = b"GET /v1/responses HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: WebSocket\r\n\r\n"
    async with running(tiny_model) as served:
        with ExitStack() as stack:
            reader = await send(served, stack, handshake)
            status, body = await response(reader)
            assert (status, await until_closed(reader)) == (426, b"")
    assert "no WebSocket" in body["error"]["message"]


async def test_an_idle_connection_outlasts_the_deadline_for_a_head(tiny_model):
    assert ProxySettings().timeout_keep_alive > 600
    async with running(tiny_model, limits=HttpLimits(head_seconds=0.3)) as served:
        with ExitStack() as stack:
            reader, writer = await connect(served, stack)
            writer.write(HEALTH + b"\r\n")
            await response(reader)
            await until_closed(await send(served, stack, b""))  # the deadline has passed for a younger connection
            writer.write(HEALTH + b"\r\n")
            assert await response(reader) == (200, b"")
            writer.write(HEALTH)  # but a head that has begun must still end in time
            assert await until_closed(reader) == b""


async def test_an_idle_connection_is_closed_when_the_setting_says(tiny_model):
    async with running(tiny_model, proxy=ProxySettings(timeout_keep_alive=0)) as served:
        with ExitStack() as stack:
            assert b" 200 " in await until_closed(await send(served, stack, HEALTH + b"\r\n"))


@pytest.mark.parametrize("kept", ["", "/a/llm"], ids=["stripped", "kept"])
async def test_a_root_path_works_whether_or_not_the_proxy_strips_it(tiny_model, kept):
    async with running(tiny_model, {"api_keys": ["key"]}, proxy=ProxySettings(root_path="a/llm/")) as served:
        http = served.http
        for path in ("/health", "/", "/page/chat.js", "/docs", "/docs/swagger-ui.css", "/metrics"):
            assert (await http.get(kept + path)).status_code == 200, path
        assert (await http.get(f"{kept}/openapi.json")).json()["servers"] == [{"url": "/a/llm"}]
        assert (await http.get("/a/llm?x")).headers["location"] == "/a/llm/"
        for path in (f"{kept}/v1/models", "/a/llm/a/llm/health", "/a/llmhealth"):
            assert (await http.get(path)).status_code == 401, path
        assert (await http.post(f"{kept}/v1/messages")).json()["error"]["type"] == "authentication_error"
        http.headers["x-api-key"] = "key"
        assert (await http.post(f"{kept}/v1/completions", content=BODY)).status_code == 200
        assert (await http.post(f"{kept}/v1/messages", json={})).json()["type"] == "error"
        assert (await http.get(f"{kept}/v1/models/tiny")).json()["id"] == "tiny"
