"""Scripted faults: which calls they apply to, and what they do to a transfer. Both protocols use them."""

import asyncio
from collections.abc import AsyncIterator, Collection, Container
from dataclasses import dataclass
from typing import Literal, get_args

from asyncllm.mocks.listener import Peer
from asyncllm.mocks.monitor import Monitor

Kind = Literal["delay", "stall", "cut", "corrupt", "evict", "refuse"]
COMMANDS = ("put", "get", "exist", "health")


@dataclass(eq=False)
class Fault:
    """A fault that `inject` has set. `calls` counts the calls of its commands, and `hits` those that it applied to."""

    kind: Kind
    on: Collection[str]
    nth: Container[int] | None
    seconds: float
    at: float
    _monitor: Monitor
    calls: int = 0
    hits: int = 0
    cleared: bool = False

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise ValueError(f"unknown fault {self.kind!r}; choose from {', '.join(get_args(Kind))}")
        known = (*COMMANDS, "connect") if self.kind in ("delay", "stall", "refuse") else COMMANDS
        if not self.on or not set(self.on) <= set(known):
            raise ValueError(f"{self.kind} can't strike on={self.on!r}; choose from {', '.join(known)}")
        if not 0 <= self.at < 1:
            raise ValueError(f"at must be at least 0 and below 1, not {self.at}")
        if (self.kind == "delay") != (self.seconds > 0):
            raise ValueError(f"a delay, and only a delay, takes seconds above 0; {self.kind} got {self.seconds}")

    def clear(self) -> None:
        """Switch the fault off, and let the calls that it stalls go on."""
        with self._monitor.changing():
            self.cleared = True


class FaultInjector:
    """Applies faults to one call. A protocol reads and writes that call's bytes through it."""

    def __init__(self, faults: list[Fault], command: str, peer: Peer, monitor: Monitor) -> None:
        """This updates each fault's counts, so the caller must hold the monitor's lock."""
        self._peer, self._monitor = peer, monitor
        self._faults: list[Fault] = []
        for fault in faults:
            if command in fault.on and not fault.cleared:
                fault.calls += 1
                if fault.nth is None or fault.calls in fault.nth:
                    fault.hits += 1
                    self._faults.append(fault)
        self._faults.sort(key=lambda fault: fault.at)

    def has(self, kind: Kind) -> bool:
        return any(fault.kind == kind for fault in self._faults)

    def corrupted(self, data: bytes, index: int) -> bytes:
        if not data or not self.has("corrupt"):
            return data
        return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]

    async def read(self, count: int) -> bytes:
        """Returns fewer than `count` bytes if the client closes the connection."""
        data = bytearray()
        for fault in self._faults:
            data += await self._peer.read(int(count * fault.at) - len(data))
            await self._interrupt(fault)
        return bytes(data + await self._peer.read(count - len(data)))

    async def write(self, data: bytes) -> None:
        async for part in self.parts(len(data)):
            await self._peer.write(memoryview(data)[part])

    async def parts(self, count: int) -> AsyncIterator[slice]:
        """Splits a transfer of `count` bytes at the faults, and applies each between two parts."""
        done = 0
        for fault in self._faults:
            yield slice(done, done := int(count * fault.at))
            await self._interrupt(fault)
        yield slice(done, count)

    async def _interrupt(self, fault: Fault) -> None:
        match fault.kind:
            case "delay":
                await asyncio.sleep(fault.seconds)
            case "stall":
                await self._monitor.until(lambda: fault.cleared)
            case "cut":
                raise ConnectionAbortedError
            case "refuse":
                self._peer.reset_on_close()
                raise ConnectionAbortedError
