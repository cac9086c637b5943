"""Where a chunk is on LMCache's ZeroMQ server, and the session in which a client looks it up.

The server takes no key of ours: it names a chunk by hashing the prompt up to that chunk's end. So we give it a made-up
prompt, whose tokens are a digest of our key followed by zeros.

The server also never overwrites or deletes a chunk, yet we must be able to replace one that is corrupt. So the made-up
prompt's first chunk holds the first value stored, its second chunk holds the value that replaced that one, and so on.
A lookup counts the prompt's leading chunks, which is the number of versions, and the last of them is the current one.
"""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

from asyncllm.connectors.store import ProtocolError
from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.lmcache_zmq import rpc
from asyncllm.connectors.stores.lmcache_zmq.layout import Layout
from asyncllm.connectors.stores.lmcache_zmq.wire import CacheKey, Op, decode

MAX_VERSIONS = 8


class ChunkAddress(NamedTuple):
    """The chunks of a prompt that hold the versions of one value."""

    layout: Layout
    tokens: bytes  # the prompt, four bytes a token, which is padded with zeros as far as needed
    first: int  # the index of the chunk that holds the first version
    max_versions: int
    salt: str = ""


class LookupSession:
    """One lookup, and what it holds on the server until `end_sessions` frees that."""

    def __init__(self, address: ChunkAddress, chunk_size: int, spare: "LookupSession | None" = None) -> None:
        """It takes over the id of `spare`, which then needs no ending of its own."""
        self.id: str = spare.id if spare else f"asyncllm-{secrets.token_hex(12)}"
        self.address = address
        self.versions = 0
        # How many leading versions are locked. Until the lookup is answered we assume all, which is safe because the
        # server frees only the locks that this session took.
        self.locked = address.max_versions
        self.retrieved: tuple[CacheKey, int] | None = None  # the key and instance of a retrieve that has to be ended
        self._chunk_size, self._transferred = chunk_size, False

    @property
    def is_reusable(self) -> bool:
        """After a transfer the server remembers the prompt's hashes, and would use them for the next prompt too."""
        return not self.versions and not self._transferred

    def leading(self, count: int) -> CacheKey:
        return self._key(0, count, None)

    def begin_store(self) -> CacheKey:
        """The key of a new version."""
        self._transferred = True
        return self._key(self.versions, self.versions + 1, 0)

    def begin_retrieve(self) -> CacheKey:
        """The key of the current version. The retrieve frees that one's lock, so it must not be freed again."""
        self._transferred, self.locked = True, self.versions - 1
        return self._key(self.versions - 1, self.versions, 0)

    def _key(self, first: int, stop: int, worker: int | None) -> CacheKey:
        address = self.address
        start, end, most = ((address.first + index) * self._chunk_size for index in (first, stop, address.max_versions))
        tokens = address.tokens.ljust(4 * most, b"\0")
        return CacheKey(address.layout.model, tokens, start, end, self.id, worker, cache_salt=address.salt)


async def look_up(connection: TcpConnection, sessions: Sequence[LookupSession], seconds: float) -> None:
    """Count each session's versions, which locks them. The server waits up to `seconds` for its own lookup."""
    await rpc.call(connection, [(Op.LOOKUP, each.leading(each.address.max_versions), 1) for each in sessions])
    counts = await rpc.call(connection, [(Op.WAIT_FOR_LOOKUP, each.id, seconds) for each in sessions])
    for session, count in zip(sessions, counts, strict=True):
        if not count:
            raise TimeoutError(f"a lookup took over {seconds:g} s")
        first, stop = session.address.first, session.address.first + session.address.max_versions
        if not 0 <= (reached := decode(count, int)) <= stop:  # It counts from the prompt's start.
            raise ProtocolError(f"it found {reached} chunks among {stop}")
        session.versions = session.locked = max(reached - first, 0)


async def free_locks(connection: TcpConnection, sessions: Sequence[LookupSession]) -> None:
    """A repeat frees nothing."""
    frees = [(Op.FREE_LOCKS, each.leading(each.locked), 1, ()) for each in sessions if each.locked]
    ends = [(Op.END_RETRIEVE, *each.retrieved) for each in sessions if each.retrieved]
    await rpc.call(connection, [*frees, *ends])
    for session in sessions:
        session.locked, session.retrieved = 0, None


async def end_sessions(connection: TcpConnection, sessions: Sequence[LookupSession]) -> None:
    await free_locks(connection, sessions)
    await rpc.call(connection, [(Op.END_SESSION, each.id) for each in sessions])
