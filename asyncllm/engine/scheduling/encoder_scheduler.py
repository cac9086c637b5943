"""Packs whole texts into steps, for a bidirectional model. A text takes one step, and leaves nothing in any cache."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator

from asyncllm.engine.scheduling.sequence import Sequence, State
from asyncllm.engine.scheduling.step import Step
from asyncllm.worker.messages import SequenceResult

STEPS_IN_FLIGHT = 2  # the second waits behind the first, so that the device need not wait for Python


class EncoderScheduler:
    preemptions = 0
    cache_usage = 0.0

    def __init__(self, rows: int, sequences: int) -> None:
        """A step holds up to that many rows and sequences. A longer text gets a step to itself."""
        self.running: list[Sequence] = []
        self.num_waiting = 0
        self._rows, self._sequences = rows, sequences
        self._waiting: list[tuple[tuple[int, int], Sequence]] = []  # finished ones leave the heap lazily
        self._in_flight: deque[Step] = deque()

    def add(self, sequence: Sequence, adapter_slot: int | None = None) -> None:
        sequence.state = State.WAITING
        heapq.heappush(self._waiting, (sequence.order, sequence))
        self.num_waiting += 1

    def finish(self, sequence: Sequence) -> None:
        state, sequence.state = sequence.state, State.FINISHED
        if state is State.RUNNING:
            self.running.remove(sequence)
        elif state is State.WAITING:
            self.num_waiting -= 1
            if len(self._waiting) > 2 * self.num_waiting:
                self._waiting = sorted(entry for entry in self._waiting if entry[1].state is State.WAITING)

    def plan(self) -> Step | None:
        if not self.num_waiting or len(self._in_flight) == STEPS_IN_FLIGHT:
            return None
        step = Step(self._rows, self._rows)
        while self._waiting and len(step.inputs) < self._sequences:
            if (sequence := self._waiting[0][1]).state is State.WAITING:
                if step.inputs and sequence.prompt_length > step.rows_left:
                    break
                step.add_whole(sequence)
                sequence.state = State.RUNNING
            heapq.heappop(self._waiting)
        self.num_waiting -= len(step.sequences)
        self.running += step.sequences
        self._in_flight.append(step)
        return step

    def complete_step(self, results: Iterable[SequenceResult]) -> Iterator[tuple[Sequence, SequenceResult]]:
        for sequence, result in zip(self._in_flight.popleft().sequences, results, strict=True):
            if sequence.state is State.RUNNING:
                sequence.mark_computed(sequence.prompt_length)
                sequence.apply_result(result)
                yield sequence, result

    def reset_prefix_cache(self, preempt: bool = False) -> bool:
        """There is no cache, so it is as empty as it can be."""
        return True

    def erase(self, cache_salt: str, unfinished: Iterable[Sequence]) -> None:
        """Likewise."""
