"""A chunk's name on LMCache's ZeroMQ server, and what a client owes the server once it has looked that name up.

The server names a chunk by hashing its tokens, and never overwrites or deletes one. So it is given a made-up prompt
that depends only on our key. That prompt's first chunk holds the first value stored, its second the value that
replaced that one, and so on: one lookup counts the versions, and the last is current.
"""

import secrets
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from asyncllm.connectors.store import ProtocolError
from asyncllm.connectors.stores.connection import Connection
from asyncllm.connectors.stores.lmcache_zmq import rpc
from asyncllm.connectors.stores.lmcache_zmq.wire import Context, Key, Op, decode

MAX_VERSIONS = 8


class Place(NamedTuple):
    """The chunks of a prompt that hold the versions of one value."""

    tokens: bytes  # four bytes each; zeros follow as far as needed
    first: int
    room: int
    salt: str = ""


def made_up_place(key: bytes) -> Place:
    return Place(sha256(key).digest(), 0, MAX_VERSIONS)


class Session:
    def __init__(self, context: Context, chunk_size: int, place: Place) -> None:
        self.id = f"asyncllm-{secrets.token_hex(12)}"
        self.instance = context.instance_id
        self.place = place
        self.versions = 0
        self.locked = place.room  # until the lookup is answered; the server frees only what it found
        self.retrieved: Key | None = None
        self._model, self._chunk_size = context.model_name, chunk_size

    def leading(self, count: int) -> Key:
        return self._key(0, count, None)

    def version(self, index: int) -> Key:
        return self._key(index, index + 1, 0)

    def _key(self, first: int, stop: int, worker: int | None) -> Key:
        start, end = ((self.place.first + index) * self._chunk_size for index in (first, stop))
        tokens = self.place.tokens.ljust(4 * end, b"\0")
        return Key(self._model, tokens, start, end, self.id, worker, cache_salt=self.place.salt)


async def look_up(connection: Connection, sessions: Sequence[Session], seconds: float) -> None:
    await rpc.call(connection, [(Op.LOOKUP, each.leading(each.place.room), 1) for each in sessions])
    counts = await rpc.call(connection, [(Op.WAIT_FOR_LOOKUP, each.id, seconds) for each in sessions])
    for session, count in zip(sessions, counts, strict=True):
        if not count:
            raise TimeoutError(f"a lookup took over {seconds:g} s")
        first, room = session.place.first, session.place.room
        if not 0 <= (reached := decode(count, int)) <= first + room:  # it counts from the start of the prompt
            raise ProtocolError(f"it found {reached} chunks among {first + room}")
        session.versions = session.locked = max(reached - first, 0)


async def end(connection: Connection, sessions: Sequence[Session]) -> None:
    """Free the sessions' locks, then the sessions. Once a session has ended, a repeat frees nothing."""
    frees: list[rpc.Request] = [(Op.FREE_LOCKS, each.leading(each.locked), 1, []) for each in sessions if each.locked]
    frees += [(Op.END_RETRIEVE, each.retrieved, each.instance) for each in sessions if each.retrieved]
    await rpc.call(connection, frees)
    for session in sessions:
        session.locked, session.retrieved = 0, None
    await rpc.call(connection, [(Op.END_SESSION, each.id) for each in sessions])
