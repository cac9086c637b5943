"""The lm:// client against a server that misbehaves."""

import asyncio
import tracemalloc
from contextlib import aclosing

import pytest

from asyncllm.connectors.store import StoreError
from asyncllm.connectors.stores.lmcache_tcp.store import LmcacheTcpStore
from asyncllm.connectors.stores.lmcache_tcp.wire import REQUEST_SIZE, ReplyHeader, ValueLayout
from tests.connectors.support import MIB, SPEC, fetch, key, value

CALLS = {
    "get": lambda store: fetch(store, key(1)),
    "exist": lambda store: store.contains([key(1)]),
    "put": lambda store: store.put(key(1), memoryview(bytes(32 * MIB))),  # more than the sockets can buffer
}


def client(port, host="127.0.0.1", timeout=30):
    return aclosing(LmcacheTcpStore(host, port, SPEC, timeout=timeout))


@pytest.fixture
async def store(mock):
    """Holds keys 1 and 2, and one pooled connection."""
    async with client(mock.port) as store:
        for number in (1, 2):
            await store.put(key(number), value(number))
        yield store


async def test_a_server_that_is_down_is_an_error_until_it_is_up(mock):
    mock.stop()
    async with client(mock.port, host="localhost") as store:
        with pytest.raises(StoreError, match=f"localhost:{mock.port}.*refused"):
            await store.contains([key(1)])
        mock.start()
        assert await store.contains([key(1)]) == [False]


async def test_a_restart_loses_no_call(mock, store):
    await asyncio.gather(*(fetch(store, key(1)) for _ in range(4)))
    for call, result in {"get": None, "exist": [False], "put": None}.items():
        mock.stop()
        mock.start()
        assert await CALLS[call](store) == result
    assert [len(chunk) for chunk in mock.chunks.values()] == [32 * MIB]


async def test_calls_in_turn_share_one_connection(mock, store):
    assert await fetch(store, key(1)) == value(1)
    assert await fetch(store, key(3)) is None
    assert len(mock.seen("connect")) == 1


async def test_gets_overlap_up_to_a_bound(mock, store):
    stall = mock.inject("stall", on="get")
    gets = asyncio.gather(*(fetch(store, key(1)) for _ in range(20)))
    await mock.until(lambda: stall.hits >= 4)
    assert await store.contains([key(1)]) == [True]
    stall.clear()
    assert await gets == [value(1)] * 20
    assert len(mock.seen("connect")) == 5


async def test_gets_do_not_queue_behind_puts(mock, store):
    stall = mock.inject("stall", on="put")
    puts = asyncio.gather(*(store.put(key(number), value(number)) for number in range(10, 30)))
    await mock.until(lambda: stall.hits >= 2)
    assert await asyncio.wait_for(fetch(store, key(1)), 10) == value(1)
    assert len(mock.chunks) == 2
    stall.clear()
    await puts
    assert len(mock.chunks) == 22


@pytest.mark.parametrize(("call", "at"), [("get", 0), ("get", 0.5), ("exist", 0), ("put", 0.1)])
async def test_a_stall_meets_the_deadline(mock, store, call, at):
    stall = mock.inject("stall", on=call, at=at)
    async with client(mock.port, timeout=0.1) as impatient:
        with pytest.raises(StoreError, match=r"stalled for 0\.1 s"):
            await asyncio.wait_for(CALLS[call](impatient), 10)
        stall.clear()
        await mock.until(lambda: mock.connections == 1)  # only the other client's
    assert await fetch(store, key(1)) == value(1)


async def test_a_late_reply_is_never_taken_for_the_next(mock, store):
    stall = mock.inject("stall", on="get", nth=1)
    first = asyncio.create_task(fetch(store, key(1)))
    await mock.until(lambda: stall.hits)
    first.cancel()
    await asyncio.wait([first])
    stall.clear()
    assert await fetch(store, key(2)) == value(2)


@pytest.mark.parametrize(
    ("kind", "call"), [("cut", "get"), ("cut", "exist"), ("cut", "put"), ("refuse", "get"), ("corrupt", "exist")]
)
async def test_a_broken_exchange_is_an_error_and_the_next_starts_afresh(mock, store, kind, call):
    fault = mock.inject(kind, on=call)
    with pytest.raises(StoreError):
        await CALLS[call](store)
    fault.clear()
    connects = len(mock.seen("connect"))
    assert await fetch(store, key(1)) == value(1)
    assert len(mock.seen("connect")) == connects + 1


async def test_a_reply_that_has_begun_is_not_asked_for_again(mock, store):
    mock.inject("cut", on="get", nth=1)
    with pytest.raises(StoreError, match="closed the connection"):
        await fetch(store, key(1))


async def test_a_put_that_the_server_drops_is_an_error(mock, store):
    mock.inject("evict", on="put")
    with pytest.raises(StoreError, match="did not keep"):
        await store.put(key(3), value(3))


async def test_closing_fails_the_calls_under_way_and_those_queued(mock, store):
    stall = mock.inject("stall", on="get")
    gets = asyncio.gather(*(fetch(store, key(1)) for _ in range(6)), return_exceptions=True)
    await mock.until(lambda: stall.hits == 4)
    await store.aclose()
    for error in await asyncio.wait_for(gets, 10):
        assert isinstance(error, StoreError)
        assert "store is closed" in str(error)


@pytest.mark.parametrize("call", ["get", "exist"])
async def test_a_huge_announced_length_is_neither_allocated_nor_awaited(listener, call):
    loop = asyncio.get_running_loop()
    async with client(listener.getsockname()[1]) as store:
        outcome = asyncio.gather(CALLS[call](store), return_exceptions=True)
        with (await loop.sock_accept(listener))[0] as peer:
            await loop.sock_recv(peer, REQUEST_SIZE)
            tracemalloc.start()
            peer.sendall(ReplyHeader(True, ValueLayout(2**31 - 1)).pack())
            (result,) = await asyncio.wait_for(outcome, 10)
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
    assert result is None if call == "get" else isinstance(result, StoreError)
    assert peak < MIB


async def test_values_are_not_copied(real_tcp):
    sent, received = value(1, 8 * MIB), memoryview(bytearray(8 * MIB))
    async with client(real_tcp.port) as store:
        tracemalloc.start()
        await store.put(key(1), sent)
        await store.get(key(1), received)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert received == sent
    assert peak < MIB // 4
