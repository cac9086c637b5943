"""Keeps finished turns in memory, so that a later request can go on from one without sending the chat again.

It imports little, since replicas share one store that runs in a process of its own.
"""

from collections import OrderedDict
from typing import NamedTuple, Protocol

_TURN_BYTES = 512  # what Python needs for a turn, besides its contents


class Turn(NamedTuple):
    """A request's own input and output, as its API's JSON. What came before is in the previous turn."""

    previous_id: str | None
    tenant: bytes  # a digest of the request's cache_salt
    input: bytes
    output: bytes
    response: bytes = b""  # the output in its envelope, which repeats the tools and so may be far larger
    route: str = ""  # what the replicas' router saw of the request, so that the next turn goes to the same replica

    @property
    def size(self) -> int:
        return _TURN_BYTES + len(self.input) + len(self.output) + len(self.response) + 2 * len(self.route)


class TurnStore(Protocol):
    async def put(self, turn_id: str, turn: Turn) -> None: ...

    async def get(self, turn_id: str) -> Turn | None: ...

    async def history(self, turn_id: str) -> list[Turn]:
        """The turn and all before it, oldest first, without responses or routes. Empty if any of them is gone."""

    async def delete(self, turn_id: str) -> bool: ...


class MemoryTurnStore:
    """Holds at most `capacity` bytes, and evicts the turns that were least recently used."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = 0
        self._turns: OrderedDict[str, Turn] = OrderedDict()

    async def put(self, turn_id: str, turn: Turn) -> None:
        if turn.size > self._capacity:
            return
        self._turns[turn_id] = turn
        self._size += turn.size
        await self.history(turn_id)
        while self._size > self._capacity:
            self._size -= self._turns.popitem(last=False)[1].size

    async def get(self, turn_id: str) -> Turn | None:
        return self._turns.get(turn_id)

    async def route(self, turn_id: str) -> str | None:
        return turn.route if (turn := self._turns.get(turn_id)) else None

    async def history(self, turn_id: str) -> list[Turn]:
        """Marks the turns as used, the oldest last. It must be evicted last, as the others are useless without it."""
        turns: list[Turn] = []
        wanted: str | None = turn_id
        while wanted is not None:
            if wanted not in self._turns:
                return []
            self._turns.move_to_end(wanted)
            turns.append(self._turns[wanted]._replace(response=b"", route=""))
            wanted = turns[-1].previous_id
        return turns[::-1]

    async def delete(self, turn_id: str) -> bool:
        if turn := self._turns.pop(turn_id, None):
            self._size -= turn.size
        return turn is not None
