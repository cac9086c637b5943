"""The limits on a body's size and shape."""

import asyncio
import json
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from asyncllm import VLLMValidationError
from asyncllm.server.http import body

ROUTE = "/v1/completions"
TEXTS = st.text('\\"[]{},:a\né', max_size=6)
VALUES = st.recursive(
    TEXTS | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


def measure(value):
    """Its depth, and its containers and keys."""
    if not isinstance(value, list | dict):
        return 0, 0
    inner = [measure(one) for one in (value.values() if isinstance(value, dict) else value)]
    keys = len(value) if isinstance(value, dict) else 0
    return 1 + max((depth for depth, _ in inner), default=0), 1 + keys + sum(count for _, count in inner)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(VALUES, max_size=2), st.integers(1, 9))
def test_the_shape_is_measured_exactly_wherever_a_slice_ends(value, slice_bytes):
    text, (depth, count) = json.dumps(value, ensure_ascii=False).encode(), measure(value)

    def check(most_depth, most_count):
        bounds = body.JsonBounds(depth=most_depth, containers_and_keys=most_count, slice_bytes=slice_bytes)
        asyncio.run(body.check_json_bounds(text, bounds))

    check(depth, count)
    with pytest.raises(VLLMValidationError):
        check(depth - 1, count)
    with pytest.raises(HTTPException):
        check(depth, count - 1)


async def test_each_limit_has_its_status_and_its_number(served):
    async def send(extra):
        return await served.http.post(ROUTE, content=b'{"prompt": "a", "max_tokens": 1, "user": %b}' % extra)

    assert (await send(b"[" * 127 + b"]" * 127)).status_code == 200
    assert (await send(b'"%b"' % (b"[,:" * 2**21))).status_code == 200
    for extra, status, words in [
        (b"[" * 128 + b"]" * 128, 400, "more than 128 deep"),
        (b"[%b0]" % (b"0," * 2**21), 413, "2097152 JSON values"),
        (b"[%b0]" % (b"[]," * 2**18), 413, "262144 JSON arrays"),
    ]:
        error = (await send(extra)).json()["error"]
        assert error["code"] == status
        assert words in error["message"]


async def test_a_large_body_is_refused_before_it_is_sent_or_as_it_comes(served):
    reader, writer = await asyncio.open_connection("127.0.0.1", served.http.base_url.port)
    with closing(writer):
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % 2**40)
        assert b" 413 " in await asyncio.wait_for(reader.readline(), 20)

    async def of_unknown_length():
        for _ in range(17):
            yield b" " * 2**20

    assert (await served.http.post(ROUTE, content=of_unknown_length())).status_code == 413


async def test_a_web_page_cannot_post_without_asking_first(served):
    for content_type, status in (("text/plain", 415), ("application/json; charset=utf-8", 200)):
        headers = {"origin": "http://page.test", "content-type": content_type}
        assert (await served.http.post(ROUTE, content=b'{"prompt": "a"}', headers=headers)).status_code == status
