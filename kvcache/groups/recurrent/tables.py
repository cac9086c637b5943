"""One sequence's blocks in a hybrid model: its KV, its working state, and the copies of that which steps write.

Only the working state is ever written twice. A copy is written once, by the step that passes its position. It then
becomes a snapshot, or is the state to go back to if the rows behind it are taken back, or both.

Copies take only blocks that nobody else needs. If there are none, a later request finds no snapshot there, and a
sequence that must go back starts again from the cache.
"""

from array import array
from bisect import bisect_right
from collections.abc import Sequence

from asyncllm.kvcache.groups.manager import Text
from asyncllm.kvcache.groups.recurrent.policy import SnapshotPolicy
from asyncllm.kvcache.groups.recurrent.snapshots import SnapshotCache
from asyncllm.kvcache.groups.retention import Retention
from asyncllm.kvcache.groups.tables import BlockTables
from asyncllm.ops.state_plan import StatePlan, StateTable

LONGEST_DRAFT = 7  # each guess takes a copy of the state


class HybridTables(BlockTables):
    def __init__(
        self,
        cache: SnapshotCache,
        policy: SnapshotPolicy,
        retentions: Sequence[Retention],
        text: Text,
        blocks: Sequence[int],
        working: StateTable,
    ) -> None:
        """It takes over the references to the KV's `blocks` and to the `working` state."""
        super().__init__(cache.pool, retentions, [blocks], [0])
        self.policy, self.message_ends = policy, policy.message_ends(text.tokens, text.prompt_length)
        self.resumed_at = 0  # the position of the last snapshot that it has started from
        self.snapshots: list[int] = []  # the positions of those that it has made or started from, in order
        self.answer_snapshot = 0  # the position of the one that follows the answer, from block to block
        self._cache, self._text, self._working = cache, text, working
        self._planned = 0  # where the last step ends
        # By position: the copies that steps in flight write, and those that a step reads in place of the working state.
        self._copies: dict[int, StateTable] = {}
        self._sources: dict[int, StateTable] = {}
        # Those of them that are to become snapshots, each with whether it only follows the answer.
        self._unpublished: dict[int, tuple[StateTable, bool]] = {}
        self._reserved: list[StateTable] = []  # for a draft in the step that is being planned
        self._replaceable: bytes | None = None  # the answer's snapshot, unless another sequence had made it before
        self._forks = {*self.message_ends}
        self._choose_points()

    @property
    def held(self) -> int:
        return super().held + sum(map(len, self._states()))

    def resume(self, position: int, snapshot: StateTable) -> None:
        """Go on from this snapshot, whose references it takes over. No step is in flight."""
        self._release_before_position(self._sources, position)
        self._sources[position], self._unpublished = snapshot, {position: (snapshot, False)}
        self.resumed_at = self._planned = position
        self._choose_points()

    def expect_fork(self, position: int) -> None:
        if position not in self._forks:
            self._forks.add(position)
            self._choose_points()

    def fit_draft(self, position: int, guesses: int) -> int:
        guesses = super().fit_draft(position, min(guesses, LONGEST_DRAFT))
        # The state before each guess is kept, and so is the one before the real row.
        guesses = min(guesses, self._pool.available // len(self._working) - 1)
        if guesses > 0:
            self._reserved = [table for _ in range(guesses + 1) if (table := self._take())]
        return max(guesses, 0)

    def plan_state(self, start: int, stop: int, undoable: int) -> StatePlan:
        if start and start not in self._sources and stop - undoable == start and (fresh := self._take()):
            self._sources[start], self._working = self._working, fresh
        source = self._sources.get(start, self._working if start else None)
        snapshots = self._snapshots_between(start, stop) if self._text.cacheable else {}
        copies = []
        # If blocks run short, a way back matters most, and then the latest snapshots.
        for position in dict.fromkeys([*range(max(stop - undoable, start + 1), stop), *reversed(snapshots)]):
            if table := self._take():
                copies.append((position, table))
                if position in snapshots:
                    self._unpublished[position] = table, snapshots[position]
        while self._reserved:
            self._pool.release(self._reserved.pop())
        self._copies.update(copies)
        self._planned = stop
        return StatePlan(source, self._working, copies)

    def publish_snapshots(self, computed: int) -> None:
        for position in sorted(position for position in self._unpublished if position <= computed):
            (table, follows_answer), digest = self._unpublished.pop(position), self._digest(position)
            if follows_answer:
                if self._replaceable:
                    self._cache.evict(self._replaceable)
                self.answer_snapshot, self._replaceable = position, None if self._cache.find(digest) else digest
            else:
                self.snapshots.append(position)
            self._cache.publish(table, digest, self._text.cache_salt)

    def settle(self, computed: int, planned: int) -> bool:
        is_rewound, self._planned = planned < self._planned, planned
        if is_rewound and planned in self._copies:
            self._sources[planned] = self._copies.pop(planned)
        if self._copies:
            self._release_before_position(self._copies, max(self._copies) + 1 if is_rewound else computed + 1)
        if self._sources:
            self._release_before_position(self._sources, computed)
        if self._unpublished:
            self._unpublished = {at: entry for at, entry in self._unpublished.items() if at in self._copies}
        return not is_rewound or not planned or planned in self._sources

    def release(self) -> None:
        """From the end, so that a snapshot is evicted just before the KV that leads up to it."""
        for table in self._states():
            self._pool.release(table)
        stop = len(self.blocks)
        for position in sorted({*self.snapshots, self.answer_snapshot}, reverse=True):
            self._pool.release(self.blocks[position // self._block_size : stop])
            stop = position // self._block_size
            if position:
                self._cache.touch(self._digest(position))
        self._pool.release(self.blocks[:stop])

    def _snapshots_between(self, start: int, stop: int) -> dict[int, bool]:
        """The positions after `start` that should get one, in order, each with whether it only follows the answer."""
        if (last := stop - stop % self._block_size) <= start:
            return {}
        points, length, interval = self._points, self._text.prompt_length, self.policy.interval
        snapshots = dict.fromkeys(points[bisect_right(points, start) : bisect_right(points, stop)], False)
        if last >= length:
            intervals = range(interval, stop + 1, interval)
            snapshots |= dict.fromkeys(intervals[max(start, length - 1) // interval :], False)
            if last - max(self.resumed_at, *points[-1:], *intervals[-1:], 0) >= self.policy.least_gain:
                snapshots[last] = True
        return snapshots

    def _choose_points(self) -> None:
        self._points = self.policy.points(self.resumed_at, self._text.prompt_length, self._forks)

    def _take(self) -> "StateTable | None":
        if self._reserved:
            return self._reserved.pop()
        blocks = self._pool.take(len(self._working))
        return None if blocks is None else array("i", blocks)

    def _states(self) -> list[StateTable]:
        return [self._working, *self._copies.values(), *self._sources.values(), *self._reserved]

    def _digest(self, position: int) -> bytes:
        return self._text.digests[position // self._block_size - 1]

    def _release_before_position(self, states: dict[int, StateTable], stop: int) -> None:
        for position in [position for position in states if position < stop]:
            self._pool.release(states.pop(position))
