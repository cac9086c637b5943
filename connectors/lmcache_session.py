"""A chunk's name on LMCache's ZeroMQ server, and what a client owes the server once it has looked that name up.

The server names a chunk by hashing its tokens, and never overwrites or deletes one. So it is given a made-up prompt
that depends only on our key. That prompt's first chunk holds the first value stored, its second the value that
replaced that one, and so on: one lookup counts the versions, and the last is current.
"""

import secrets
from collections.abc import Sequence
from hashlib import sha256

from asyncllm.connectors import lmcache_rpc as rpc
from asyncllm.connectors.connection import Connection
from asyncllm.connectors.lmcache_wire import Context, Key, Op, decode
from asyncllm.connectors.store import ProtocolError

MAX_VERSIONS = 8


class Session:
    def __init__(self, context: Context, chunk_size: int, key: bytes) -> None:
        self.id = f"asyncllm-{secrets.token_hex(12)}"
        self.instance = context.instance_id
        self.versions = 0
        self.locked = MAX_VERSIONS  # until the lookup is answered; the server frees only what it found
        self.retrieved: Key | None = None
        self._model, self._chunk_size = context.model_name, chunk_size
        self._digest = sha256(key).digest()

    def leading(self, count: int) -> Key:
        return self._key(0, count, None)

    def version(self, index: int) -> Key:
        return self._key(index, index + 1, 0)

    def _key(self, first: int, stop: int, worker: int | None) -> Key:
        start, end = first * self._chunk_size, stop * self._chunk_size
        return Key(self._model, self._digest.ljust(4 * end, b"\0"), start, end, self.id, worker)


async def look_up(connection: Connection, sessions: Sequence[Session], seconds: float) -> None:
    await rpc.call(connection, [(Op.LOOKUP, each.leading(MAX_VERSIONS), 1) for each in sessions])
    counts = await rpc.call(connection, [(Op.WAIT_FOR_LOOKUP, each.id, seconds) for each in sessions])
    for session, count in zip(sessions, counts, strict=True):
        if not count:
            raise TimeoutError(f"a lookup took over {seconds:g} s")
        if not 0 <= (versions := decode(count, int)) <= MAX_VERSIONS:
            raise ProtocolError(f"it found {versions} chunks among {MAX_VERSIONS}")
        session.versions = session.locked = versions


async def end(connection: Connection, sessions: Sequence[Session]) -> None:
    """Free the sessions' locks, then the sessions. Once a session has ended, a repeat frees nothing."""
    frees: list[rpc.Request] = [(Op.FREE_LOCKS, each.leading(each.locked), 1, []) for each in sessions if each.locked]
    frees += [(Op.END_RETRIEVE, each.retrieved, each.instance) for each in sessions if each.retrieved]
    await rpc.call(connection, frees)
    for session in sessions:
        session.locked, session.retrieved = 0, None
    await rpc.call(connection, [(Op.END_SESSION, each.id) for each in sessions])
