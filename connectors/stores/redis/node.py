"""One Redis or Valkey server: commands with a deadline, and errors that never show the password."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from redis.asyncio import Redis, SSLConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.credentials import UsernamePasswordCredentialProvider
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import MovedError, RedisError, ResponseError

from asyncllm.connectors.store import StoreError
from asyncllm.connectors.stores import SLICE_BYTES

_PIPELINE_BATCH = 256
_USE_CLUSTER = "it is part of a cluster; add ?cluster=true to the URL"

Argument = str | bytes | int
Command = tuple[Argument, ...]
NodeInfo = dict[str, Any] | StoreError | None


@dataclass(frozen=True)
class RedisSettings:
    host: str
    port: int
    database: int = 0
    username: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    tls: bool = False
    ca_file: str | None = None
    cluster: bool = False
    ttl: int | None = None


class UnreachableError(StoreError):
    """The server refused the connection, or stalled."""


class WrongNodeError(StoreError):
    """The key belongs to another node of a cluster."""


def checked(reply: Any) -> Any:
    """Raises a pipeline's reply if it is an error."""
    if isinstance(reply, StoreError):
        raise reply
    return reply


class RedisNode:
    """`timeout` bounds each command, with the connect that it may need."""

    def __init__(self, settings: RedisSettings, timeout: float) -> None:
        self._settings, self._timeout = settings, timeout
        self._name = f"Redis server at {settings.host}:{settings.port}"
        self._client = _make_client(settings)
        self._deadlines: set[asyncio.Timeout] = set()
        self._idle = asyncio.Event()
        self._closed = False
        self._tls: ssl.SSLContext | None = None
        self._making_tls = asyncio.Lock()
        self._refuses_info = False

    async def command(self, *arguments: Argument) -> Any:
        async with self._guarded():
            return await self._client.execute_command(*arguments)

    async def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        """The replies, in order. A command that the server refuses has a StoreError in its reply's place."""
        replies: list[Any] = []
        for start in range(0, len(commands), _PIPELINE_BATCH):
            async with self._guarded():
                batch = self._client.pipeline(transaction=False)
                for command in commands[start : start + _PIPELINE_BATCH]:
                    batch.execute_command(*command)
                replies += await batch.execute(raise_on_error=False)
        if moved := next((reply for reply in replies if isinstance(reply, MovedError)), None):
            raise self._explain(moved)
        return [self._explain(reply) if isinstance(reply, ResponseError) else reply for reply in replies]

    async def info(self, *sections: str) -> list[NodeInfo]:
        """What INFO says, in a list with one item for each node. It is None if the user may not run that."""
        if self._refuses_info:  # Each try would be one more entry in the server's log of refusals.
            return [None]
        (info,) = await self.pipeline([("INFO", *sections)])
        if isinstance(info, StoreError):
            self._refuses_info = "permission" in str(info) or "unknown command" in str(info)
            return [None]
        if info.get("cluster_enabled") and not self._settings.cluster:
            raise StoreError(f"{self._name}: {_USE_CLUSTER}")
        return [info]

    async def primaries(self) -> list["RedisNode"]:
        """The nodes that together have every key."""
        if (await self.command("INFO", "cluster")).get("cluster_enabled"):
            raise StoreError(f"{self._name}: {_USE_CLUSTER}")
        return [self]

    async def aclose(self) -> None:
        """Commands that are under way fail."""
        self._closed = True
        if self._deadlines:  # Expire the commands first, or redis-py would reconnect to retry them.
            self._idle.clear()
            for deadline in self._deadlines:
                if not deadline.expired():
                    deadline.reschedule(0)
            await self._idle.wait()
        with suppress(RedisError, OSError):
            await self._client.aclose()

    @asynccontextmanager
    async def _guarded(self) -> AsyncIterator[None]:
        if self._closed:
            raise self._explain(None)
        deadline = asyncio.timeout(self._timeout)
        self._deadlines.add(deadline)
        try:
            async with deadline:
                if self._settings.tls and self._tls is None:
                    await self._make_tls()
                yield
        except (RedisError, OSError) as error:
            raise self._explain(error) from None  # The original error may quote the password.
        finally:
            self._deadlines.remove(deadline)
            if not self._deadlines:
                self._idle.set()

    async def _make_tls(self) -> None:
        """Load the certificates on a thread, since redis-py would block the event loop to do it.

        redis-py reuses a TLS context with the same settings for as long as one is alive, so we only have to keep ours.
        """
        async with self._making_tls:
            if self._tls is None:
                unused = SSLConnection(ssl_ca_certs=self._settings.ca_file, ssl_check_hostname=True)
                self._tls = await asyncio.to_thread(unused.ssl_context.get)

    def _explain(self, error: Exception | None) -> StoreError:
        settings, server = self._settings, self._name
        if self._closed:
            return StoreError(f"{server}: the store is closed")
        if isinstance(error, TimeoutError):
            return UnreachableError(f"{server}: the server stalled for {self._timeout:g} s")
        if isinstance(error, MovedError):
            advice = "a key has moved" if settings.cluster else _USE_CLUSTER
            return WrongNodeError(f"{server}: {advice}")
        text = str(error).partition(", with args")[0]  # A server echoes an unknown command's arguments, even AUTH's.
        for secret in filter(None, (settings.password, settings.username)):
            text = text.replace(secret, "***")
        kind = UnreachableError if isinstance(error, RedisConnectionError | OSError) else StoreError
        return kind(f"{server}: {text or type(error).__name__}")


def _make_client(settings: RedisSettings) -> Any:
    options: dict[str, Any] = {
        "host": settings.host,
        "port": settings.port,
        "db": settings.database,
        "protocol": 2,
        "socket_read_size": SLICE_BYTES,
        "socket_connect_timeout": None,  # the command's deadline covers it
        "socket_timeout": None,  # redis-py would use wait_for, which on Python 3.11 can swallow a cancellation
        "retry": Retry(NoBackoff(), 1, (RedisConnectionError,)),  # A connection may have died in the pool.
    }
    if settings.username or settings.password:  # Unlike a plain password, a provider stays out of redis-py's reprs.
        options["credential_provider"] = UsernamePasswordCredentialProvider(settings.username, settings.password)
    if settings.tls:
        options |= {"ssl": True, "ssl_ca_certs": settings.ca_file, "ssl_check_hostname": True}
    return Redis(**options)
