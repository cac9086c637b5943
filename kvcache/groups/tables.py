"""One sequence's blocks: a block table for each cache group."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, zip_longest

from asyncllm.kvcache.blocks import BlockPool
from asyncllm.kvcache.groups.retention import Retention
from asyncllm.ops.state_plan import StatePlan


def group_digest(digest: bytes, group: int) -> bytes:
    """What the prefix cache knows a group's block by."""
    return digest + group.to_bytes(2) if group else digest


class BlockTables:
    """Entry `i` of a table is the block for the positions from `i * block_size` on.

    A group with a window gets its blocks as the steps reach them, and holds only those from its entry in `firsts` on.
    The entries before that name blocks that may be anyone's, and no kernel reads them.

    Steps in flight read the tables, so no entry that they use may change.
    """

    def __init__(
        self,
        pool: BlockPool,
        retentions: Sequence[Retention],
        held: Iterable[Sequence[int]],
        firsts: list[int],
        resume_points: Sequence[range] | None = None,
    ) -> None:
        """`held` has each group's blocks from its first on, and this takes over their references.

        `resume_points` are the positions where a later prompt is likely to part from this one; None for anywhere.
        """
        self.retentions, self.firsts = retentions, firsts
        self.by_group = [array("i", [0] * first + [*own]) for first, own in zip(firsts, held, strict=True)]
        self.blocks, *self.other_blocks = self.by_group
        self._pool, self._block_size, self._resume_points = pool, retentions[0].block_size, resume_points
        self._windowed = [group for group, retention in enumerate(retentions) if retention.window]
        self.capacity = 0  # every group has blocks up to this position
        self._measure()

    @property
    def held(self) -> int:
        return sum(map(len, self.by_group)) - sum(self.firsts)

    def reach(self) -> int:
        """A position that it could `grow` to now. It is beyond `capacity` if any is."""
        short = sum(len(table) * self._block_size == self.capacity for table in self.by_group)
        reach = self.capacity + self._pool.available // short * self._block_size
        return min([reach, *(end for table in self.by_group if (end := len(table) * self._block_size) > self.capacity)])

    def grow(self, position: int) -> bool:
        """Give every group blocks for the positions before this one. If the pool has too few, take none."""
        if position <= self.capacity:
            return True
        count, lacking = -(-position // self._block_size), 0
        for table in self.by_group:
            lacking += max(count - len(table), 0)
        if (new := self._pool.take(lacking)) is None:
            return False
        unused = iter(new)
        for table in self.by_group:
            while len(table) < count:
                table.append(next(unused))
        self.capacity = count * self._block_size
        return True

    def fit_draft(self, position: int, guesses: int) -> int:
        """Take what that many guessed rows from this position need, if the pool has it. Returns how many now fit."""
        self.grow(position + guesses)
        return min(guesses, self.capacity - position)

    def shrink(self, position: int) -> None:
        """Give back the blocks that lie wholly beyond this position. No step in flight may use them."""
        kept = -(-position // self._block_size)
        for table in self.by_group:
            self._pool.release(table[kept:])
            del table[kept:]
        self._measure()

    def slide(self, computed: int) -> None:
        """Give back the blocks that have left their window. No step, in flight or to come, starts before `computed`."""
        for group in self._windowed:
            self._release_before(group, self.retentions[group].first_block(computed))

    def skip(self, start: int, stop: int, loaded: Mapping[int, Mapping[int, int]]) -> None:
        """Move every window over positions that no step has computed. No step is in flight, and `start` begins a block.

        `loaded` has the blocks that take their place, by group and index. This takes over their references.
        """
        for group, blocks in loaded.items():
            table, first = self.by_group[group], self.retentions[group].first_to_resume(stop)
            self._pool.release(table[start // self._block_size :])
            del table[start // self._block_size :]
            self._release_before(group, first)
            table.extend([0] * (first - len(table)))
            table.extend(blocks[index] for index in range(len(table), -(-stop // self._block_size)))
        self._measure()

    def publish(self, index: int, digest: bytes, cache_salt: str | None) -> None:
        """Offer the prefix cache each block that it holds at this index."""
        for group, table in enumerate(self.by_group):
            if index >= self.firsts[group]:
                is_expendable = not self._serves_a_resume_point(self.retentions[group], index)
                self._pool.publish(table[index], group_digest(digest, group), cache_salt, is_expendable)

    def find(self, groups: Sequence[int], indexes: range) -> list[int] | None:
        """These groups' blocks, group after group, if it still holds them all."""
        if any(indexes.start < self.firsts[group] for group in groups):
            return None
        return [block for group in groups for block in self.by_group[group][indexes.start : indexes.stop]]

    def release(self) -> None:
        """The groups that keep every token go last, and so are evicted last: they show where prompts part ways."""
        for group in self._windowed:  # a next turn resumes where this sequence has ended
            self._pool.keep(self.by_group[group][self.firsts[group] :])
        if self.other_blocks and not any(self.firsts):
            # Any block boundary is still a place to resume, and stays one if all groups are evicted from the end.
            side_by_side = chain.from_iterable(zip_longest(*self.by_group))
            return self._pool.release([block for block in side_by_side if block is not None])
        for group in sorted(range(len(self.by_group)), key=self._windowed.__contains__)[::-1]:
            self._pool.release(self.by_group[group][self.firsts[group] :])

    # KV can resume at any block, and is rewound by moving a counter. So these do nothing here: see `HybridTables`.

    @property
    def has_snapshots_ahead(self) -> bool:
        return False

    def expect_fork(self, position: int) -> None:
        """Another prompt parts from this one here, so more may."""

    def plan_state(self, start: int, stop: int, undoable: int) -> StatePlan | None:
        """For a step's rows, of which the last `undoable` may have to be taken back."""
        return None

    def publish_snapshots(self, computed: int, has_ended: bool) -> None:
        """Offer the prefix cache the snapshots up to this position."""

    def settle(self, computed: int, planned: int) -> bool:
        """A step is complete, and the next starts at `planned`. False if the sequence can't go on from there."""
        return True

    def _serves_a_resume_point(self, retention: Retention, index: int) -> bool:
        if self._resume_points is None or not retention.window:
            return True
        return any(
            retention.first_to_resume(point.start) <= index < -(-point.stop // self._block_size)
            for point in self._resume_points
        )

    def _release_before(self, group: int, stop: int) -> None:
        # Reversed, so that the oldest block is evicted first.
        self._pool.release(self.by_group[group][self.firsts[group] : stop][::-1])
        self.firsts[group] = stop

    def _measure(self) -> None:
        self.capacity = min(map(len, self.by_group)) * self._block_size


# What a sequence has while it does not run. Its pool is empty, so it can't grow.
NO_TABLES = BlockTables(BlockPool(0), [Retention(1)], [[]], [0])
