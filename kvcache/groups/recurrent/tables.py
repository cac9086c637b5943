"""One sequence's blocks in a hybrid model: its KV, its states, and the snapshots that it leaves in the prefix cache.

Most snapshots stay where the policy has put them. One more follows the answer from block to block, for a next turn
that keeps the answer. Each time it moves, the one before is dropped. A next turn that drops the answer, or its
thoughts, needs the prompt's last snapshot instead, so that is kept fresh in the cache for as long as the answer runs.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from asyncllm.kvcache.groups.manager import Text
from asyncllm.kvcache.groups.recurrent.policy import SnapshotPolicy
from asyncllm.kvcache.groups.recurrent.snapshots import SnapshotCache
from asyncllm.kvcache.groups.recurrent.states import SequenceStates
from asyncllm.kvcache.groups.retention import Retention
from asyncllm.kvcache.groups.tables import BlockTables
from asyncllm.ops.state_plan import StatePlan, StateTable

LONGEST_DRAFT = 7  # each guess takes a copy of the state


class _Unpublished(NamedTuple):
    table: StateTable
    follows_answer: bool


class HybridTables(BlockTables):
    def __init__(
        self,
        cache: SnapshotCache,
        policy: SnapshotPolicy,
        retentions: Sequence[Retention],
        text: Text,
        blocks: Sequence[int],
        working: StateTable,
        matched: int,
    ) -> None:
        """It takes over the references to the KV's `blocks` and to the `working` state.

        The prefix cache has its KV up to the position `matched`, with or without a snapshot.
        """
        super().__init__(cache.pool, retentions, [blocks], [0])
        self.policy, self.message_ends = policy, policy.message_ends(text.tokens, text.prompt_length)
        self.resumed_at = 0  # the position of the last snapshot that it has started from
        self.snapshots: list[int] = []  # the positions of those that it has made or started from, in order
        self.answer_snapshot = 0  # the position of the one that follows the answer
        self._cache, self._text, self._states = cache, text, SequenceStates(cache.pool, working)
        self._unpublished: dict[int, _Unpublished] = {}  # by position; `_states` holds their blocks
        self._replaceable: bytes | None = None  # the answer's snapshot, unless another sequence had made it before
        self._forks, self._matched = {*self.message_ends}, matched
        self._choose_points()

    @property
    def held(self) -> int:
        return super().held + self._states.held

    @property
    def state_blocks(self) -> int:
        return self._states.size

    @property
    def has_snapshots_ahead(self) -> bool:
        """Whether the part of its prompt that no step has yet is to get any."""
        return self._text.cacheable and max(self._points, default=0) > self._states.planned

    def resume(self, position: int, snapshot: StateTable) -> None:
        """Go on from this snapshot, whose references it takes over. No step is in flight."""
        self._states.resume(position, snapshot)
        self.resumed_at, self._unpublished = position, {position: _Unpublished(snapshot, follows_answer=False)}
        self._choose_points()

    def expect_fork(self, position: int) -> None:
        # One that the steps have passed would only crowd out a point just behind it.
        if position > self._states.planned and position not in self._forks:
            self._forks.add(position)
            self._choose_points()

    def matched_until(self, position: int) -> None:
        """A store has an earlier prompt's KV up to here."""
        self._matched = max(self._matched, position)
        self._choose_points()

    def fit_draft(self, position: int, guesses: int) -> int:
        """Any guess may be wrong, and may spoil the real row before it, so each of those rows needs a way back.

        They take at most half of the room: all of it would flush the prefix cache, to save a few steps.
        """
        guesses = min(guesses, LONGEST_DRAFT, self._pool.available // (2 * self._states.size) - 1)
        if guesses <= 0:
            return 0
        self._states.reserve(guesses + 1)
        return super().fit_draft(position, guesses)

    def plan_state(self, start: int, stop: int, undoable: int) -> StatePlan:
        wanted = self._snapshots_between(start, stop, undoable) if self._text.cacheable else {}
        if any(wanted.values()) and self._prompt_snapshot:
            self._cache.touch(self._digest(self._prompt_snapshot))  # so that the answer's does not take its blocks
        plan = self._states.plan(start, stop, undoable, sorted(wanted, reverse=True))  # the latest saves the most
        for position, table in plan.copies:
            if position in wanted:
                self._unpublished[position] = _Unpublished(table, wanted[position])
        return plan

    def publish_snapshots(self, computed: int, has_ended: bool) -> None:
        for position in sorted(position for position in self._unpublished if position <= computed):
            table, follows_answer = self._unpublished.pop(position)
            if not follows_answer:
                self.snapshots.append(position)
            elif has_ended:  # the answer's snapshot must stay where it was, since the stores are about to copy it
                continue
            else:
                self._move_answer_snapshot(position)
            self._cache.publish(table, self._digest(position), self._text.cache_salt)

    def settle(self, computed: int, planned: int) -> bool:
        if self._unpublished:
            self._unpublished = {at: one for at, one in self._unpublished.items() if computed < at <= planned}
        return self._states.settle(computed, planned)

    def release(self) -> None:
        """From the end, so that a snapshot is evicted just before the KV that leads up to it."""
        self._states.release()
        stop = len(self.blocks)
        for position in sorted({*self.snapshots, self.answer_snapshot} - {0}, reverse=True):
            self._pool.release(self.blocks[position // self._block_size : stop])
            self._cache.touch(self._digest(position))
            stop = position // self._block_size
        self._pool.release(self.blocks[:stop])

    def _choose_points(self) -> None:
        self._points = self.policy.points(self.resumed_at, self._text.prompt_length, self._forks, self._matched)

    def _snapshots_between(self, start: int, stop: int, undoable: int) -> dict[int, bool]:
        """The positions after `start` that should get one, each with whether it only follows the answer."""
        size, points, interval = self._block_size, self._points, self.policy.interval
        if stop // size == start // size:
            return {}
        staying = points[bisect_right(points, start) : bisect_right(points, stop)]
        wanted = dict.fromkeys([*staying, *range(interval, stop + 1, interval)[start // interval :]], False)
        # The answer's goes to the last block boundary that is kept, which a draft leaves open.
        for position in range(max((stop - undoable) // size, start // size + 1) * size, stop + 1, size):
            gain = position - max(self._prompt_snapshot, position - position % interval)
            if position >= self._text.prompt_length and gain >= self.policy.least_gain and self._has_room_to_follow():
                wanted[position] = True
        return wanted

    @property
    def _prompt_snapshot(self) -> int:
        return max([self.resumed_at, *self._points[-1:]])

    def _has_room_to_follow(self) -> bool:
        """For the answer's snapshot, beside the prompt's."""
        return self._pool.available >= 2 * self._states.size

    def _move_answer_snapshot(self, position: int) -> None:
        if self._replaceable:
            self._cache.drop(self._replaceable)
        digest = self._digest(position)
        self.answer_snapshot, self._replaceable = position, None if self._cache.find(digest) else digest

    def _digest(self, position: int) -> bytes:
        return self._text.digests[position // self._block_size - 1]
