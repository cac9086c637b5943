import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from asyncllm.connectors.stores.lmcache_tcp.wire import Command, RequestHeader, ValueLayout
from asyncllm.mocks import MockLmcacheServer
from tests.connectors.support import NAME, ask, connect


def test_it_restarts_empty_on_the_same_port():
    server = MockLmcacheServer()
    assert not server.stop()
    with pytest.raises(RuntimeError, match="no port"):
        _ = server.url
    with server, connect(server) as connection:
        url = server.url
        connection.sendall(RequestHeader(Command.PUT, NAME, ValueLayout(2)).pack() + b"kv")
        server.wait_until(lambda: server.chunks == {NAME: b"kv"})
        with pytest.raises(RuntimeError, match="already running"):
            server.start()
        assert [server.stop(), server.stop()] == [True, False]
    with server, connect(server) as connection:
        assert server.url == url
        assert not ask(connection, Command.EXIST, NAME).found


def test_an_unknown_transfer_mode_is_named():
    with pytest.raises(ValueError, match=r"'fast'.*engine_driven, lmcache_driven, auto"):
        MockLmcacheServer(scheme="lmcache", transfer_mode="fast")


async def test_waits_time_out(mock):
    with pytest.raises(TimeoutError):
        mock.wait_until(lambda: mock.chunks, timeout=0.01)
    with pytest.raises(TimeoutError):
        await mock.until(lambda: mock.chunks, timeout=0.01)


async def test_a_change_wakes_both_kinds_of_waiter(mock):
    def seen():
        return mock.seen("health")

    with ThreadPoolExecutor(1) as pool, connect(mock) as connection:
        waiters = asyncio.gather(mock.until(seen), asyncio.wrap_future(pool.submit(mock.wait_until, seen)))
        await asyncio.sleep(0)
        assert not waiters.done()
        ask(connection)
        await asyncio.wait_for(waiters, 10)
