"""Which rows each step computes, and which blocks they use. A state machine: no tensors, loop or clock."""

import heapq
from array import array
from bisect import insort
from collections import deque
from collections.abc import Iterable, Iterator
from operator import attrgetter

from asyncllm.engine.scheduling.pending_prefixes import PendingPrefixes
from asyncllm.engine.scheduling.sequence import Sequence, State
from asyncllm.engine.scheduling.step import Cutter, Drafter, Limits, Pacer, RemoteCache, Step
from asyncllm.kvcache.blocks import BlockPool
from asyncllm.worker.messages import SequenceResult

_RANK = attrgetter("rank")


class Scheduler:
    """`plan` hands out steps, at most two at a time, and `land` takes their outcomes in the same order."""

    def __init__(
        self, limits: Limits, blocks: BlockPool, *, prefix_caching: bool = True, chunked_prefill: bool = True
    ) -> None:
        self.blocks = blocks
        self.remote: RemoteCache | None = None
        self.pacer: Pacer | None = None
        self.drafter: Drafter | None = None
        self.running: list[Sequence] = []  # by rank
        self.num_waiting = 0
        self.preemptions = 0
        self._limits = limits
        self._block_size = limits.block_size
        self._seats = min(limits.sequences, limits.rows, limits.logit_rows)
        self._prefix_caching = prefix_caching
        self._chunked_prefill = chunked_prefill
        self._waiting: list[tuple[tuple[int, int], Sequence]] = []  # a heap, from which the finished drop lazily
        self._promises = PendingPrefixes(self._enqueue)  # holds the waiting that are not in the heap
        self._parked: list[Sequence] = []  # waiting too: evicted while their grammar's mask was slow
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
        if self.drafter:
            self.drafter.forget(sequence)
        if sequence.guide:
            sequence.guide.close()

    def plan(self) -> Step | None:
        if self.remote:
            self.remote.steer()
        if self._parked:
            self._unpark()
        if self._in_flight and not self._can_plan_ahead():
            return None
        step = Step(self._limits.rows, self._limits.logit_rows)
        if self._plan_running(step):
            self._admit_waiting(step)
            if self._waiting and step.has_room and self._park_stalled():
                self._admit_waiting(step)
            if self.drafter and step.work:
                self._add_drafts(step, self.drafter.draft(step))
        if not step.work:
            return None
        self._in_flight.append(step)
        return step

    def land(self, outcomes: Iterable[SequenceResult]) -> Iterator[tuple[Sequence, SequenceResult]]:
        """Yields each token or failure of a live sequence. One that ends there must be finished before the next."""
        step = self._in_flight.popleft()
        for sequence, work, outcome in zip(step.sequences, step.work, outcomes, strict=True):
            if work.drafted and outcome.token is None:
                sequence.may_draft = False  # on a GPU a guess's NaN can spoil the rows before it, so try it without
            elif outcome.is_deferred:
                sequence.redo_last_row()
                yield from self._take(sequence, sequence.planned, outcome)
                self._promises.withdraw(sequence)  # nobody should wait for the block that this row ends
            else:
                yield from self._take(sequence, work.start + len(work.tokens) - work.drafted, outcome)
            sequence.writers -= 1
            if sequence.state is State.FINISHED:
                if not sequence.writers:
                    self._release(sequence)
            elif work.drafted:
                self._drop_drafts(sequence)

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
        if step.is_cut or step.rows - len(step.work) <= self._limits.rows // 8:
            return True
        # Behind a long step only a short one may queue, or the next arrival would wait for both.
        return not self.num_waiting and all(sequence.rows_wanted() <= 1 for sequence in self.running)

    def _plan_running(self, step: Step) -> bool:
        """False if blocks ran short."""
        running, preemptions = self.running, self.preemptions
        wanted = [sequence.rows_wanted() for sequence in running]
        streams = wanted.count(1)
        if streams and (self.num_waiting or max(wanted) > 1):
            step.cutter = self._cutter(wanted)
        for sequence, rows in zip(running, wanted, strict=False):  # a preemption removes only this one and later ones
            if not rows:
                continue
            streams -= rows == 1
            if sequence.planned == len(sequence.blocks) * self._block_size and not self._grow(sequence):
                if self._in_flight:
                    # Only blocks that no step writes can be taken away, so let the steps drain.
                    step.needs_result = self._in_flight[-1].needs_result = True
                return False
            step.add(sequence, rows, streams)
        return self.preemptions == preemptions

    def _cutter(self, wanted: list[int]) -> Cutter | None:
        pairs = zip(self.running, wanted, strict=True)
        streams = [one.planned for one, rows in pairs if rows == 1 and one.planned >= one.prompt_length]
        if not (streams and self.pacer and self._chunked_prefill):
            return None
        return self.pacer.cutter(streams, min(len(self.running) + self.num_waiting, self._seats) - len(streams))

    def _grow(self, sequence: Sequence) -> bool:
        while (new := self.blocks.take(1)) is None:
            if self._in_flight:
                return False
            victim = self.running[-1]
            self._preempt(victim)
            if victim is sequence:
                return False
        sequence.blocks.extend(new)
        return True

    def _admit_waiting(self, step: Step) -> None:
        while self._waiting and step.has_room and len(self.running) < self._seats:
            sequence = self._waiting[0][1]
            if sequence.state is State.WAITING and not self._admit(sequence, step):
                return
            heapq.heappop(self._waiting)

    def _park_stalled(self) -> bool:
        """Others wait for a seat or for blocks, so take them from those that can't use theirs. False if none did."""
        stalled = [sequence for sequence in self.running if sequence.is_stalled and not sequence.writers]
        for sequence in stalled:
            self._evict(sequence)
        self._parked += stalled
        return bool(stalled)

    def _unpark(self) -> None:
        parked, self._parked = self._parked, []
        for sequence in parked:
            if sequence.is_stalled:
                self._parked.append(sequence)
            else:
                self._enqueue(sequence)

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
            step.add(sequence, rows)
        return True

    def _add_drafts(self, step: Step, drafts: dict[int, list[int]]) -> None:
        """They get only blocks that nobody else asked for, and give back those unused before the next plan."""
        for index, draft in drafts.items():
            sequence = step.sequences[index]
            lacking = -(-(sequence.planned + len(draft)) // self._block_size) - len(sequence.blocks)
            sequence.blocks.extend(self.blocks.take(lacking) or ())
            if draft := draft[: len(sequence.blocks) * self._block_size - sequence.planned]:
                step.add_draft(index, draft)

    def _drop_drafts(self, sequence: Sequence) -> None:
        """The rows of wrong guesses lie beyond `computed`, where nothing reads before it has written."""
        sequence.planned = sequence.computed
        kept = -(-sequence.computed // self._block_size)
        self.blocks.release(sequence.blocks[kept:])
        del sequence.blocks[kept:]

    def _take(self, sequence: Sequence, end: int, first: SequenceResult) -> Iterator[tuple[Sequence, SequenceResult]]:
        """A token at a time, as if each had a step of its own, so that nothing is kept of those behind a stop."""
        for computed, outcome in enumerate((first, *first.accepted), end):
            if outcome.error is not None:
                sequence.cacheable = False
            # A sequence that was aborted never learnt which token its pending row stood for.
            self._advance(sequence, min(computed, len(sequence.tokens)))
            if sequence.state is State.FINISHED:
                return
            sequence.take(outcome)
            if outcome.token is not None or outcome.error is not None:
                yield sequence, outcome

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
        self._evict(sequence)
        self._enqueue(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if self.remote:
            self.remote.forget(sequence)
        self._release(sequence)
        sequence.preempted()
        sequence.state = State.WAITING
        self.num_waiting += 1
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self._promises.withdraw(sequence)
        self.blocks.release(sequence.blocks)
        sequence.blocks, sequence.limit = array("i"), None
        sequence.planned = sequence.computed = sequence.full_blocks = 0
