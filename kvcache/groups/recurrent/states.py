"""The states that one sequence holds, and which of them each step reads and writes.

Only the *working* state is ever written twice. A step may also write *copies*, each at one position. A copy becomes a
snapshot, or is the way back if the rows behind it are taken back, or both. A *source* is read in place of the working
state, by the step that starts at its position: it is a snapshot, or the way back that was taken.

Copies take only blocks that nobody else needs. If there are none, a later request finds no snapshot there, and a
sequence that must go back starts again from the cache.
"""

from array import array
from collections.abc import Iterable

from asyncllm.kvcache.blocks import BlockPool
from asyncllm.ops.state_plan import StatePlan, StateTable


class SequenceStates:
    def __init__(self, pool: BlockPool, working: StateTable) -> None:
        """It takes over the references to the `working` state."""
        self.size = len(working)  # of one state, in blocks
        self.planned = 0  # where the next step starts
        self._pool, self._working = pool, working
        self._copies: dict[int, StateTable] = {}  # by position: those that steps in flight write
        self._sources: dict[int, StateTable] = {}  # by position
        self._reserved: list[StateTable] = []  # for the step that is being planned

    @property
    def held(self) -> int:
        return self.size * len(self._tables())

    def resume(self, position: int, snapshot: StateTable) -> None:
        """Go on from this snapshot, whose references it takes over. No step is in flight."""
        self._release(self._sources, keep=range(0))
        self._sources[position], self.planned = snapshot, position

    def reserve(self, count: int) -> None:
        """Take that many states now, for the next `plan`. The pool must have room."""
        self._reserved = [table for _ in range(count) if (table := self._take())]

    def plan(self, start: int, stop: int, undoable: int, snapshots: Iterable[int]) -> StatePlan:
        """The last `undoable` rows may be taken back. If blocks run short, ways back come before `snapshots`."""
        # To undo every row, the state before the step must survive it, so the step writes a new working state.
        if stop - undoable == start > 0 and start not in self._sources and (fresh := self._take()):
            self._sources[start], self._working = self._working, fresh
        ways_back = range(max(stop - undoable, start + 1), stop)
        copies = [(position, table) for position in dict.fromkeys([*ways_back, *snapshots]) if (table := self._take())]
        while self._reserved:
            self._pool.release(self._reserved.pop())
        self._copies.update(copies)
        self.planned = stop
        return StatePlan(self._sources.get(start, self._working if start else None), self._working, copies)

    def settle(self, computed: int, planned: int) -> bool:
        """A step is complete, and the next starts at `planned`. False if it has gone back, but has no state there."""
        is_rewound, self.planned = planned < self.planned, planned
        if is_rewound and planned in self._copies:
            self._sources[planned] = self._copies.pop(planned)
        if self._copies or self._sources:
            self._release(self._copies, keep=range(computed + 1, planned + 1))
            self._release(self._sources, keep=range(computed, planned + 1))
        return not is_rewound or planned == 0 or planned in self._sources

    def release(self) -> None:
        for table in self._tables():
            self._pool.release(table)

    def _take(self) -> "StateTable | None":
        if self._reserved:
            return self._reserved.pop()
        blocks = self._pool.take(self.size)
        return None if blocks is None else array("i", blocks)

    def _tables(self) -> list[StateTable]:
        return [self._working, *self._copies.values(), *self._sources.values(), *self._reserved]

    def _release(self, states: dict[int, StateTable], keep: range) -> None:
        for position in [position for position in states if position not in keep]:
            self._pool.release(states.pop(position))
