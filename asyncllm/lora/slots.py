"""Which adapter each slot holds, and who waits for one. A state machine: no tensors, loop or clock.

A request reaches the scheduler only once it has a slot, and keeps that to its end, through any preemption. So the
scheduler knows nothing of adapters, and those that wait here are in no other request's way.
"""

import heapq
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from asyncllm.types.errors import EngineGenerateError, VLLMValidationError
from asyncllm.types.lora_request import Adapter

User = TypeVar("User", bound=Hashable)


@dataclass(eq=False)
class _Slot(Generic[User]):
    index: int
    digest: bytes | None = None
    loading: bool = False
    users: dict[User, Adapter] = field(default_factory=dict)


class Slots(Generic[User]):
    def __init__(
        self,
        count: int,
        load: Callable[[int, Adapter], None],
        start: Callable[[User, int], None],
        fail: Callable[[User, EngineGenerateError], None],
    ) -> None:
        """`load` must lead to a later call of `loaded`, and `fail` to one of `leave`."""
        self.count = count
        self._load, self._start, self._fail = load, start, fail
        self._slots = [_Slot[User](index) for index in range(count)]  # the one that was joined longest ago first
        self._waiting: dict[User, Adapter] = {}
        # The same users, by adapter and in a heap by rank, from which those who have gone drop lazily.
        self._wanted: dict[bytes | None, dict[User, tuple[int, int]]] = {}
        self._line: list[tuple[tuple[int, int], int, User]] = []
        self._arrivals = itertools.count()
        self._seated: dict[User, _Slot[User]] = {}
        self._pins: dict[int, bytes] = {}
        self._changed = False

    def enter(self, user: User, adapter: Adapter, rank: tuple[int, int]) -> None:
        self._waiting[user], self._changed = adapter, True
        self._wanted.setdefault(adapter.digest, {})[user] = rank
        heapq.heappush(self._line, (rank, next(self._arrivals), user))

    def leave(self, user: User) -> None:
        if slot := self._seated.pop(user, None):
            del slot.users[user]
            self._changed = True
        elif user in self._waiting:
            self._stop_waiting(user)
            self._changed = True

    def pin(self, adapter: Adapter) -> None:
        """Once it has a slot, it keeps it."""
        pins = self._pins | {adapter.lora_int_id: adapter.digest}
        if len(pins) > self.count:
            raise VLLMValidationError(f"all {self.count} slots are pinned: raise max_loras", parameter="lora_id")
        self._pins, self._changed = pins, True

    def unpin(self, lora_id: int) -> bool:
        self._changed = True
        return self._pins.pop(lora_id, None) is not None

    def grant(self) -> None:
        """Seat those who can be, by rank. For the first who can't, one slot takes nobody new until it is free."""
        if not self._changed:
            return
        self._changed = False
        holding = {slot.digest: slot for slot in self._slots}
        draining: _Slot[User] | None = None
        fresh = set()  # these take all who wait for them now, or two adapters in turn would run a request at a time
        while self._waiting and draining is None:
            user = self._line[0][2]
            if (adapter := self._waiting.get(user)) is None:
                heapq.heappop(self._line)
                continue
            if (slot := holding.get(adapter.digest)) is None:
                if not (movable := [one for one in self._slots if one.digest not in self._pins.values()]):
                    reason = f"adapter {adapter.lora_name!r} can't run, as all {self.count} slots are pinned"
                    self._stop_waiting(user)
                    self._fail(user, EngineGenerateError(f"{reason}: raise max_loras"))
                elif slot := next((one for one in movable if not one.users and not one.loading), None):
                    holding.pop(slot.digest, None)
                    holding[adapter.digest], slot.digest, slot.loading = slot, adapter.digest, True
                    fresh.add(slot)
                    self._load(slot.index, adapter)
                else:
                    draining = movable[0]
            if slot is not None:
                self._seat(user, slot)
        open_slots = [slot for slot in self._slots if slot is not draining or slot in fresh]
        behind = [(rank, user, slot) for slot in open_slots for user, rank in self._wanted.get(slot.digest, {}).items()]
        for _, user, slot in sorted(behind, key=lambda entry: entry[0]):
            self._seat(user, slot)

    def loaded(self, index: int, error: BaseException | None = None) -> None:
        slot = next(one for one in self._slots if one.index == index)
        slot.loading, self._changed = False, True
        if error is not None:
            slot.digest = None
        for user in list(slot.users):
            if error is None:
                self._start(user, index)
            else:
                self._fail(user, EngineGenerateError(str(error)))

    def running(self) -> list[Adapter]:
        """A request's adapter, for each that has been started; `waiting` has the others."""
        return [one for slot in list(self._slots) if not slot.loading for one in list(slot.users.values())]

    def waiting(self) -> list[Adapter]:
        loading = [one for slot in list(self._slots) if slot.loading for one in list(slot.users.values())]
        return loading + list(self._waiting.values())

    def _stop_waiting(self, user: User) -> Adapter:
        adapter = self._waiting.pop(user)
        del self._wanted[adapter.digest][user]
        if not self._wanted[adapter.digest]:
            del self._wanted[adapter.digest]
        if len(self._line) > 2 * len(self._waiting):
            self._line = sorted(entry for entry in self._line if entry[2] in self._waiting)
        return adapter

    def _seat(self, user: User, slot: _Slot[User]) -> None:
        self._seated[user], slot.users[user] = slot, self._stop_waiting(user)
        self._slots.remove(slot)
        self._slots.append(slot)
        if not slot.loading:
            self._start(user, slot.index)
