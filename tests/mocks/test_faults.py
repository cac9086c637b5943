"""What each kind of injected fault does to a call."""

import time
from contextlib import aclosing

import pytest

from asyncllm.connectors.registry import open_store
from asyncllm.connectors.stores.lmcache_tcp.wire import REPLY_SIZE, Command, RequestHeader
from asyncllm.mocks import MockLmcacheServer
from tests.connectors.support import NAME, SPEC, ask, connect, fetch, key, read, value


@pytest.mark.parametrize(("kind", "seconds"), [("stall", 0), ("delay", 3600)])
def test_a_stop_ends_calls_that_are_held(mock, kind, seconds):
    mock.inject(kind, seconds=seconds)
    with connect(mock) as connection:
        connection.sendall(RequestHeader(Command.GET, NAME).pack())
        mock.wait_until(lambda: mock.seen("get") == [NAME])
        assert mock.stop()
        assert connection.recv(1) == b""


def test_a_delay(mock):
    mock.inject("delay", seconds=0.05)
    with connect(mock) as connection:
        start = time.monotonic()
        assert ask(connection).found
        assert time.monotonic() - start >= 0.05


@pytest.mark.parametrize(("at", "arrives"), [(None, 18), (0, 0), (0.25, 9)])
def test_a_cut(mock, at, arrives):
    mock.inject("cut", at=at)
    with connect(mock) as connection:
        connection.sendall(RequestHeader(Command.HEALTH, NAME).pack())
        assert len(read(connection, REPLY_SIZE)) == arrives


@pytest.mark.parametrize("on", ["connect", "health"])
def test_a_refusal_is_a_reset(mock, on):
    mock.inject("refuse", on=on, nth=1)
    with pytest.raises(ConnectionResetError), connect(mock) as connection:
        ask(connection)
    with connect(mock) as connection:
        assert ask(connection).found


@pytest.mark.parametrize(
    ("on", "nth", "struck"), [("get", 2, [2]), ("get", range(3, 9), [3, 4]), ("put", None, [1, 2, 3, 4])]
)
async def test_corruption_flips_one_bit_of_the_chosen_calls(mock, on, nth, struck):
    mock.inject("corrupt", on=on, nth=nth)
    async with aclosing(open_store(mock.url, SPEC)) as store:
        await store.put(key(1), value(1))
        for call in range(1, 5):
            difference = int.from_bytes(await fetch(store, key(1))) ^ int.from_bytes(value(1))
            assert difference.bit_count() == (call in struck)


async def test_eviction(mock):
    async with aclosing(open_store(mock.url, SPEC)) as store:
        keys = [key(number) for number in range(3)]
        for each in keys:
            await store.put(each, value(1))
        mock.inject("evict", on="get")
        assert await store.contains(keys) == [True, True, True]
        assert await fetch(store, keys[0]) is None
        mock.evict(mock.seen("put")[1])
        assert await store.contains(keys) == [False, False, True]
        mock.evict()
        assert mock.chunks == {}


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("explode", {}, "unknown fault"),
        ("cut", {"on": "GET"}, "can't strike"),
        ("corrupt", {"on": "connect"}, "can't strike"),
        ("cut", {"nth": 0}, "counts from 1"),
        ("cut", {"at": 1}, "below 1"),
        ("delay", {}, "takes seconds"),
        ("stall", {"seconds": 1}, "takes seconds"),
    ],
)
def test_a_fault_that_could_not_do_what_it_says_is_refused(kind, options, cause):
    with pytest.raises(ValueError, match=cause):
        MockLmcacheServer().inject(kind, **options)
