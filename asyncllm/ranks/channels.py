"""The connections between the leader and one follower. Both ends are our own processes, so messages are pickled."""

import contextlib
import pickle
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

PULSE_SECONDS = 0.25
PULSE = b"\0"


class Channel:
    """For one thread at a time. Once the other end has gone, calls raise `EOFError` or `OSError`."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._stream = connection, connection.makefile("rwb")

    def send(self, message: object) -> None:
        self.send_bytes(pickle.dumps(message))

    def send_bytes(self, data: bytes | memoryview) -> None:
        """Either a message that is pickled already, or what the other end takes with `receive_into`."""
        self._connection.sendall(data)

    def receive(self) -> Any:
        return pickle.load(self._stream)

    def receive_into(self, view: memoryview) -> None:
        if self._stream.readinto(view) != len(view):
            raise EOFError("the connection has closed")

    def close(self) -> None:
        self._stream.close()
        self._connection.close()


class Channels(NamedTuple):
    """Each kind of traffic has a connection of its own, so that none waits behind another."""

    steps: Channel  # also carries the messages of the start
    gathers: Channel
    scatters: Channel
    pulse: socket.socket  # the follower sends PULSE every PULSE_SECONDS, and text if it fails

    @classmethod
    def over(cls, connections: Sequence[socket.socket]) -> Self:
        steps, gathers, scatters, pulse = connections
        return cls(Channel(steps), Channel(gathers), Channel(scatters), pulse)

    def hang_up(self) -> None:
        """Wakes every thread that waits on one of them, at both ends."""
        for connection in (*(channel._connection for channel in self[:3]), self.pulse):
            with contextlib.suppress(OSError):  # it may be closed already
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for channel in self:
            channel.close()


CONNECTIONS = len(Channels._fields)
