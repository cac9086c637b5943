"""A store's client, given any bytes as its server's replies.

It may raise only StoreError, even in a task of its own. Its memory is bounded, and an altered chunk never passes.
"""

import asyncio
import tracemalloc
from contextlib import aclosing, suppress
from functools import partial
from io import BytesIO
from itertools import product
from unittest.mock import patch

from asyncllm.connectors import chunk
from asyncllm.connectors.registry import open_store
from asyncllm.connectors.store import StoreError
from asyncllm.connectors.stores import SLICE_BYTES, connection_pool
from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.lmcache_tcp import store as lm
from asyncllm.connectors.stores.lmcache_zmq import zmtp
from asyncllm.connectors.stores.lmcache_zmq.wire import NOT_RETRIEVED, REFUSAL
from asyncllm.mocks import MockLmcacheServer
from tests.fuzz.chunks import KEY, SPEC, sealed
from tests.fuzz.target import Target

VALUE = sealed(KEY)
SESSIONS = [("put", "get"), ("get", "contains"), ("put", "contains", "put")]  # the input's first byte picks one


class Replay:
    """Stands in for every connection, with no socket behind it."""

    def __init__(self, replies, _family, _timeout):
        self._replies, self.received = replies, 0

    async def receive(self, into):
        self.received += (count := self._replies.readinto(into))
        if count < len(into):
            raise ConnectionError

    async def send(self, _): ...

    async def connect(self, _): ...

    def reset_on_close(self, _): ...

    def close(self): ...


async def converse(url, session):
    """Returns how many calls failed."""
    tasks, failed = [], 0

    def keep_task(loop, coroutine, **options):
        tasks.append(asyncio.Task(coroutine, loop=loop, **options))
        return tasks[-1]

    asyncio.get_running_loop().set_task_factory(keep_task)
    async with aclosing(open_store(url, SPEC)) as store:
        for call in session:
            try:
                await make_call(store, call)
            except StoreError:
                failed += 1
    for task in tasks:
        with suppress(StoreError, OSError, asyncio.CancelledError):
            task.result()
    return failed


async def make_call(store, call):
    if call == "put":
        await store.put(KEY, memoryview(VALUE))
    elif call == "contains":
        assert [type(found) for found in await store.contains([KEY, KEY[::-1]])] == [bool, bool]
    elif await store.get(KEY, into := memoryview(bytearray(len(VALUE)))) and chunk.verify(SPEC, KEY, into):
        assert into == VALUE


def check(scheme, data):
    replies = BytesIO(data)
    session = SESSIONS[int.from_bytes(replies.read(1)) % len(SESSIONS)]
    tracemalloc.start()
    try:
        with patch.object(connection_pool, "TcpConnection", partial(Replay, replies)):
            failed = asyncio.run(converse(f"{scheme}://127.0.0.1:1", session))
        assert tracemalloc.get_traced_memory()[1] < 2 * SLICE_BYTES, "a buffer was sized by the peer"
    finally:
        tracemalloc.stop()
    return failed


def seeds(scheme):
    """The replies of the mock server."""
    receive, heard = TcpConnection.receive, bytearray()

    async def record(connection, into):
        await receive(connection, into)
        heard.extend(into)

    modes = ["engine_driven", "lmcache_driven"] if scheme == "lmcache" else ["engine_driven"]
    for (number, session), mode in product(enumerate(SESSIONS), modes):
        heard[:] = [number]
        server = MockLmcacheServer(scheme=scheme, transfer_mode=mode)
        with server, patch.object(TcpConnection, "receive", record):
            asyncio.run(converse(server.url, session))
        assert check(scheme, bytes(heard)) == 0
        yield bytes(heard)


def trust_a_value_s_length():
    receive_replies = lm._receive_replies

    async def receive_and_allocate(connection, count):
        replies = await receive_replies(connection, count)
        bytearray(min(replies[0].layout.length, 4 * SLICE_BYTES))
        return replies

    return patch.object(lm, "_receive_replies", receive_and_allocate)


LM = Target(partial(check, "lm"), partial(seeds, "lm"), trust_a_value_s_length)
LMCACHE = Target(
    partial(check, "lmcache"),
    partial(seeds, "lmcache"),
    lambda: patch.object(zmtp, "SMALL_FRAME", 2**64),
    [REFUSAL, NOT_RETRIEVED, zmtp.header(2**22, more=False), zmtp.header(2**62, more=True)],
)
