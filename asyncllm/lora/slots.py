"""Decides which adapter each LoRA slot holds, and which requests wait for one. It has no tensors, event loop or clock.

A request reaches the scheduler only once its adapter is in a slot, and it keeps that slot until it ends, even if it is
preempted. So the scheduler knows nothing of adapters, and requests for the base model never wait behind these.

Waiting requests are served by their `order`, lowest first:

- A request whose adapter is already in a slot joins that slot.
- Otherwise it takes the least recently used slot that is idle and not pinned, and its adapter is loaded there.
- If no slot is idle, the request waits, and the least recently used slot that is not pinned is closed to the requests
  behind it. That slot becomes idle when its present requests end, so a popular adapter can't starve the others.
  Meanwhile, the requests behind it may still join the other slots.

A slot that has just been given an adapter is an exception: it admits every request that is then waiting for that
adapter, even if it is the slot to be closed. Without this, requests that alternate between two adapters over one slot
would run one at a time, with a reload before each.
"""

import heapq
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from asyncllm.types.errors import EngineGenerateError, VLLMValidationError
from asyncllm.types.lora_request import Adapter

RequestT = TypeVar("RequestT", bound=Hashable)


@dataclass(eq=False)
class _Slot(Generic[RequestT]):
    index: int
    digest: bytes | None = None  # of the adapter that it holds or is loading
    loading: bool = False
    requests: dict[RequestT, Adapter] = field(default_factory=dict)


class Slots(Generic[RequestT]):
    def __init__(
        self,
        count: int,
        load: Callable[[int, Adapter], None],
        start: Callable[[RequestT, int], None],
        fail: Callable[[RequestT, EngineGenerateError], None],
    ) -> None:
        """The owner must answer each call of `load` by calling `loaded` later, and each of `fail` by calling `leave`.

        `start` is called with a request and its slot's index once its adapter is ready.
        """
        self.count = count
        self._load, self._start, self._fail = load, start, fail
        self._slots = [_Slot[RequestT](index) for index in range(count)]  # least recently used first
        self._waiting: dict[RequestT, Adapter] = {}
        # The waiting requests are also indexed by their adapter's digest, and kept in a heap by their order.
        # One that stops waiting stays in the heap until it comes to the top, or until the heap is rebuilt.
        self._waiting_by_digest: dict[bytes | None, dict[RequestT, tuple[int, int]]] = {}
        self._queue: list[tuple[tuple[int, int], int, RequestT]] = []
        self._arrivals = itertools.count()  # breaks ties in the heap, since requests can't be compared
        self._assigned: dict[RequestT, _Slot[RequestT]] = {}
        self._pins: dict[int, bytes] = {}  # the digest of each pinned adapter, by its id
        self._changed = False  # `grant` is called before every step, and has work to do only after a change

    def enter(self, request: RequestT, adapter: Adapter, order: tuple[int, int]) -> None:
        """Queue a request. A later `grant` gives it a slot."""
        self._waiting[request], self._changed = adapter, True
        self._waiting_by_digest.setdefault(adapter.digest, {})[request] = order
        heapq.heappush(self._queue, (order, next(self._arrivals), request))

    def leave(self, request: RequestT) -> None:
        """Forget a request that has ended, whether it had a slot, was waiting, or never entered."""
        if slot := self._assigned.pop(request, None):
            del slot.requests[request]
            self._changed = True
        elif request in self._waiting:
            self._stop_waiting(request)
            self._changed = True

    def pin(self, adapter: Adapter) -> None:
        """A pinned adapter is never evicted from its slot. Pinning does not itself load it into one."""
        pins = self._pins | {adapter.lora_int_id: adapter.digest}
        if len(pins) > self.count:
            raise VLLMValidationError(f"all {self.count} slots are pinned: raise max_loras", parameter="lora_id")
        self._pins, self._changed = pins, True

    def unpin(self, lora_id: int) -> bool:
        self._changed = True
        return self._pins.pop(lora_id, None) is not None

    def grant(self) -> None:
        """Give a slot to each waiting request that can have one, by the policy at the top of this file."""
        if not self._changed:
            return
        self._changed = False
        by_digest = {slot.digest: slot for slot in self._slots}
        closed: _Slot[RequestT] | None = None
        reloaded = set()  # the slots that get a new adapter in this call
        while self._waiting and closed is None:
            request = self._queue[0][2]
            if (adapter := self._waiting.get(request)) is None:
                heapq.heappop(self._queue)
                continue
            if (slot := by_digest.get(adapter.digest)) is None:
                if not (unpinned := [one for one in self._slots if one.digest not in self._pins.values()]):
                    reason = f"adapter {adapter.lora_name!r} can't run, as all {self.count} slots are pinned"
                    self._stop_waiting(request)
                    self._fail(request, EngineGenerateError(f"{reason}: raise max_loras"))
                elif slot := next((one for one in unpinned if not one.requests and not one.loading), None):
                    by_digest.pop(slot.digest, None)
                    by_digest[adapter.digest], slot.digest, slot.loading = slot, adapter.digest, True
                    reloaded.add(slot)
                    self._load(slot.index, adapter)
                else:
                    closed = unpinned[0]
            if slot is not None:
                self._assign(request, slot)
        self._join_open_slots([slot for slot in self._slots if slot is not closed or slot in reloaded])

    def loaded(self, index: int, error: BaseException | None = None) -> None:
        """A slot's load has ended. Start its requests, or fail them if there is an `error`."""
        slot = next(one for one in self._slots if one.index == index)
        slot.loading, self._changed = False, True
        if error is not None:
            slot.digest = None
        for request in list(slot.requests):
            if error is None:
                self._start(request, index)
            else:
                self._fail(request, EngineGenerateError(str(error)))

    # A metrics scrape may call the next two on another thread, so they iterate over copies.

    def running(self) -> list[Adapter]:
        """The adapter of each request that has been started."""
        return [one for slot in list(self._slots) if not slot.loading for one in list(slot.requests.values())]

    def waiting(self) -> list[Adapter]:
        """The adapter of each request that waits for a slot, or for its slot to load."""
        loading = [one for slot in list(self._slots) if slot.loading for one in list(slot.requests.values())]
        return loading + list(self._waiting.values())

    def _join_open_slots(self, slots: list[_Slot[RequestT]]) -> None:
        """Requests whose adapter is in one of `slots` need not wait behind one for which there is no slot."""
        waiting = self._waiting_by_digest
        joining = [(order, request, slot) for slot in slots for request, order in waiting.get(slot.digest, {}).items()]
        for _, request, slot in sorted(joining, key=lambda entry: entry[0]):
            self._assign(request, slot)

    def _stop_waiting(self, request: RequestT) -> Adapter:
        adapter = self._waiting.pop(request)
        del self._waiting_by_digest[adapter.digest][request]
        if not self._waiting_by_digest[adapter.digest]:
            del self._waiting_by_digest[adapter.digest]
        if len(self._queue) > 2 * len(self._waiting):
            self._queue = sorted(entry for entry in self._queue if entry[2] in self._waiting)
        return adapter

    def _assign(self, request: RequestT, slot: _Slot[RequestT]) -> None:
        self._assigned[request], slot.requests[request] = slot, self._stop_waiting(request)
        self._slots.remove(slot)
        self._slots.append(slot)
        if not slot.loading:
            self._start(request, slot.index)
