"""The store behind redis:// and rediss://: Redis or Valkey, one server or a cluster.

A chunk is one string, but it travels a slice to a command. redis-py copies a whole command or reply several times on
the loop, and so does the server, whose other clients wait meanwhile.
"""

import asyncio
import secrets
import ssl
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from redis.asyncio import Redis, RedisCluster, SSLConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.credentials import UsernamePasswordCredentialProvider
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import MovedError, RedisClusterException, RedisError

from asyncllm.connectors import chunk
from asyncllm.connectors.connection import SLICE
from asyncllm.connectors.store import ChunkSpec, StoreError

_LOOKUP_BATCH = 256
_DRAFT_SECONDS = 120  # how long the slices of a put that broke off stay on the server
_FAILURES = (RedisError, RedisClusterException, OSError)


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


class RedisStore:
    """`timeout` bounds each command, with the connect that it may need."""

    def __init__(self, settings: RedisSettings, spec: ChunkSpec, *, timeout: float = 5.0) -> None:
        self._settings, self._spec, self._timeout = settings, spec, timeout
        self._prefix = f"asyncllm:{chunk.identity(spec).hex()}"
        self._client = _make_client(settings, timeout)
        self._lookups, self._gets, self._puts = asyncio.Semaphore(2), asyncio.Semaphore(4), asyncio.Semaphore(2)
        self._deadlines: set[asyncio.Timeout] = set()
        self._idle = asyncio.Event()
        self._closed = False
        self._tls: ssl.SSLContext | None = None
        self._making_tls = asyncio.Lock()

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return await self._exist([self._name(key) for key in keys])

    async def get(self, key: bytes, into: memoryview) -> bool:
        return await self._read(self._name(key), into.cast("B"))

    async def put(self, key: bytes, value: memoryview) -> None:
        await self._write(self._name(key), value.cast("B"))

    async def aclose(self) -> None:
        """Calls that are under way fail."""
        self._closed = True
        if self._deadlines:  # left to run, they would connect again
            self._idle.clear()
            for deadline in self._deadlines:
                if not deadline.expired():
                    deadline.reschedule(0)
            await self._idle.wait()
        with suppress(*_FAILURES):
            await self._client.aclose()

    def _name(self, key: bytes) -> str:
        return f"{self._prefix}:{{{key.hex()}}}"

    async def _exist(self, names: Sequence[str]) -> list[bool]:
        """The chunks of a cluster's dead node are misses, unless no node that was asked has answered."""
        found: dict[str, bool] = {}
        failure = None
        async with self._lookups:
            for group in await self._by_node(names):
                try:
                    found |= await self._exist_on_one_node(group)
                except StoreError as error:
                    failure = error
        if failure and (self._closed or not found):
            raise failure
        return [found.get(name, False) for name in names]

    async def _by_node(self, names: Sequence[str]) -> Iterable[Sequence[str]]:
        if not self._settings.cluster:
            return [names]
        groups = defaultdict(list)
        async with self._guarded():
            await self._client.initialize()
            for name in names:
                groups[self._client.get_node_from_key(name).name].append(name)
        return groups.values()

    async def _exist_on_one_node(self, names: Sequence[str]) -> dict[str, bool]:
        found: list[bool] = []
        for start in range(0, len(names), _LOOKUP_BATCH):
            async with self._guarded():
                batch = self._client.pipeline(transaction=False)
                for name in names[start : start + _LOOKUP_BATCH]:
                    batch.exists(name)
                found += map(bool, await batch.execute())
        return dict(zip(names, found, strict=True))

    async def _read(self, name: str, into: memoryview) -> bool:
        """A value that is replaced meanwhile may come out mixed, which the chunk's checksum shows."""
        async with self._gets:
            for start in range(0, len(into), SLICE):
                end = min(start + SLICE, len(into))
                last = end if end == len(into) else end - 1  # one byte too many shows a value that is too long
                try:
                    part = await self._command("GETRANGE", name, start, last)
                except StoreError as error:
                    if "WRONGTYPE" in str(error):
                        return False
                    raise
                if not isinstance(part, bytes) or len(part) != end - start:
                    return False
                into[start:end] = part
        return True

    async def _write(self, name: str, value: memoryview) -> None:
        ttl = self._settings.ttl
        tagged = name if "{" in name else f"{{{name}}}"  # in a cluster, the braces put a draft on its chunk's node
        draft = f"{tagged}:{secrets.token_hex(8)}"
        async with self._puts:
            # Slices are copied because a transport may go on sending after the call is cancelled.
            if len(value) <= SLICE:
                await self._command("SET", name, bytes(value), *(["EX", str(ttl)] if ttl else []))
                return
            await self._command("SET", draft, bytes(value[:SLICE]), "EX", _DRAFT_SECONDS)
            for start in range(SLICE, len(value), SLICE):
                part = bytes(value[start : start + SLICE])
                if await self._command("APPEND", draft, part) != start + len(part):
                    await self._command("DEL", draft)
                    raise self._error("it evicted a chunk that was still being written")
            await self._command("RENAME", draft, name)
            await (self._command("EXPIRE", name, ttl) if ttl else self._command("PERSIST", name))

    async def _command(self, *words: str | bytes | int) -> object:
        async with self._guarded():
            return await self._client.execute_command(*words)

    @asynccontextmanager
    async def _guarded(self) -> AsyncIterator[None]:
        if self._closed:
            raise self._error("the store is closed")
        deadline = asyncio.timeout(self._timeout)
        self._deadlines.add(deadline)
        try:
            async with deadline:
                if self._settings.tls and self._tls is None:
                    await self._make_tls()
                yield
        except _FAILURES as error:
            raise self._error(self._explain(error)) from None  # the cause may quote the password
        finally:
            self._deadlines.remove(deadline)
            if not self._deadlines:
                self._idle.set()

    async def _make_tls(self) -> None:
        """redis-py would load the certificates on the loop, unless a context with the same settings is alive."""
        async with self._making_tls:
            if self._tls is None:
                unused = SSLConnection(ssl_ca_certs=self._settings.ca_file, ssl_check_hostname=True)
                self._tls = await asyncio.to_thread(unused.ssl_context.get)

    def _explain(self, error: Exception) -> str:
        if self._closed:
            return "the store is closed"
        if isinstance(error, TimeoutError):
            return f"the server stalled for {self._timeout:g} s"
        if isinstance(error, MovedError) and not self._settings.cluster:
            return "it is part of a cluster; add ?cluster=true to the URL"
        text = str(error).partition(", with args")[0]  # a server echoes a command that it doesn't know, even AUTH
        for secret in filter(None, (self._settings.password, self._settings.username)):
            text = text.replace(secret, "***")
        return text or type(error).__name__

    def _error(self, cause: str) -> StoreError:
        return StoreError(f"Redis server at {self._settings.host}:{self._settings.port}: {cause}")


def _make_client(settings: RedisSettings, timeout: float) -> Any:
    options: dict[str, Any] = {
        "host": settings.host,
        "port": settings.port,
        "protocol": 2,
        "socket_read_size": SLICE,
        "socket_connect_timeout": timeout,
        "socket_timeout": None,  # redis-py would use wait_for, which on Python 3.11 can swallow a cancellation
        "retry": Retry(NoBackoff(), 1, (RedisConnectionError,)),  # a connection may have died in the pool
    }
    if settings.username or settings.password:  # unlike a plain password, a provider stays out of redis-py's reprs
        options["credential_provider"] = UsernamePasswordCredentialProvider(settings.username, settings.password)
    if settings.tls:
        options |= {"ssl": True, "ssl_ca_certs": settings.ca_file, "ssl_check_hostname": True}
    if settings.cluster:
        return RedisCluster(require_full_coverage=False, **options)
    return Redis(db=settings.database, **options)
