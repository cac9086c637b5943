"""The scheduler, pace and speculation over given answers, with steps that take the time of a formula."""

import itertools
from collections import deque

from asyncllm.engine.scheduling.cost_model import StepCostModel
from asyncllm.engine.scheduling.scheduler import Scheduler
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.engine.scheduling.speculation import Speculator
from asyncllm.kvcache.blocks import BlockPool
from asyncllm.types.sampling_params import SamplingParams
from asyncllm.worker.messages import SequenceResult
from tests.engine.scheduling.simulation import Limits


def cpu(works, floor=0.009, row=0.00125):
    """SmolLM2-135M on two cores."""
    rows, logit_rows = sum(len(work.tokens) for work in works), sum(work.logit_rows for work in works)
    attended = sum(len(work.tokens) * (work.start + len(work.tokens) / 2) for work in works)
    return max(floor, row * (rows + 0.36 * logit_rows)) + 0.0001 * logit_rows + 0.45e-6 * attended


def int8(works):
    return cpu(works, 0.0045, 0.000625)


def gpu(works, launch=0.002):
    """Only a step of one row a sequence has a graph."""
    rows = sum(len(work.tokens) for work in works)
    return max(0.005, 0.00005 * rows) + launch * (rows > len(works))


class Timeline:
    def __init__(self, config, seconds=cpu, device="cpu", speculation=True, cuts=True, rows=512):
        self.pace = StepCostModel(config, device)
        self.scheduler = Scheduler(Limits(rows, 256, 256, 16), BlockPool(100_000), prefix_caching=False)
        self.scheduler.pacer = self.pace if cuts else None
        self.scheduler.drafter = Speculator(self.pace.slowdown) if speculation else None
        self.now = 0.0
        self.times = {}  # by sequence: when each token came
        self.steps = []
        self._seconds, self._texts, self._in_flight, self._ids = seconds, {}, deque(), itertools.count()

    def add(self, prompt, answer):
        sequence = Sequence(next(self._ids), prompt, SamplingParams(max_tokens=len(answer)), block_size=16)
        self._texts[sequence.id], self.times[sequence] = prompt + answer, []
        self.scheduler.add(sequence)
        return sequence

    def run(self, steps=1_000_000):
        """Returns how long that took."""
        began = self.now
        for _ in range(steps):
            while step := self.scheduler.plan():
                self._in_flight.append(step)
            if not self._in_flight:
                break
            works = self._in_flight.popleft().work
            stall = 0 if self._in_flight else 0.0003 + 0.00005 * len(works)
            seconds = self._seconds(works) + stall
            self.now += seconds
            self.steps.append(works)
            self.pace.stepped(works, seconds)
            for sequence, _ in self.scheduler.land(map(self._outcome, works)):
                self.times[sequence].append(self.now)
                if len(sequence.tokens) == sequence.max_length:
                    self.scheduler.finish(sequence)
        return self.now - began

    def _outcome(self, work):
        if work.draw is None:
            return SequenceResult()
        end = work.start + len(work.tokens)
        drawn = self._texts[work.sequence_id][end - work.drafted : end + 1]
        right = next((index for index in range(work.drafted) if work.tokens[index + 1] != drawn[index]), work.drafted)
        return SequenceResult(drawn[0], accepted=[SequenceResult(token) for token in drawn[1 : right + 1]])
