"""Connects the followers to the leader over TCP.

What the connections carry is pickled, so a stranger at either end could run code. Each connection therefore has a
ticket of two random secrets, which only the leader and that follower know. Each side sends one, and checks the other.
"""

import hmac
import secrets
import selectors
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self

from asyncllm.ranks.channels import PULSE_SECONDS

SECRET_BYTES = 32
MOST_UNPROVEN = 128  # connections that have shown no ticket yet. Strangers must not use up the process's descriptors
CONNECT_SECONDS = 30


class Ticket(NamedTuple):
    """Good for one connection."""

    followers_secret: bytes
    leaders_secret: bytes

    @classmethod
    def draw(cls) -> Self:
        return cls(secrets.token_bytes(SECRET_BYTES), secrets.token_bytes(SECRET_BYTES))


def listen(host: str) -> socket.socket:
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def connect(address: tuple[str, int], ticket: Ticket) -> socket.socket:
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.create_connection(address, CONNECT_SECONDS))
        connection.sendall(ticket.followers_secret)
        answer = b""
        while len(answer) < SECRET_BYTES and (more := connection.recv(SECRET_BYTES - len(answer))):
            answer += more
        if not hmac.compare_digest(answer, ticket.leaders_secret):
            raise ConnectionError(f"what listens at {address[0]}, port {address[1]}, is not rank 0")
        on_failure.pop_all()
    return _for_messages(connection)


def admit(listener: socket.socket, tickets: Sequence[Ticket], check: Callable[[], object]) -> list[socket.socket]:
    """A connection for each ticket, in their order. `check` is called all the while, and raises to end the wait."""
    admitted: dict[Ticket, socket.socket] = {}
    with _Lobby(listener) as lobby, ExitStack() as on_failure:
        while len(admitted) < len(tickets):
            check()
            for connection, secret in lobby.arrivals():
                unused = (one for one in tickets if one not in admitted)
                if ticket := next((one for one in unused if hmac.compare_digest(secret, one.followers_secret)), None):
                    admitted[ticket] = on_failure.enter_context(connection)
                    _for_messages(connection).sendall(ticket.leaders_secret)
                else:
                    connection.close()
        on_failure.pop_all()
    return [admitted[ticket] for ticket in tickets]


def _for_messages(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else a step could wait 40 ms to be sent
    return connection


class _Lobby:
    """Reads from all new connections at once, so that a silent one holds up no other."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener, self._selector = listener, selectors.DefaultSelector()
        self._heard: dict[socket.socket, bytes] = {}  # the oldest first
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in self._heard:
            connection.close()
        self._selector.close()

    def arrivals(self) -> list[tuple[socket.socket, bytes]]:
        """Waits a moment, and hands over each connection that has sent as much as a secret, or has ended."""
        ready = {key.fileobj for key, _ in self._selector.select(PULSE_SECONDS)}
        ended = [connection for connection in self._heard if connection in ready and not self._read(connection)]
        arrived = [(connection, self._leave(connection)) for connection in ended]
        if self._listener in ready:
            self._accept()
        return arrived

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):  # it has gone again
            connection, _ = self._listener.accept()
            self._selector.register(connection, selectors.EVENT_READ)
            self._heard[connection] = b""
        if len(self._heard) > MOST_UNPROVEN:
            self._leave(oldest := next(iter(self._heard)))
            oldest.close()

    def _read(self, connection: socket.socket) -> bool:
        """Whether more of its secret is to come."""
        try:
            more = connection.recv(SECRET_BYTES - len(self._heard[connection]), socket.MSG_DONTWAIT)
        except OSError:
            return False
        self._heard[connection] += more
        return bool(more) and len(self._heard[connection]) < SECRET_BYTES

    def _leave(self, connection: socket.socket) -> bytes:
        self._selector.unregister(connection)
        return self._heard.pop(connection)
