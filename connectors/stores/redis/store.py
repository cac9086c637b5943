"""The store behind redis:// and rediss://: Redis or Valkey, one server or a cluster.

A chunk is one Redis string, but each command moves only one slice of it. A larger command would stall our event loop,
on which redis-py copies it several times, and would stall the server's other clients too. So that no reader sees half
a chunk, a put appends its slices to a temporary key, and then renames that.
"""

import asyncio
import secrets
from collections.abc import Sequence

from asyncllm.connectors import chunk
from asyncllm.connectors.objects import ObjectStore
from asyncllm.connectors.store import ChunkSpec, StoreError
from asyncllm.connectors.stores import SLICE_BYTES
from asyncllm.connectors.stores.redis.cluster import RedisCluster
from asyncllm.connectors.stores.redis.node import RedisNode, RedisSettings

_TEMPORARY_SECONDS = 120  # the TTL of the temporary key, which is left behind if a put is interrupted


class RedisStore(ObjectStore):
    """`timeout` bounds each command, with the connect that it may need."""

    def __init__(self, settings: RedisSettings, spec: ChunkSpec, *, timeout: float = 5.0) -> None:
        self._settings, self._spec = settings, spec
        self._prefix = f"asyncllm:{chunk.identity(spec).hex()}"
        self._server = RedisCluster(settings, timeout) if settings.cluster else RedisNode(settings, timeout)
        self._lookups, self._gets, self._puts = asyncio.Semaphore(2), asyncio.Semaphore(4), asyncio.Semaphore(2)

    async def connect(self) -> str:
        await self.contains([bytes(32)])
        return "Redis"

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
        """A value that is replaced between two slices comes out mixed. The chunk's checksum catches that."""
        async with self._gets:
            for start in range(0, len(into), SLICE_BYTES):
                end = min(start + SLICE_BYTES, len(into))
                # The range includes `last`. The final slice asks for one byte more, to detect a value that is too long.
                last = end if end == len(into) else end - 1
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
        # A cluster picks a key's node by the part in braces. RENAME needs both of its keys on the same node.
        tagged = name if "{" in name else f"{{{name}}}"
        temporary = f"{tagged}:{secrets.token_hex(8)}"
        async with self._puts:
            # Slices are copied because a transport may go on sending after the call is cancelled.
            if len(value) <= SLICE_BYTES:
                await self._server.command("SET", name, bytes(value), *(["EX", str(ttl)] if ttl else []))
                return
            await self._server.command("SET", temporary, bytes(value[:SLICE_BYTES]), "EX", _TEMPORARY_SECONDS)
            for start in range(SLICE_BYTES, len(value), SLICE_BYTES):
                part = bytes(value[start : start + SLICE_BYTES])
                if await self._server.command("APPEND", temporary, part) != start + len(part):
                    await self._server.command("DEL", temporary)
                    raise StoreError("Redis evicted a chunk that was still being written")
            await self._server.command("RENAME", temporary, name)
            await (self._server.command("EXPIRE", name, ttl) if ttl else self._server.command("PERSIST", name))
