"""Large strings in Redis, which are moved one slice to a command.

A larger command would stall our event loop, on which redis-py copies it several times, and would stall the server's
other clients too. So that no reader sees half a value, a write appends its slices to a temporary key, and then renames
that. All of this needs only EXISTS, GETRANGE, SET, APPEND, RENAME, EXPIRE, PERSIST and DEL, which may be all that a
user's ACL allows.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from asyncllm.connectors.store import PartialOutageError, StoreError
from asyncllm.connectors.stores import SLICE_BYTES
from asyncllm.connectors.stores.redis.cluster import RedisCluster
from asyncllm.connectors.stores.redis.names import temporary_name
from asyncllm.connectors.stores.redis.node import Command, RedisNode, checked

TEMPORARY_SECONDS = 120  # the TTL of the temporary key, which is left behind if a write is interrupted


def use(name: str) -> Command:
    """The cheapest command that counts as a use of a key, as EXISTS does not. Its reply is empty for a missing key."""
    return ("GETRANGE", name, 0, 0)


class RedisStrings:
    def __init__(self, server: RedisNode | RedisCluster, ttl: int | None) -> None:
        self._server, self._ttl = server, ttl
        self._lookups, self._reads, self._writes = asyncio.Semaphore(2), asyncio.Semaphore(4), asyncio.Semaphore(2)

    async def look_up(self, commands: Sequence[Command]) -> list[bool]:
        """Whether each command found its key."""
        return [bool(reply) for reply in await self.ask(commands)]

    async def ask(self, commands: Sequence[Command]) -> list[Any]:
        """The replies. That for a key of another type, or whose node of a cluster is down, is None."""
        async with self._lookups:
            replies = await self._server.pipeline(commands)
        return [None if isinstance(reply, PartialOutageError) else string_or_none(reply) for reply in replies]

    async def read(self, name: str, into: memoryview, beside: Sequence[Command] = ()) -> list[Any] | None:
        """None for a miss. Otherwise the replies to `beside`, which are sent with the first slice to save a round trip.

        A value that is replaced between two slices comes out mixed. The object's checksum catches that.
        """
        replies: list[Any] = []
        async with self._reads:
            for start in range(0, len(into), SLICE_BYTES):
                end = min(start + SLICE_BYTES, len(into))
                # The range includes `last`. The final slice asks for one byte more, to detect a value that is too long.
                last = end if end == len(into) else end - 1
                part, *more = await self._server.pipeline([("GETRANGE", name, start, last), *(() if start else beside)])
                if not isinstance(part := string_or_none(part), bytes) or len(part) != end - start:
                    return None
                into[start:end] = part
                replies += more
        return replies

    async def write(
        self, name: str, value: memoryview, before: Sequence[Command] = (), after: Sequence[Command] = ()
    ) -> None:
        """`before` runs before the server has any of the value, and `after` once it has it under its name."""
        ttl = self._ttl
        async with self._writes:
            # Slices are copied because a transport may go on sending after the call is cancelled.
            if len(value) <= SLICE_BYTES:
                return await self._write_whole(name, bytes(value), before, after)
            temporary = temporary_name(name)
            await self._send(*before, ("SET", temporary, bytes(value[:SLICE_BYTES]), "EX", TEMPORARY_SECONDS))
            for start in range(SLICE_BYTES, len(value), SLICE_BYTES):
                part = bytes(value[start : start + SLICE_BYTES])
                if await self._server.command("APPEND", temporary, part) != start + len(part):
                    await self._server.command("DEL", temporary)
                    raise StoreError("Redis evicted a chunk that was still being written")
            await self._send(("RENAME", temporary, name), ("EXPIRE", name, ttl) if ttl else ("PERSIST", name), *after)

    async def _write_whole(self, name: str, value: bytes, before: Sequence[Command], after: Sequence[Command]) -> None:
        write: Command = ("SET", name, value, *(("EX", self._ttl) if self._ttl else ()))
        replies = await self._server.pipeline([*before, write, *after])
        *failed_before, failed = (isinstance(reply, StoreError) for reply in replies[: len(before) + 1])
        if any(failed_before) and not failed:  # A full server can refuse one command, and then find room for the next.
            await self._server.command("DEL", name)
        for reply in replies:
            checked(reply)

    async def _send(self, *commands: Command) -> None:
        for reply in await self._server.pipeline(commands):
            checked(reply)


def string_or_none(reply: Any) -> Any:
    """A key of another type is a miss, which the next write repairs."""
    return None if isinstance(reply, StoreError) and "WRONGTYPE" in str(reply) else checked(reply)
