import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from asyncllm.ranks import tickets
from asyncllm.ranks.tickets import SECRET_BYTES, Ticket

SECONDS = 20


class Leader:
    """Admits the holders of its two tickets, on a thread."""

    def __init__(self, stack):
        self._stack, self._is_over = stack, False
        self.tickets, listener = [Ticket.draw(), Ticket.draw()], stack.enter_context(tickets.listen("127.0.0.1"))
        self.address = listener.getsockname()
        self.admitted = stack.enter_context(ThreadPoolExecutor()).submit(
            tickets.admit, listener, self.tickets, self._check
        )
        stack.callback(self.give_up)

    def _check(self):
        if self._is_over:
            raise TimeoutError

    def give_up(self):
        self._is_over = True

    def stranger(self, words=b""):
        connection = self._stack.enter_context(socket.create_connection(self.address, SECONDS))
        connection.sendall(words)
        return connection

    def follower(self, index):
        return self._stack.enter_context(tickets.connect(self.address, self.tickets[index]))

    def ends(self):
        return [self._stack.enter_context(connection) for connection in self.admitted.result(SECONDS)]


@pytest.fixture
def leader():
    with ExitStack() as stack:
        yield Leader(stack)


def test_connections_come_in_the_order_of_their_tickets_and_send_at_once(leader):
    second, first = leader.follower(1), leader.follower(0)
    ends = leader.ends()
    assert [end.getpeername() for end in ends] == [first.getsockname(), second.getsockname()]
    for connection in (first, second, *ends):
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        assert connection.gettimeout() is None


def test_a_wrong_or_used_secret_gets_nothing(leader):
    assert leader.stranger(bytes(SECRET_BYTES)).recv(1) == b""
    leader.follower(0)
    assert leader.stranger(leader.tickets[0].followers_secret).recv(1) == b""
    leader.follower(1)
    assert len(leader.ends()) == 2


def test_strangers_hold_nobody_up(leader):
    waiting = [leader.stranger(), leader.stranger(b"GET /")]
    leader.stranger().close()
    with leader.stranger(b"a") as reset:
        reset.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    leader.follower(0)
    leader.follower(1)
    assert len(leader.ends()) == 2
    assert [one.recv(1) for one in waiting] == [b""] * 2


def test_a_secret_may_come_in_pieces(leader):
    secret, answer = leader.tickets[0]
    slow = leader.stranger(secret[:5])
    leader.follower(1)  # the first piece has been read by now
    slow.sendall(secret[5:])
    assert (slow.recv(SECRET_BYTES), len(leader.ends())) == (answer, 2)


def test_only_so_many_strangers_may_wait(leader, monkeypatch):
    monkeypatch.setattr(tickets, "MOST_UNPROVEN", 3)
    oldest, *_ = [leader.stranger() for _ in range(4)]
    assert oldest.recv(1) == b""


def test_a_leader_that_gives_up_hangs_up(leader):
    follower = leader.follower(0)
    leader.give_up()
    assert isinstance(leader.admitted.exception(SECONDS), TimeoutError)
    assert follower.recv(1) == b""


@pytest.mark.parametrize("answer", [b"", bytes(SECRET_BYTES)])
def test_a_follower_refuses_a_leader_without_the_secret(answer):
    with tickets.listen("127.0.0.1") as listener, ThreadPoolExecutor() as threads:
        connecting = threads.submit(tickets.connect, listener.getsockname(), Ticket.draw())
        with listener.accept()[0] as connection:
            connection.recv(SECRET_BYTES)
            connection.sendall(answer)
        with pytest.raises(ConnectionError, match="is not rank 0"):
            connecting.result().close()
