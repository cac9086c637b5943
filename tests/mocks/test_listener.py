"""Starting and stopping the mock from several threads at once."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import psutil
import pytest

from asyncllm.connectors.stores.lmcache_tcp.wire import REPLY_SIZE, Command, RequestHeader
from asyncllm.mocks import MockLmcacheServer
from asyncllm.mocks.listener import Listener
from tests.connectors.support import NAME, ask, connect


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
                connection.sendall(RequestHeader(Command.HEALTH, NAME).pack())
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


def test_a_start_on_a_taken_port_leaves_nothing_behind(mock):
    before = resources()
    with pytest.raises(OSError, match="in use"):
        MockLmcacheServer(mock.port).start()
    assert resources() == before
