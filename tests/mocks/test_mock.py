import asyncio
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, nullcontext, suppress

import psutil
import pytest

from asyncllm.connectors.registry import open_store
from asyncllm.connectors.stores.lmcache_tcp.wire import REPLY_SIZE, Command, Layout, Request
from asyncllm.mocks import MockLmcacheServer
from asyncllm.mocks.listener import Listener
from tests import lmcache_server
from tests.connectors.support import SPEC, ask, connect, fetch, key, read, value

NAME = "model@1@0@1@half"


def resources():
    return set(threading.enumerate()), psutil.Process().num_fds()


def test_a_thousand_starts_and_stops_race_with_connects(caplog):
    before = resources()
    # Bound but never listening, this keeps the port from going to anyone else while the mock is down.
    with socket.socket() as reservation, ThreadPoolExecutor(4) as pool:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        server = MockLmcacheServer(reservation.getsockname()[1])

        def visit():
            with suppress(ConnectionError, TimeoutError), socket.socket() as connection:
                connection.settimeout(0.05)  # a SYN that meets a closing listener can be dropped, and is resent late
                connection.connect(("127.0.0.1", server.port))
                connection.sendall(Request(Command.HEALTH, NAME).pack())
                connection.recv(REPLY_SIZE)

        for _ in range(1000):
            racers = [pool.submit(visit)]
            server.start()
            with connect(server) as witness:
                assert ask(witness).found
                racers += [pool.submit(visit), pool.submit(visit)]
                rival = pool.submit(server.stop)
                assert server.stop() + rival.result(30) == 1
                assert witness.recv(1) == b""
            for racer in racers:
                racer.result(30)
    assert resources() == before
    assert server.connections == 0
    assert not caplog.records


class HeldInHandoff(Listener):
    """A stopper that has read the published run is held until the other has read it too, if the other can."""

    barrier = None

    @property
    def _published(self):
        run = self._slot
        if self.barrier:
            with suppress(threading.BrokenBarrierError):
                self.barrier.wait()
        return run

    @_published.setter
    def _published(self, run):
        self._slot = run


def owners_among_two_stoppers(*, atomic):
    listener = HeldInHandoff(handler=None, port=0)
    listener.start(prepare=lambda: None)
    run = listener._published
    close, closes = run.close, []
    run.close = lambda: (closes.append(run), run.closed.set())
    if not atomic:
        listener._handoff = nullcontext()
    listener.barrier = threading.Barrier(2, timeout=0.5 if atomic else 30)
    with ThreadPoolExecutor(2) as pool:
        owners = sum(pool.map(lambda _: listener.stop(), range(2)))
    close()
    assert len(closes) == owners
    return owners


def test_two_stoppers_held_inside_the_handoff_have_one_owner():
    assert owners_among_two_stoppers(atomic=True) == 1


def test_the_barrier_exposes_an_exchange_that_is_not_atomic():
    assert owners_among_two_stoppers(atomic=False) == 2


def test_the_stopper_that_loses_waits_for_the_one_that_won(mock, monkeypatch):
    run, closing, release = mock._listener._published, threading.Event(), threading.Event()
    close = run.close
    monkeypatch.setattr(run, "close", lambda: (closing.set(), release.wait(30), close()))
    with ThreadPoolExecutor(2) as pool:
        winner = pool.submit(mock.stop)
        closing.wait(30)
        loser = pool.submit(lambda: (mock.stop(), run._socket.fileno()))
        with suppress(TimeoutError):
            loser.result(0.1)
        release.set()
    assert winner.result()
    assert loser.result() == (False, -1)


def test_it_restarts_empty_on_the_same_port():
    server = MockLmcacheServer()
    assert not server.stop()
    with pytest.raises(RuntimeError, match="no port"):
        _ = server.url
    with server, connect(server) as connection:
        url = server.url
        connection.sendall(Request(Command.PUT, NAME, Layout(2)).pack() + b"kv")
        server.wait_until(lambda: server.chunks == {NAME: b"kv"})
        with pytest.raises(RuntimeError, match="already running"):
            server.start()
        assert [server.stop(), server.stop()] == [True, False]
    with server, connect(server) as connection:
        assert server.url == url
        assert not ask(connection, Command.EXIST, NAME).found


def test_a_start_on_a_taken_port_leaves_nothing_behind(mock):
    before = resources()
    with pytest.raises(OSError, match="in use"):
        MockLmcacheServer(mock.port).start()
    assert resources() == before


@pytest.mark.parametrize(("kind", "seconds"), [("stall", 0), ("delay", 3600)])
def test_a_stop_ends_calls_that_are_held(mock, kind, seconds):
    mock.inject(kind, seconds=seconds)
    with connect(mock) as connection:
        connection.sendall(Request(Command.GET, NAME).pack())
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
        connection.sendall(Request(Command.HEALTH, NAME).pack())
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


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_a_missing_real_server_skips_except_under_ci(monkeypatch, tmp_path, ci, outcome):
    monkeypatch.setattr(lmcache_server, "VENV", tmp_path)
    monkeypatch.setenv("CI", ci)
    outcomes = (pytest.skip.Exception, pytest.fail.Exception)
    with pytest.raises(outcomes, match="lmcache-install") as caught, lmcache_server.real_lmcache_server():
        pass
    assert caught.type is outcome
