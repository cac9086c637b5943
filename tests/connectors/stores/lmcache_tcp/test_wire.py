"""The codec against bytes that lmcache 0.5.6 produced."""

import pytest

from asyncllm.connectors.store import ChunkSpec, ProtocolError
from asyncllm.connectors.stores.lmcache_tcp.wire import Command, ReplyHeader, RequestHeader, ValueLayout, chunk_layout

KEY = "org/model@1@0@2a753a5b2d054d86@bfloat16"
LAYOUT = chunk_layout(ChunkSpec("model", "bfloat16", (2, 30, 256, 192)), 5898240)

REQUESTS = {
    "01000000 00005a00 01000000 03000000 00000000 02000000 1e000000 00010000 c0000000": RequestHeader(
        Command.PUT, KEY, LAYOUT
    ),
    "01000000 00000900 06000000 03000000 01000000 01000000 02000000 00010000 40020000": RequestHeader(
        Command.PUT, KEY, ValueLayout(589824, 6, 3, (1, 2, 256, 576)), location=1
    ),
    "02000000 00000000 01000000 02000000 00000000 00000000 00000000 00000000 00000000": RequestHeader(Command.GET, KEY),
    "03000000 00000000 01000000 02000000 00000000 00000000 00000000 00000000 00000000": RequestHeader(
        Command.EXIST, KEY
    ),
    "05000000 00000000 01000000 02000000 00000000 00000000 00000000 00000000 00000000": RequestHeader(
        Command.HEALTH, KEY
    ),
}
REPLIES = {
    "c8000000 00005a00 01000000 03000000 02000000 1e000000 00010000 c0000000 00000000": ReplyHeader(True, LAYOUT),
    "c8000000 00000000 01000000 02000000 00000000 00000000 00000000 00000000 00000000": ReplyHeader(True),
    "90010000 00000000 01000000 02000000 00000000 00000000 00000000 00000000 00000000": ReplyHeader(False),
}


@pytest.mark.parametrize(("numbers", "message"), REQUESTS.items())
def test_requests(numbers, message):
    golden = bytes.fromhex(numbers) + KEY.encode() + b" " * 111
    assert message.pack() == golden
    assert RequestHeader.unpack(golden) == message


@pytest.mark.parametrize(("numbers", "message"), REPLIES.items())
def test_replies(numbers, message):
    assert message.pack() == bytes.fromhex(numbers)
    assert ReplyHeader.unpack(bytes.fromhex(numbers)) == message


@pytest.mark.parametrize(
    "header",
    [
        b"HTTP/1.1 400 Bad RequestHeader".ljust(36),
        bytes(36),
        ReplyHeader(True, ValueLayout(-1)).pack(),
        ReplyHeader(False, ValueLayout(1)).pack(),
    ],
    ids=["http", "zeros", "negative length", "miss with a value"],
)
def test_impossible_replies(header):
    with pytest.raises(ProtocolError):
        ReplyHeader.unpack(header)


def test_a_long_key_is_refused_rather_than_cut():
    with pytest.raises(ValueError, match="at most 150 bytes, not 152"):
        RequestHeader(Command.GET, "é" * 76).pack()
