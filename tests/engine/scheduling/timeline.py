"""The scheduler, cost_model and speculation over given answers, with steps that take the time of a formula."""

import itertools
from collections import deque

from asyncllm.engine.scheduling.cost_model import StepCostModel
from asyncllm.engine.scheduling.ngram_proposer import MAX_INDEXED_TOKENS, NgramProposer
from asyncllm.engine.scheduling.scheduler import Scheduler
from asyncllm.engine.scheduling.sequence import Sequence
from asyncllm.engine.scheduling.speculation import Speculator
from asyncllm.kvcache.blocks import BlockPool
from asyncllm.kvcache.groups.manager import CacheManager
from asyncllm.kvcache.groups.retention import Retention
from asyncllm.models.spec import ModelSpec
from asyncllm.ops.profile import GPU_PROFILE, cpu_profile
from asyncllm.types.sampling_params import SamplingParams
from asyncllm.worker.messages import SequenceResult
from tests.engine.scheduling.simulation import Limits

PROFILES = {"cpu": cpu_profile(cores=2, has_avx512=True), "cuda": GPU_PROFILE}


def cpu(inputs, floor=0.009, row=0.00125):
    """SmolLM2-135M on two cores."""
    rows, logit_rows = sum(len(planned.tokens) for planned in inputs), sum(planned.logit_rows for planned in inputs)
    attended = sum(len(planned.tokens) * (planned.start + len(planned.tokens) / 2) for planned in inputs)
    return max(floor, row * (rows + 0.36 * logit_rows)) + 0.0001 * logit_rows + 0.45e-6 * attended


def int8(inputs):
    return cpu(inputs, 0.0045, 0.000625)


def gpu(inputs, launch=0.002):
    """Only a step of one row a sequence has a graph."""
    rows = sum(len(planned.tokens) for planned in inputs)
    return max(0.005, 0.00005 * rows) + launch * (rows > len(inputs))


class Timeline:
    def __init__(
        self,
        config,
        seconds=cpu,
        device="cpu",
        speculation=True,
        cuts=True,
        rows=512,
        max_indexed_tokens=MAX_INDEXED_TOKENS,
        state_size=0,
    ):
        self.cost_model = StepCostModel(ModelSpec(config).cost._replace(state_size=state_size), PROFILES[device])
        self.quotes = NgramProposer(max_indexed_tokens)
        self.scheduler = Scheduler(
            Limits(rows, 256, 256, 16),
            CacheManager(BlockPool(100_000), [Retention(16)]),
            prefix_caching=False,
            prefill_limiter=self.cost_model if cuts else None,
            drafter=Speculator(self.cost_model.draft_slowdown, [self.quotes]) if speculation else None,
        )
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
            inputs = (step := self._in_flight.popleft()).inputs
            stall = 0 if self._in_flight else 0.0003 + 0.00005 * len(inputs)
            seconds = self._seconds(inputs) + stall
            results = [*map(self._result, inputs)]
            self.now += seconds + self.beside_step(step, results, seconds)
            self.steps.append(inputs)
            self.cost_model.record_step(inputs, seconds)
            for sequence, _ in self.scheduler.complete_step(results):
                self.times[sequence].append(self.now)
                if len(sequence.tokens) == sequence.max_length:
                    self.scheduler.finish(sequence)
        return self.now - began

    def beside_step(self, step, results, seconds):
        """The seconds that a draft model adds."""
        return 0

    def _result(self, planned):
        if planned.sample is None:
            return SequenceResult()
        end = planned.start + len(planned.tokens)
        drawn = self._texts[planned.sequence_id][end - planned.drafted : end + 1]
        right = next(
            (index for index in range(planned.drafted) if planned.tokens[index + 1] != drawn[index]), planned.drafted
        )
        return SequenceResult(drawn[0], accepted=[SequenceResult(token) for token in drawn[1 : right + 1]])
