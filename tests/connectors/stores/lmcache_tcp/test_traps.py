"""The real server's traps, on the wire. The mock must have each, and the client must avoid each."""

import asyncio
import signal
import socket
import struct
import subprocess
import sys
import uuid
from contextlib import aclosing

import pytest

from asyncllm.connectors.registry import open_store
from asyncllm.connectors.store import StoreError
from asyncllm.connectors.stores.lmcache_tcp.wire import (
    REPLY_SIZE,
    Command,
    ReplyHeader,
    RequestHeader,
    ValueLayout,
    chunk_key,
)
from tests.connectors.support import MIB, ask, connect, fetch, fresh_spec, key, read, turns, value

LAYOUT = ValueLayout(1000, 1, 3, (2, 3, 4, 5))  # the length doesn't match the shape
VALUE = bytes(value(1))


@pytest.fixture(params=["mock", "real_tcp"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def name():
    return f"{uuid.uuid4().hex}@1@0@1f@bfloat16"


def put(connection, name, data=VALUE):
    connection.sendall(RequestHeader(Command.PUT, name, LAYOUT).pack() + data)


def settle(server):
    server.wait_until(lambda: server.connections == 0)


def abandon_put(server, name, *, reset=False):
    with connect(server) as connection:
        put(connection, name)
        assert ask(connection, Command.EXIST, name).found
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
        put(connection, name, bytes(500))
    settle(server)


def test_pipelined_requests_get_the_same_bytes(server, name):
    def requests(*commands):
        return b"".join(RequestHeader(command, name).pack() for command in commands)

    miss, hit = ReplyHeader(False).pack(), ReplyHeader(True).pack()
    expected = miss + miss + hit + ReplyHeader(True, LAYOUT).pack() + VALUE + hit
    with connect(server) as connection:
        connection.sendall(requests(Command.EXIST, Command.GET))
        put(connection, name)
        connection.sendall(requests(Command.EXIST, Command.LIST, Command.GET, Command.HEALTH))
        connection.shutdown(socket.SHUT_WR)
        assert read(connection, len(expected) + 1) == expected


def test_a_close_in_mid_put_poisons_the_key_until_a_whole_put(server, name):
    abandon_put(server, name)
    with connect(server) as connection:
        assert ask(connection, Command.EXIST, name).found
        assert ask(connection, Command.GET, name) == ReplyHeader(True, LAYOUT)
        assert connection.recv(1) == b""
    with connect(server) as connection:
        put(connection, name)
        assert ask(connection, Command.GET, name).found
        assert read(connection, 1000) == VALUE


def test_a_reset_in_mid_put_leaves_the_key_alone(server, name):
    abandon_put(server, name, reset=True)
    with connect(server) as connection:
        assert ask(connection, Command.GET, name).found
        assert read(connection, 1000) == VALUE


@pytest.mark.parametrize(
    ("change", "answered"),
    [
        ({}, True),
        ({"key": b"org/m@1@0@-3d98@float@user%alice"}, True),
        ({"key": b"m@1@0@1f@half@3"}, True),
        ({"key": b""}, False),
        ({"key": b"m@1@0@1f@half".ljust(150, b"\0")}, False),
        ({"key": b"m@1@0@1f@float16"}, False),
        ({"key": b"m@x@1@0@1f@half"}, False),
        ({"key": b"m@1@0@xyz@half"}, False),
        ({"key": b"vllm@m@1@0@1f"}, False),
        ({"key": b"m@1@0@1f@half@tag"}, False),
        ({"key": b"\xff@1@0@1f@half"}, False),
        ({"command": 0}, False),
        ({"command": 6}, False),
        ({"format": 9}, False),
        ({"dtype": 9}, False),
        ({"location": 3}, False),
    ],
)
def test_a_bad_header_closes_the_connection(server, change, answered):
    fields = {"command": 5, "length": 0, "format": 1, "dtype": 2, "location": 0, "key": b"m@1@0@1f@half"} | change
    *numbers, name = fields.values()
    with connect(server) as connection:
        connection.sendall(struct.pack("<5i16x", *numbers) + name.ljust(150))
        assert read(connection, REPLY_SIZE) == (ReplyHeader(True).pack() if answered else b"")


async def test_the_client_takes_a_poisoned_key_for_a_miss_and_can_repair_it(server):
    spec = fresh_spec()
    abandon_put(server, chunk_key(spec, key(1)))
    async with aclosing(open_store(server.url, spec)) as store:
        assert await fetch(store, key(1)) is None
        await store.put(key(1), value(2))
        assert await fetch(store, key(1)) == value(2)


@pytest.mark.parametrize("ending", ["cancel", "close"])
async def test_the_client_never_poisons_a_key(server, ending):
    spec = fresh_spec()
    async with aclosing(open_store(server.url, spec)) as store:
        await store.put(key(1), value(1))
        half_sent = asyncio.create_task(store.put(key(1), memoryview(bytes(16 * MIB))))
        await turns(3)  # each sends at most a MiB
        half_sent.cancel() if ending == "cancel" else await store.aclose()
        with pytest.raises(asyncio.CancelledError if ending == "cancel" else StoreError):
            await half_sent
    settle(server)
    async with aclosing(open_store(server.url, spec)) as store:
        assert await fetch(store, key(1)) == value(1)


KILLED_IN_MID_PUT = """
import asyncio, os, signal, sys
from asyncllm.connectors.registry import open_store
from tests.connectors.support import MIB, SPEC, key, turns, value

async def main():
    store = open_store(sys.argv[1], SPEC._replace(model=sys.argv[2]))
    await store.put(key(1), value(1))
    half_sent = asyncio.create_task(store.put(key(1), memoryview(bytes(16 * MIB))))
    await turns(3)
    os.kill(os.getpid(), signal.SIGKILL)

asyncio.run(main())
"""


async def test_a_killed_client_never_poisons_a_key(server, pytestconfig):
    spec = fresh_spec()
    child = subprocess.run([sys.executable, "-c", KILLED_IN_MID_PUT, server.url, spec.model], cwd=pytestconfig.rootpath)
    assert child.returncode == -signal.SIGKILL
    settle(server)
    async with aclosing(open_store(server.url, spec)) as store:
        assert await fetch(store, key(1)) == value(1)
