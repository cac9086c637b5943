"""Which rows each step computes, and which blocks they use. A state machine: no tensors, loop or clock."""

import heapq
from array import array
from bisect import insort
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

from asyncllm.engine.plan import Outcome, Work
from asyncllm.engine.promises import Promises
from asyncllm.engine.sequence import Sequence, State
from asyncllm.kvcache.blocks import BlockPool

_RANK = attrgetter("rank")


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


@dataclass(eq=False)
class Step:
    rows_left: int
    logit_rows_left: int
    work: list[Work] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)
    needs_result: bool = False  # the next step can't be planned without this one's tokens


class Scheduler:
    """`plan` hands out steps, at most two at a time, and `land` takes their outcomes in the same order."""

    def __init__(
        self, limits: Limits, blocks: BlockPool, *, prefix_caching: bool = True, chunked_prefill: bool = True
    ) -> None:
        self.blocks = blocks
        self.remote: RemoteCache | None = None
        self.running: list[Sequence] = []  # by rank
        self.num_waiting = 0
        self.preemptions = 0
        self._limits = limits
        self._block_size = limits.block_size
        self._seats = min(limits.sequences, limits.rows, limits.logit_rows)
        self._prefix_caching = prefix_caching
        self._chunked_prefill = chunked_prefill
        self._waiting: list[tuple[tuple[int, int], Sequence]] = []  # a heap, from which the finished drop lazily
        self._promises = Promises(self._enqueue)  # holds the waiting that are not in the heap
        self._in_flight: deque[Step] = deque()

    def add(self, sequence: Sequence) -> None:
        """Alone, it must fit the pool at its full length."""
        sequence.state = State.WAITING
        self._enqueue(sequence)
        self.num_waiting += 1

    def finish(self, sequence: Sequence) -> None:
        """End a sequence in any state. It keeps its blocks for as long as a step writes to them."""
        state, sequence.state = sequence.state, State.FINISHED
        if state is State.WAITING:
            self.num_waiting -= 1
            if len(self._waiting) > 2 * self.num_waiting:
                self._waiting = sorted(entry for entry in self._waiting if entry[1].state is State.WAITING)
        elif state is State.RUNNING:
            self.running.remove(sequence)
            if not sequence.writers:
                self._release(sequence)
        if self.remote:
            self.remote.forget(sequence)

    def plan(self) -> Step | None:
        if self.remote:
            self.remote.steer()
        if self._in_flight and not self._can_plan_ahead():
            return None
        step = Step(self._limits.rows, self._limits.logit_rows)
        if self._plan_running(step):
            self._admit_waiting(step)
        if not step.work:
            return None
        self._in_flight.append(step)
        return step

    def land(self, outcomes: Iterable[Outcome]) -> list[tuple[Sequence, Outcome]]:
        """Returns the live sequences that drew a token or failed. The caller must `finish` those that end there."""
        step = self._in_flight.popleft()
        news = []
        for sequence, work, outcome in zip(step.sequences, step.work, outcomes, strict=True):
            sequence.writers -= 1
            if outcome.error is not None:
                sequence.cacheable = False
            # A sequence that was aborted never learnt which token its pending row stood for.
            self._advance(sequence, min(work.start + len(work.tokens), len(sequence.tokens)))
            if sequence.state is State.FINISHED:
                if not sequence.writers:
                    self._release(sequence)
                continue
            sequence.take(outcome)
            if outcome.token is not None or outcome.error is not None:
                news.append((sequence, outcome))
        return news

    def reset_prefix_cache(self, preempt: bool = False) -> bool:
        """False while sequences run, unless they are to be preempted, which takes a moment with no writer."""
        if any(sequence.writers or not preempt for sequence in self.running):
            return False
        while self.running:
            self._preempt(self.running[-1])
        for step in self._in_flight:
            for sequence in step.sequences:
                sequence.cacheable = False
        self.blocks.clear_cache()
        return True

    def _enqueue(self, sequence: Sequence) -> None:
        heapq.heappush(self._waiting, (sequence.rank, sequence))

    def _can_plan_ahead(self) -> bool:
        step = self._in_flight[-1]
        if len(self._in_flight) > 1 or step.needs_result:
            return False
        if self._limits.rows - step.rows_left - len(step.work) <= self._limits.rows // 8:
            return True
        # Behind a long step only a short one may queue, or the next arrival would wait for both.
        return not self.num_waiting and all(sequence.rows_wanted() <= 1 for sequence in self.running)

    def _plan_running(self, step: Step) -> bool:
        """False if blocks ran short."""
        running, preemptions = self.running, self.preemptions
        wanted = [sequence.rows_wanted() for sequence in running]
        streams = wanted.count(1)
        for sequence, rows in zip(running, wanted, strict=False):  # a preemption removes only this one and later ones
            if not rows:
                continue
            streams -= rows == 1
            if sequence.planned == len(sequence.blocks) * self._block_size and not self._grow(sequence):
                if self._in_flight:
                    # Only blocks that no step writes can be taken away, so let the steps drain.
                    step.needs_result = self._in_flight[-1].needs_result = True
                return False
            self._add_work(step, sequence, rows, streams)
        return self.preemptions == preemptions

    def _grow(self, sequence: Sequence) -> bool:
        while (new := self.blocks.take(1)) is None:
            if self._in_flight:
                return False
            victim = self.running[-1]
            self._preempt(victim)
            if victim is sequence:
                return False
        sequence.blocks = sequence.blocks + array("i", new)
        return True

    def _admit_waiting(self, step: Step) -> None:
        while self._waiting and step.rows_left and step.logit_rows_left and len(self.running) < self._seats:
            sequence = self._waiting[0][1]
            if sequence.state is State.WAITING and not self._admit(sequence, step):
                return
            heapq.heappop(self._waiting)

    def _admit(self, sequence: Sequence, step: Step) -> bool:
        """False if it must stay first in line. It takes all its blocks at once, so as not to give up half way."""
        length, size = len(sequence.tokens), self._block_size
        readable = (length - 1) // size if self._prefix_caching and sequence.reads_cache else 0
        digest = sequence.digests.__getitem__
        shared = self.blocks.find(map(digest, range(readable)))
        if self._promises.defer(sequence, map(digest, range(len(shared), readable))):
            return True
        if not self._chunked_prefill and length - len(shared) * size > step.rows_left and step.work:
            return False
        blocks = self.blocks.take(-(-length // size) - len(shared), shared)
        if blocks is None:
            return False
        sequence.blocks = array("i", blocks)
        sequence.planned = sequence.computed = len(shared) * size
        if not sequence.preemptions:
            sequence.local_tokens = sequence.computed
        self.num_waiting -= 1
        insort(self.running, sequence, key=_RANK)
        sequence.state = State.RUNNING
        if self._prefix_caching and sequence.cacheable:
            self._promises.make(sequence, map(digest, range(len(shared), length // size)))
        if self.remote and sequence.reads_cache:
            self.remote.load(sequence)
        if rows := sequence.rows_wanted():
            self._add_work(step, sequence, rows, streams=0)
        return True

    def _add_work(self, step: Step, sequence: Sequence, rows: int, streams: int) -> None:
        if rows > 1:  # each of the `streams` that follow is left a row, so that a long prompt stalls none
            rows_left, logit_rows_left = step.rows_left - streams, step.logit_rows_left - streams
            if min(rows_left, logit_rows_left) <= 0:
                return
            rows = min(rows, rows_left, logit_rows_left if sequence.scoring else rows)
        work = sequence.plan(rows)
        step.work.append(work)
        step.sequences.append(sequence)
        step.rows_left -= rows
        step.logit_rows_left -= work.logit_rows
        if sequence.needs_last_token and work.draw is not None:
            step.needs_result = True

    def _advance(self, sequence: Sequence, computed: int) -> None:
        sequence.computed = computed
        full = computed // self._block_size
        if full > sequence.full_blocks and sequence.cacheable:
            if self._prefix_caching:
                for index in range(sequence.full_blocks, full):
                    self.blocks.publish(sequence.blocks[index], sequence.digests[index])
                    self._promises.end(sequence.digests[index])
            sequence.full_blocks = full
            if self.remote and sequence.state is not State.FINISHED:
                self.remote.save(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if self.remote:
            self.remote.forget(sequence)
        self._release(sequence)
        sequence.preempted()
        self.preemptions += 1
        self.add(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._promises.withdraw(sequence)
        self.blocks.release(sequence.blocks)
        sequence.blocks, sequence.limit = array("i"), None
        sequence.planned = sequence.computed = sequence.full_blocks = 0
