"""Decides which rows each step computes, and which KV blocks they use. It has no tensors, event loop or clock.

Scheduling is asynchronous: up to two steps are in flight, so that the device seldom waits for Python. The second is
planned while the first is still running, and names its input as "the token that the first will sample". So:

- A block can't be freed or shared while a step in flight writes to it. So a finished sequence keeps its blocks until
  its last step is complete, and a sequence is preempted only when no step is in flight.
- The next plan may need a step's result: its token, for a penalty or a grammar, or how much of its draft was accepted.
  Such a step is marked `needs_result`, and nothing is planned until it is complete.
- A block leaves its window by `computed`, not by `planned`. No step starts before that, even after a rewind.
"""

import heapq
from bisect import insort
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter

from asyncllm.engine.scheduling.interfaces import Drafter, DraftModel, Limits, Lookahead, Offload, PrefillLimiter
from asyncllm.engine.scheduling.pending_prefixes import PendingPrefixes
from asyncllm.engine.scheduling.sequence import Sequence, State
from asyncllm.engine.scheduling.step import PrefillLimit, Step
from asyncllm.kvcache.groups.manager import CacheManager, Hit
from asyncllm.kvcache.groups.tables import NO_TABLES
from asyncllm.worker.messages import SequenceResult

_ORDER = attrgetter("order")


class Scheduler:
    """`plan` hands out steps, and `complete_step` takes their results in the same order."""

    def __init__(
        self,
        limits: Limits,
        cache: CacheManager,
        *,
        prefix_caching: bool = True,
        chunked_prefill: bool = True,
        offload: Offload | None = None,
        prefill_limiter: PrefillLimiter | None = None,
        drafter: Drafter | None = None,
        draft_model: DraftModel | None = None,
        lookahead: Lookahead | None = None,
    ) -> None:
        self.blocks = cache.pool
        self.running: list[Sequence] = []  # sorted by `order`
        self.num_waiting = 0
        self.preemptions = 0
        self._limits, self._cache = limits, cache
        self._block_size = limits.block_size
        self._max_running = min(limits.sequences, limits.rows, limits.logit_rows)
        self._prefix_caching, self._chunked_prefill = prefix_caching, chunked_prefill
        self._offload, self._prefill_limiter, self._drafter = offload, prefill_limiter, drafter
        self._draft_model, self._lookahead = draft_model, lookahead
        self._in_flight: deque[Step] = deque()
        # A waiting sequence is in `_waiting`, `_pending_prefixes` or `_parked`. Finished ones leave the heap lazily.
        self._waiting: list[tuple[tuple[int, int], Sequence]] = []
        self._pending_prefixes = PendingPrefixes(self._enqueue, limits.block_size, cache.least_gain)
        self._parked: list[Sequence] = []  # preempted because their grammar's mask is seconds away

    @property
    def cache_usage(self) -> float:
        return self.blocks.held / self.blocks.num_blocks

    def add(self, sequence: Sequence, adapter_slot: int | None = None) -> None:
        """At its full length, the sequence must fit the empty pool."""
        sequence.state, sequence.adapter_slot = State.WAITING, adapter_slot
        if not (self._prefix_caching or self._offload):
            sequence.cacheable = False  # so no step spends time on snapshots
        self._enqueue(sequence)
        self.num_waiting += 1

    def finish(self, sequence: Sequence) -> None:
        """End a sequence in any state. It keeps its blocks for as long as a step writes to them."""
        if self._offload:
            self._offload.forget(sequence)
        state, sequence.state = sequence.state, State.FINISHED
        if state is State.WAITING:
            self.num_waiting -= 1
            if len(self._waiting) > 2 * self.num_waiting:
                self._waiting = sorted(entry for entry in self._waiting if entry[1].state is State.WAITING)
        elif state is State.RUNNING:
            self.running.remove(sequence)
            if not sequence.steps_in_flight:
                self._release(sequence)
        if self._drafter:
            self._drafter.forget(sequence)
        if sequence.guide:
            sequence.guide.close()

    def plan(self) -> Step | None:
        if self._offload:
            self._offload.update_loads()
        if self._parked:
            self._unpark()
        if self._lookahead and self._lookahead.look_ahead(self.running) and not self.num_waiting:
            return None
        if self._in_flight and not self._can_plan_ahead():
            return None
        wanted = [sequence.rows_wanted() for sequence in self.running]
        step = Step(self._limits.rows, self._limits.logit_rows, self._prefill_limit(wanted))
        if self._plan_running(step, wanted):
            self._admit_waiting(step)
            if self._waiting and step.has_room and self._park_stalled(step):
                self._admit_waiting(step)
            if self._drafter and step.inputs:
                self._add_drafts(step, self._drafter.draft(step))
        if not step.inputs:
            return None
        if self._draft_model:
            self._draft_model.plan(step)
        if self._cache.has_states:
            self._defer_waiting()
            step.add_states()  # last, as copies of a state get only the blocks that are left
        for sequence in step.sequences:
            sequence.steps_in_flight += 1
        self._in_flight.append(step)
        return step

    def complete_step(self, results: Iterable[SequenceResult]) -> Iterator[tuple[Sequence, SequenceResult]]:
        """Take in the oldest step's results, and yield each new token, finished embedding or failure.

        If a token ends its sequence, the caller must `finish` that before it asks for the next.
        """
        step = self._in_flight.popleft()
        for sequence, planned, result in zip(step.sequences, step.inputs, results, strict=True):
            if planned.drafted and result.token is None and not result.mask_was_late:
                sequence.may_draft = False  # on a GPU, a NaN in a guessed row can spoil the rows before it
            elif result.mask_was_late:
                sequence.rewind_to(sequence.planned - planned.drafted - 1)
                yield from self._apply_results(sequence, sequence.planned, result)
                self._pending_prefixes.withdraw(sequence)  # its mask is late, so nobody should wait for its blocks
            else:
                yield from self._apply_results(sequence, planned.start + len(planned.tokens) - planned.drafted, result)
            sequence.steps_in_flight -= 1
            if sequence.state is State.FINISHED:
                if not sequence.steps_in_flight:
                    self._release(sequence)
                continue
            if sequence.guide and planned.sample:
                sequence.update_guide()
            if planned.drafted or (planned.for_draft_model and planned.for_draft_model.guessing):
                self._drop_drafts(sequence)
            if not sequence.tables.settle(sequence.computed, sequence.planned):  # its state can't go back that far
                self._preempt(sequence)

    def reset_prefix_cache(self, preempt: bool = False) -> bool:
        """False while sequences are running. With `preempt`, false only while they have a step in flight."""
        if any(sequence.steps_in_flight or not preempt for sequence in self.running):
            return False
        while self.running:
            self._preempt(self.running[-1])
        for step in self._in_flight:
            for sequence in step.sequences:
                sequence.cacheable = False
        self.blocks.clear_cache()
        return True

    def erase(self, cache_salt: str, unfinished: Iterable[Sequence]) -> None:
        """Take one salt out of the prefix cache. Its sequences go on, but add nothing to any cache from now on."""
        for sequence in chain(unfinished, *(step.sequences for step in self._in_flight)):
            if sequence.cache_salt == cache_salt:
                sequence.cacheable = False
                self._pending_prefixes.withdraw(sequence)
        self.blocks.erase(cache_salt)

    # Planning

    def _can_plan_ahead(self) -> bool:
        step = self._in_flight[-1]
        if len(self._in_flight) > 1 or step.needs_result:
            return False
        # A step is short if the cost model has capped it, or if its prompts take at most an eighth of the rows.
        if step.is_out_of_time or step.rows - len(step.inputs) <= self._limits.rows // 8:
            return True
        # The step in flight is long. With a second long one behind it, a new request would have to wait for both.
        return not self.num_waiting and all(sequence.rows_wanted() <= 1 for sequence in self.running)

    def _prefill_limit(self, wanted: list[int]) -> PrefillLimit | None:
        """A step needs one only if it may have both a prompt and decoding sequences."""
        may_have_prompt = self.num_waiting or max(wanted, default=0) > 1
        if not (may_have_prompt and self._prefill_limiter and self._chunked_prefill):
            return None
        pairs = zip(self.running, wanted, strict=True)
        decoding = [one.planned for one, rows in pairs if rows == 1 and one.planned >= one.prompt_length]
        joining = min(len(self.running) + self.num_waiting, self._max_running) - len(decoding)
        return self._prefill_limiter.prefill_limit(decoding, joining) if decoding else None

    def _plan_running(self, step: Step, wanted: list[int]) -> bool:
        """False if blocks ran short."""
        preemptions, decoding = self.preemptions, wanted.count(1)
        # A preemption shortens `running`, but only from its end, so the pairs stay right.
        for sequence, rows in zip(self.running, wanted, strict=False):
            if not rows:
                continue
            decoding -= rows == 1
            if sequence.planned == sequence.tables.capacity and not self._grow(sequence):
                if self._in_flight:  # let the steps drain, so that the next plan can preempt
                    step.needs_result = self._in_flight[-1].needs_result = True
                return False
            step.add(sequence, rows, reserved=decoding)
        return self.preemptions == preemptions

    def _grow(self, sequence: Sequence) -> bool:
        """Give it blocks for one more row, preempting the least urgent sequences if need be."""
        while not sequence.tables.grow(sequence.planned + 1):
            if self._in_flight:
                return False
            if len(self.running) == 1:  # it fits the pool, so it lacks only blocks that a copy is about to give back
                return False
            victim = self.running[-1]
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _admit_waiting(self, step: Step) -> None:
        while self._waiting and step.has_room and len(self.running) < self._max_running:
            sequence = self._waiting[0][1]
            if sequence.state is State.WAITING and not self._admit(sequence, step):
                return
            heapq.heappop(self._waiting)

    def _admit(self, sequence: Sequence, step: Step) -> bool:
        """True if it leaves the queue: admitted, or set aside until another sequence has computed its prefix.

        There must be room for the whole prompt now, so that it can't stall half way.
        """
        length, size = len(sequence.tokens), self._block_size
        if (hit := self._find_or_defer(sequence)) is None:
            return True
        if not self._chunked_prefill and length - hit.blocks * size > step.rows_left and step.inputs:
            return False
        promised = self._cache.promised_blocks(
            ((one.tables, len(one.tokens)) for one in self.running), self._limits.rows
        )
        if (tables := self._cache.admit(hit, sequence, self._limits.rows, promised)) is None:
            return False
        sequence.state, sequence.tables = State.RUNNING, tables
        sequence.start_at(hit.blocks * size)
        self.num_waiting -= 1
        insort(self.running, sequence, key=_ORDER)
        if self._prefix_caching and sequence.cacheable:
            to_compute = range(hit.blocks, length // size)
            self._pending_prefixes.announce(sequence, map(sequence.digests.__getitem__, to_compute))
        if self._offload and sequence.reads_cache:
            self._offload.load(sequence)
        if (rows := sequence.rows_wanted()) and tables.grow(sequence.planned + 1):
            step.add(sequence, rows)
        return True

    def _find_or_defer(self, sequence: Sequence) -> Hit | None:
        """Its prefix in the cache, or None if it is now set aside to wait for a longer one."""
        # The last token is always computed, since no cache has its logits.
        reads_cache = self._prefix_caching and sequence.reads_cache
        readable = (len(sequence.tokens) - 1) // self._block_size if reads_cache else 0
        hit = self._cache.find(sequence.digests.__getitem__, readable)
        return None if self._pending_prefixes.defer(sequence, hit, readable) else hit

    def _defer_waiting(self) -> None:
        """Even with no room to admit them: a prompt can't leave them a snapshot once its steps have passed it."""
        while self._waiting and self._pending_prefixes.has_producers:
            sequence = self._waiting[0][1]
            if sequence.state is State.WAITING and self._find_or_defer(sequence):
                return
            heapq.heappop(self._waiting)

    def _park_stalled(self, step: Step) -> bool:
        """Others are waiting, so make room by preempting sequences that can't run anyway. False if there are none."""
        stalled = [one for one in self.running if one.is_stalled and not (one.steps_in_flight or one in step.sequences)]
        for sequence in stalled:
            self._stop_running(sequence)
        self._parked += stalled
        return bool(stalled)

    def _unpark(self) -> None:
        parked, self._parked = self._parked, []
        for sequence in parked:
            if sequence.is_stalled:
                self._parked.append(sequence)
            else:
                self._enqueue(sequence)

    def _add_drafts(self, step: Step, drafts: dict[int, list[int]]) -> None:
        """Drafts come last, so they get only blocks that nobody else needs. They never preempt."""
        for index, draft in drafts.items():
            sequence = step.sequences[index]
            if draft := draft[: sequence.tables.fit_draft(sequence.planned, len(draft))]:
                step.add_draft(index, draft)

    # Taking in results

    def _apply_results(
        self, sequence: Sequence, end: int, first: SequenceResult
    ) -> Iterator[tuple[Sequence, SequenceResult]]:
        """Accepted guesses are taken one at a time, so that those after a stop token leave no trace."""
        for computed, result in enumerate((first, *first.accepted), end):
            if result.error is not None:
                sequence.cacheable = False
            sequence.mark_computed(computed)
            if (full := sequence.computed // self._block_size) > sequence.published_blocks:
                self._publish(sequence, full)
                sequence.tables.slide(sequence.computed)
            if sequence.state is State.FINISHED:
                return
            sequence.apply_result(result)
            if result.token is not None or result.error is not None or sequence.has_pooled_all:
                yield sequence, result

    def _publish(self, sequence: Sequence, full: int) -> None:
        """Offer its newly full blocks to the prefix cache and to the stores."""
        published, sequence.published_blocks = sequence.published_blocks, full
        if sequence.cacheable:
            has_ended = sequence.state is State.FINISHED
            # Even with no prefix cache, as the saves find them in the pool.
            sequence.tables.publish_snapshots(sequence.computed, has_ended)
            if self._prefix_caching:
                for index in range(published, full):
                    sequence.tables.publish(index, digest := sequence.digests[index], sequence.cache_salt)
                    self._pending_prefixes.resolve(digest)
            if self._offload and not has_ended:
                self._offload.save(sequence)

    def _drop_drafts(self, sequence: Sequence) -> None:
        """Wrong guesses' KV need not be erased. It lies beyond `computed`, and is overwritten before it is read."""
        sequence.rewind_to(sequence.computed)
        sequence.tables.shrink(sequence.computed)

    # Giving up blocks

    def _enqueue(self, sequence: Sequence) -> None:
        heapq.heappush(self._waiting, (sequence.order, sequence))

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        self._enqueue(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if self._offload:
            self._offload.forget(sequence)
        self._release(sequence)
        sequence.preempt()
        sequence.state = State.WAITING
        self.num_waiting += 1
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self._pending_prefixes.withdraw(sequence)
        sequence.tables.release()
        sequence.tables, sequence.published_blocks = NO_TABLES, 0
