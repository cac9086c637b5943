"""The log says why a request was refused, and never what it held."""

import logging
import reprlib
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from asyncllm.server.http import refusals
from asyncllm.server.http.redaction import MAX_REASON_LENGTH, redact_message
from tests.server.conftest import serving
from tests.server.http.test_connection import running, send, until_closed

TOKEN = "zq7xkw"
PHRASE = f"{TOKEN}' {TOKEN} " * 20  # so long that messages shorten it, and with quotes inside
TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
COMMON = {"model": "tiny", "cache_salt": "s", "temperature": 0}
BODIES = {
    "/v1/completions": {"prompt": ["a"], "stop": ["a"], "logit_bias": {"1": 1}, "max_tokens": 1},
    "/v1/chat/completions": {
        "messages": [{"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [CALL]}],
        "tools": [{"type": "function", "function": TOOL}],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "max_tokens": 1,
    },
    "/v1/responses": {
        "input": [{"type": "item_reference", "id": "a"}],
        "tools": [{"type": "function", **TOOL}],
        "reasoning": {"effort": "low"},
        "max_output_tokens": 1,
    },
    "/v1/messages": {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], "max_tokens": 1},
}


def with_text_in_each_place(value, text):
    yield text
    if isinstance(value, list):
        yield from ([changed] for changed in with_text_in_each_place(value[0], text))
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield {text if other == key else other: value[other] for other in value}
            yield from (value | {key: changed} for changed in with_text_in_each_place(inner, text))


@pytest.fixture(autouse=True)
def _at_the_default_level(caplog):
    caplog.set_level(logging.INFO, "asyncllm.server")


async def test_no_part_of_a_refused_request_is_logged(tiny_model, caplog, monkeypatch):
    monkeypatch.setattr(refusals, "LINES_A_WINDOW", 10**6)
    refused = quoted = 0
    async with serving(tiny_model, max_model_len=64) as served:
        for route, body in BODIES.items():
            for changed in with_text_in_each_place(COMMON | body, PHRASE):
                response = await served.http.post(route, json=changed)
                refused += response.is_client_error
                quoted += TOKEN in response.text
    assert quoted > 10
    assert caplog.text.count(" POST /v1/") == refused
    assert TOKEN not in caplog.text


async def test_each_kind_of_refusal_is_logged_with_its_reason(tiny_model, caplog):
    secret_id = "resp_" + "0a" * 16
    async with running(tiny_model, {"api_keys": ["key"]}) as served:
        http = served.http
        await http.get("/v1/models", headers={"x-api-key": TOKEN, "x-request-id": "one"})
        http.headers["x-api-key"] = "key"
        await http.get(f"/v1/responses/{secret_id}?key={TOKEN}")
        await http.post("/v1/completions", json={"prompt": "a", "temperature": -1})
        await http.post("/v1/completions", json={"prompt": "a", "max_tokens": "many"})
        await http.get("/v1/models")
        with ExitStack() as stack:
            for data in (b"\x16\x03\x01", b"GET http://[%b HTTP/1.1\r\n\r\n" % TOKEN.encode()):
                await until_closed(await send(served, stack, data))
    endings = [
        "Unauthorized: Send a valid key as ...",
        "NotFoundError: The response ...",
        "temperature must be a number from 0 up to 2, got ...",
        "got `str` - at `$.max_tokens`",
        "Invalid method encountered",
        "The URL is not valid",
    ]
    assert [line[-len(end) :] for line, end in zip(caplog.messages, endings, strict=True)] == endings
    first = caplog.records[0]
    assert (first.request_id, first.method, first.path, first.status) == ("one", "GET", "/v1/models", 401)
    assert TOKEN not in caplog.text
    assert "0a0a0a" not in caplog.text


@pytest.mark.parametrize(
    ("message", "logged"),
    [
        (f"The name {PHRASE!r:.64} is bad", "The name ..."),
        (f"The name {reprlib.repr(PHRASE)} is bad", "The name ..."),
        ("Qwen2.5-Coder can't take 12345678901 tokens", "Qwen2.5-Coder can't take 12345678901 tokens"),
        (f"The chat template failed: {PHRASE}", "The chat template failed: ..."),
        ("prompt must be text, got [1, 2]", "prompt must be text, got ..."),
        (f"bad\x1b\n{PHRASE}", "bad ..."),
        ("a " * 10**5, "a " * (MAX_REASON_LENGTH // 2)),
    ],
    ids=range(7),
)
def test_a_value_is_blanked_wherever_a_message_has_it(message, logged):
    assert redact_message(message) == logged


def test_a_flood_of_refusals_is_counted_and_not_logged(caplog, monkeypatch):
    monkeypatch.setattr(refusals, "time", Mock(**{"monotonic.return_value": 1.0}))
    log = refusals.RefusalLog()
    assert sum(log.has_room() for _ in range(1000)) == 100
    refusals.time.monotonic.return_value = 11.0
    assert log.has_room()
    assert caplog.messages == ["Over 100 refusals in 10 s: the rest are only counted", "900 refusals were not logged"]
