"""A step in the planning, and the seams through which others take part in planning it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.worker.messages import SequenceInput


class Limits(Protocol):
    """The most that one step may hold."""

    @property
    def rows(self) -> int: ...
    @property
    def sequences(self) -> int: ...
    @property
    def logit_rows(self) -> int: ...
    @property
    def block_size(self) -> int: ...


class RemoteCache(Protocol):
    """KV kept outside the pool. No call may block, or call back before it returns."""

    def load(self, sequence: Sequence) -> None:
        """It has been given blocks. To fill some of them, set its `limit`."""

    def steer(self) -> None:
        """A step is about to be planned: move the limits, and skip what has been loaded."""

    def save(self, sequence: Sequence) -> None:
        """More of its blocks are full."""

    def forget(self, sequence: Sequence) -> None:
        """It has finished, or is giving up its blocks. A load must hold those that it is still writing."""


# Given a prompt's position, the rows that it wants and whether all need logits: how many this step has time for.
Cutter = Callable[[int, int, bool], int]


class Pacer(Protocol):
    """Keeps a step short enough for the streams in it."""

    def cutter(self, streams: list[int], joining: int) -> Cutter | None:
        """For one step. `streams` are at those positions, and `joining` sequences will soon be streams too."""


class Drafter(Protocol):
    """Guesses tokens for a step to check. A wrong guess costs time, and changes no answer."""

    def draft(self, step: "Step") -> dict[int, list[int]]:
        """By index in the step: tokens to follow a single row, within `room_for_drafts` and the step's spare rows."""

    def forget(self, sequence: Sequence) -> None:
        """It has finished."""


@dataclass(eq=False)
class Step:
    rows_left: int
    logit_rows_left: int
    rows: int = 0
    cutter: Cutter | None = None
    is_cut: bool = False  # a prompt has had fewer rows than there was room for
    work: list[SequenceInput] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)
    needs_result: bool = False  # the next step can't be planned without this one's tokens

    @property
    def has_room(self) -> bool:
        return self.rows_left > 0 and self.logit_rows_left > 0 and not self.is_cut

    def add(self, sequence: Sequence, rows: int, streams: int = 0) -> None:
        """Plan as many of its `rows` as fit. Each of the `streams` that follow is left one, so that none stalls."""
        if rows > 1:
            rows_left, logit_rows_left = self.rows_left - streams, self.logit_rows_left - streams
            if min(rows_left, logit_rows_left) <= 0 or self.is_cut:
                return
            rows = room = min(rows, rows_left, logit_rows_left if sequence.scoring else rows)
            if self.cutter:
                rows = self.cutter(sequence.planned, room, sequence.scoring)
                self.is_cut = rows < room
            if not rows:
                return
        work = sequence.plan(rows)
        self.work.append(work)
        self.sequences.append(sequence)
        self._count(rows, work.logit_rows)
        if sequence.needs_last_token and work.draw is not None:
            self.needs_result = True

    def add_draft(self, index: int, draft: list[int]) -> None:
        """Its sequence has the blocks for it."""
        work = self.work[index]
        self.work[index] = work._replace(tokens=[*work.tokens, *draft], drafted=len(draft))
        self.sequences[index].planned += len(draft)
        self._count(len(draft), len(draft))
        self.needs_result = True

    def _count(self, rows: int, logit_rows: int) -> None:
        self.rows += rows
        self.rows_left -= rows
        self.logit_rows_left -= logit_rows
