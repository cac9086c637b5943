"""What the server's transfer modes have in common: each registers layouts, and moves one object at a time."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress

from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.lmcache_zmq import rpc
from asyncllm.connectors.stores.lmcache_zmq.buffers import BorrowedBuffer, Consumer
from asyncllm.connectors.stores.lmcache_zmq.layout import Layout
from asyncllm.connectors.stores.lmcache_zmq.session import LookupSession
from asyncllm.connectors.stores.lmcache_zmq.wire import Op


class SpoiledError(Exception):
    """Another exchange has spoiled the transport. This one has sent it nothing, and can start again with the next."""


class Transport(ABC):
    confirm_delays: Sequence[float]  # the seconds to wait before each lookup that checks on a store
    _unregister_op: Op

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size  # the server's
        self.instances: dict[Layout, int] = {}  # the id that each layout is registered under, or may be

    @property
    @abstractmethod
    def description(self) -> str: ...

    @property
    def is_spoiled(self) -> bool:
        """Whether it must be replaced before another exchange begins."""
        return False

    @property
    def is_busy(self) -> bool:
        return False

    @abstractmethod
    async def register(self, connection: TcpConnection, layouts: Sequence[Layout]) -> None:
        """Raise an UnusableError if this transport doesn't work with the server. It is safe to repeat."""

    @abstractmethod
    async def store(self, connection: TcpConnection, session: LookupSession, borrowed: BorrowedBuffer) -> None:
        """Send the buffer as the session's next version. Only a lookup tells whether it was kept."""

    @abstractmethod
    async def retrieve(
        self, connection: TcpConnection, session: LookupSession, borrowed: BorrowedBuffer, consume: Consumer
    ) -> bool:
        """Pass the session's current version to `consume`, if the server still has it in our layout."""

    @abstractmethod
    def close(self) -> None:
        """Free what it holds on this host. It is safe to repeat."""

    @abstractmethod
    def free_rest(self) -> None:
        """Free what `close` kept for a copy that the server never answered. Call it only after `unregister`."""

    async def unregister(self, connection: TcpConnection) -> None:
        with suppress(rpc.UnusableError):  # The server has restarted in another mode.
            await rpc.attempt(connection, [(self._unregister_op, each) for each in self.instances.values()])

    def _instance(self, layout: Layout) -> int:
        return self.instances.setdefault(layout, secrets.randbits(62))
