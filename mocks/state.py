"""What the mock holds and has seen, whichever protocol it speaks."""

from collections import Counter
from typing import TYPE_CHECKING, Literal, NamedTuple

from asyncllm.connectors.stores.lmcache_tcp.wire import ValueLayout
from asyncllm.mocks.faults import Fault, FaultInjector
from asyncllm.mocks.listener import Peer
from asyncllm.mocks.monitor import Monitor

if TYPE_CHECKING:  # it imports msgspec, which a mock of the lm:// protocol does without
    from asyncllm.mocks.blocks import Blocks

TransferMode = Literal["engine_driven", "lmcache_driven", "auto"]


class StoredValue(NamedTuple):
    layout: ValueLayout
    value: bytes | None  # None for an lm:// key that a half-sent PUT has poisoned


class Registration(NamedTuple):
    model: str
    dtype: str
    shape: tuple[int, ...]
    blocks: "Blocks | None" = None  # a client's memory, in the lmcache_driven mode


class RecordedCall(NamedTuple):
    command: str
    key: str


class ServerState(Monitor):
    def __init__(self) -> None:
        super().__init__()
        self.entries: dict[str, StoredValue] = {}
        self.calls: list[RecordedCall] = []
        self.faults: list[Fault] = []
        self.connections = 0
        # Only lmcache:// has these.
        self.registrations: dict[int, Registration] = {}
        self.sessions: dict[str, list[str]] = {}  # for each session, the keys that its lookup found
        self.locks: Counter[str] = Counter()
        self.transfer_mode: TransferMode = "engine_driven"

    def restart(self) -> None:
        with self.changing():
            for kept in (self.entries, self.registrations, self.sessions, self.locks):
                kept.clear()

    def unmap(self) -> None:
        """Let go of clients' memory, as a process does when it dies."""
        with self.changing():
            for instance, registration in self.registrations.items():
                self.registrations[instance] = registration._replace(blocks=None)

    def begin(self, peer: Peer, command: str, key: str = "") -> FaultInjector:
        """Record a call, and pick the faults that apply to it."""
        with self.changing():
            self.calls.append(RecordedCall(command, key))
            return FaultInjector(self.faults, command, peer, self)

    def store(self, key: str, entry: StoredValue) -> None:
        with self.changing():
            self.entries[key] = entry

    def evict(self, key: str | None = None) -> None:
        with self.changing():
            if key is None:
                self.entries.clear()
            else:
                self.entries.pop(key, None)
