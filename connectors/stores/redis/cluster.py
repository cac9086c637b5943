"""A Redis cluster, in which a node that is dead or stalled costs only its own keys.

We don't use redis-py's cluster client. When a node fails, it makes every command wait while it reloads the map from
hash slots to nodes, and it may ask the stalled node for that map. Here a node that has failed is marked as down, and
its keys fail at once. Only a background task talks to it, with a growing back-off, until it answers again.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from redis.crc import key_slot

from asyncllm.connectors.store import PartialOutageError, StoreError
from asyncllm.connectors.stores.redis.node import (
    Argument,
    Command,
    NodeInfo,
    RedisNode,
    RedisSettings,
    UnreachableError,
    WrongNodeError,
)
from asyncllm.connectors.tiers.breaker import CircuitBreaker

logger = logging.getLogger(__name__)

# Shorter than a tier's deadline, so that the other nodes' answers still count when one stalls.
NODE_SECONDS = 1.0

_Result = TypeVar("_Result")
_Address = tuple[str, int]


class RedisCluster:
    """It has the same methods as a `RedisNode`. A command goes to the node that owns its first key."""

    def __init__(self, settings: RedisSettings, timeout: float) -> None:
        self._settings, self._timeout = settings, min(timeout, NODE_SECONDS)
        self._nodes: dict[_Address, RedisNode] = {}
        self._owners: list[tuple[range, _Address]] = []  # each range of hash slots, with its node
        self._down: dict[_Address, CircuitBreaker] = {}
        self._probes: dict[_Address, asyncio.Task[None]] = {}
        self._mapping = asyncio.Lock()
        self._closed = False

    async def command(self, *arguments: Argument) -> Any:
        async def send() -> Any:
            return await self._ask(self._owner(str(arguments[1])), lambda node: node.command(*arguments))

        return await self._with_map(send)

    async def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        """The reply to a command whose node is down is a PartialOutageError. If that is all of them, it is raised."""
        return await self._with_map(lambda: self._pipeline(commands))

    async def info(self, *sections: str) -> list[NodeInfo]:
        """The item of a node that is down is a PartialOutageError."""

        async def ask(address: _Address) -> list[NodeInfo]:
            try:
                return await self._ask(address, lambda node: node.info(*sections))
            except PartialOutageError as error:
                return [error]

        answers = await self._with_map(lambda: _gather([ask(address) for address in self._addresses()]))
        return [info for (info,) in answers]

    async def primaries(self) -> list[RedisNode]:
        await self._map_slots()
        return [self._node(address) for address in self._addresses()]

    async def aclose(self) -> None:
        self._closed = True
        if probes := [probe for probe in self._probes.values() if probe.cancel()]:
            await asyncio.wait(probes)
        for node in list(self._nodes.values()):
            await node.aclose()

    async def _pipeline(self, commands: Sequence[Command]) -> list[Any]:
        places = defaultdict(list)
        for place, command in enumerate(commands):
            places[self._owner(str(command[1]))].append(place)
        replies: list[Any] = [None] * len(commands)

        async def ask(owner: _Address | None, own: list[int]) -> None:
            try:
                answers = await self._ask(owner, lambda node: node.pipeline([commands[place] for place in own]))
            except PartialOutageError as error:
                answers = [error] * len(own)
            for place, answer in zip(own, answers, strict=True):
                replies[place] = answer

        await _gather([ask(owner, own) for owner, own in places.items()])
        if replies and all(isinstance(reply, PartialOutageError) for reply in replies):
            raise replies[0]
        return replies

    def _addresses(self) -> list[_Address]:
        return list(dict.fromkeys(owner for _, owner in self._owners))

    async def _with_map(self, call: Callable[[], Awaitable[_Result]]) -> _Result:
        """Make the call. If the slot map is missing or out of date, load it, and make the call again."""
        if self._owners:
            with suppress(WrongNodeError):
                return await call()
        stale = self._owners
        async with self._mapping:
            if self._owners is stale:
                await self._map_slots()
        return await call()

    async def _map_slots(self) -> None:
        known = dict.fromkeys([*self._nodes, (self._settings.host, self._settings.port)])
        *preferred, last = sorted(known, key=lambda address: address in self._down)
        for address in preferred:
            with suppress(UnreachableError):
                return await self._map_slots_by(address)
        await self._map_slots_by(last)

    async def _map_slots_by(self, address: _Address) -> None:
        slots = await self._node(address).command("CLUSTER", "SLOTS")
        # A node that does not know its own host leaves it out.
        self._owners = [
            (range(first, last + 1), (host.decode() if host else address[0], port))
            for first, last, (host, port, *_), *_ in slots
        ]

    def _owner(self, name: str) -> _Address | None:
        slot = key_slot(name.encode())
        return next((owner for slots, owner in self._owners if slot in slots), None)

    def _node(self, address: _Address) -> RedisNode:
        if self._closed:
            raise StoreError("Redis cluster: the store is closed")
        if address not in self._nodes:
            self._nodes[address] = RedisNode(replace(self._settings, host=address[0], port=address[1]), self._timeout)
        return self._nodes[address]

    async def _ask(self, address: _Address | None, call: Callable[[RedisNode], Awaitable[_Result]]) -> _Result:
        if address is None:
            raise WrongNodeError("Redis cluster: no node has a key's slot")
        node = self._node(address)
        if address not in self._down:
            try:
                return await call(node)
            except UnreachableError as error:
                if address not in self._down:
                    logger.warning("A node of the cluster is down, so its chunks are misses: %r", str(error))
                    self._down[address] = CircuitBreaker()
        elif not self._down[address].wait_seconds and address not in self._probes:
            self._probes[address] = asyncio.create_task(self._probe(address), name="asyncllm-redis-probe")
        kind = StoreError if all(owner in self._down for _, owner in self._owners) else PartialOutageError
        raise kind(f"Redis server at {address[0]}:{address[1]}: it is down")

    async def _probe(self, address: _Address) -> None:
        try:
            await self._node(address).command("PING")
        except StoreError:
            self._down[address].fail(transfer=False)
            with suppress(StoreError):  # A replica may have taken the node's place.
                await self._map_slots()
        else:
            del self._down[address]
            logger.info("The cluster's node at %s:%d works again", *address)
        finally:
            del self._probes[address]


def open_server(settings: RedisSettings, timeout: float) -> RedisNode | RedisCluster:
    return RedisCluster(settings, timeout) if settings.cluster else RedisNode(settings, timeout)


async def _gather(calls: Sequence[Awaitable[_Result]]) -> list[_Result]:
    """Unlike `asyncio.gather`, it leaves no call running when it raises."""
    results = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
