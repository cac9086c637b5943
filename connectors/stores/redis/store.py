"""The store behind redis:// and rediss://: Redis or Valkey, one server or a cluster.

A chunk is one string, but it travels a slice to a command. redis-py copies a whole command or reply several times on
the loop, and so does the server, whose other clients wait meanwhile.
"""

import asyncio
import secrets
from collections.abc import Sequence

from asyncllm.connectors import chunk
from asyncllm.connectors.store import ChunkSpec, StoreError
from asyncllm.connectors.stores.connection import SLICE
from asyncllm.connectors.stores.redis.cluster import RedisCluster
from asyncllm.connectors.stores.redis.node import RedisNode, RedisSettings

_DRAFT_SECONDS = 120  # how long the slices of a put that broke off stay on the server


class RedisStore:
    """`timeout` bounds each command, with the connect that it may need."""

    def __init__(self, settings: RedisSettings, spec: ChunkSpec, *, timeout: float = 5.0) -> None:
        self._settings, self._spec = settings, spec
        self._prefix = f"asyncllm:{chunk.identity(spec).hex()}"
        self._server = RedisCluster(settings, timeout) if settings.cluster else RedisNode(settings, timeout)
        self._lookups, self._gets, self._puts = asyncio.Semaphore(2), asyncio.Semaphore(4), asyncio.Semaphore(2)

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return await self._exist([self._name(key) for key in keys])

    async def get(self, key: bytes, into: memoryview) -> bool:
        return await self._read(self._name(key), into.cast("B"))

    async def put(self, key: bytes, value: memoryview) -> None:
        await self._write(self._name(key), value.cast("B"))

    async def aclose(self) -> None:
        """Calls that are under way fail."""
        await self._server.aclose()

    def _name(self, key: bytes) -> str:
        return f"{self._prefix}:{{{key.hex()}}}"

    async def _exist(self, names: Sequence[str]) -> list[bool]:
        async with self._lookups:
            found = await self._server.exist(names)
        return [found.get(name, False) for name in names]

    async def _read(self, name: str, into: memoryview) -> bool:
        """A value that is replaced meanwhile may come out mixed, which the chunk's checksum shows."""
        async with self._gets:
            for start in range(0, len(into), SLICE):
                end = min(start + SLICE, len(into))
                last = end if end == len(into) else end - 1  # one byte too many shows a value that is too long
                try:
                    part = await self._server.command("GETRANGE", name, start, last)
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
                await self._server.command("SET", name, bytes(value), *(["EX", str(ttl)] if ttl else []))
                return
            await self._server.command("SET", draft, bytes(value[:SLICE]), "EX", _DRAFT_SECONDS)
            for start in range(SLICE, len(value), SLICE):
                part = bytes(value[start : start + SLICE])
                if await self._server.command("APPEND", draft, part) != start + len(part):
                    await self._server.command("DEL", draft)
                    raise StoreError("Redis evicted a chunk that was still being written")
            await self._server.command("RENAME", draft, name)
            await (self._server.command("EXPIRE", name, ttl) if ttl else self._server.command("PERSIST", name))
