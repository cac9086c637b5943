"""Chooses the positions of a prompt that get a snapshot: those where later requests are likely to part from it."""

from bisect import bisect_right, insort
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from asyncllm.kvcache.spans import SpanGrid

# A chat's next turn may differ in this many of a prompt's last tokens: a template that drops old thoughts also drops
# the tag that opened them.
OPENING_TOKENS = 16
# The same document may come back with another question, which is taken to be no longer than one of these.
QUESTION_TOKENS = (1024, 256)
LEAST_INTERVAL = 256
LEAST_GAIN = 2  # A snapshot is not made if the one before it is fewer than this many blocks away.


class SnapshotPolicy:
    def __init__(self, grid: SpanGrid, state_pages: int, end_tokens: Collection[int] = ()) -> None:
        """`end_tokens` are those that end a chat's messages."""
        self._grid, self._end_tokens = grid, end_tokens
        state_tokens = state_pages * grid.block_size  # whose KV is as large as a state
        # The snapshots along a long text take no more room than its KV does.
        self.interval = grid.chunk_size
        while self.interval < max(state_tokens, LEAST_INTERVAL):
            self.interval *= 2
        self.least_gain = LEAST_GAIN * grid.block_size
        # A snapshot for a question that may never come has to save more.
        self._least_question_gain = max(state_tokens // 4, self.least_gain)

    def near_end(self, length: int) -> int:
        """The one snapshot that serves both the same prompt again and a chat's next turn. Two blocks may follow it."""
        return self._grid.block_start(length - min(OPENING_TOKENS, self._grid.block_size))

    def message_ends(self, tokens: list[int], length: int) -> list[int]:
        """Where the first message ends, which is usually the system prompt, and where the last does."""
        firsts = []
        for token in self._end_tokens:
            with suppress(ValueError):
                firsts.append(tokens.index(token, 1, length))  # some texts also begin with such a token
        if not firsts:
            return []
        last = next(index for index in reversed(range(length)) if tokens[index] in self._end_tokens)
        return [self._grid.block_start(index + 1) for index in (min(firsts), last)]

    def points(self, start: int, length: int, forks: Collection[int], matched: int) -> list[int]:
        """For a prompt that is computed from `start` on, in order.

        `forks` are message ends, and where others will part from it. An earlier prompt is the same up to `matched`.
        """
        sure = {self.near_end(length), *range(self.interval, length, self.interval)}
        points = [start, *sorted(point for point in sure if point > start)]

        def consider(point: int, least_gain: int) -> None:
            if start < point < length and point - points[bisect_right(points, point) - 1] >= least_gain:
                insort(points, point)

        if matched % self.interval and matched not in forks:
            # A block earlier, since two questions about one document may begin with the same words, and a third not.
            consider(matched - self._grid.block_size, self._grid.block_size)
        for fork in sorted(forks):
            consider(fork, self.least_gain)
        for tokens in QUESTION_TOKENS:
            consider(self._grid.chunk_start(length - tokens), self._least_question_gain)
        return points[1:]

    def candidates(self, runs: Iterable[range], message_ends: Sequence[int]) -> list[int]:
        """Where to ask a store for snapshots, if it has the KV of these runs of a prompt's positions.

        Their writer has left one at every interval, so only a run's last interval needs to be searched block by block.
        """
        size, interval, found = self._grid.block_size, self.interval, set[int]()
        for run in runs:
            points = [*range(run.stop, run.stop - interval, -size), *range(0, run.stop, interval), *message_ends]
            found.update(point for point in points if run.start < point <= run.stop)
        return sorted(found)
