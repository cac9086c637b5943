"""A scheduler over a pretend model, whose KV is a hash of the prefix, so that any wrong block changes a token."""

import itertools
from collections import deque
from typing import NamedTuple

from asyncllm.engine.plan import PENDING_TOKEN, Outcome, Score
from asyncllm.engine.scheduler import Scheduler
from asyncllm.engine.sequence import Sequence, State
from asyncllm.kvcache.blocks import BlockPool
from asyncllm.sampling_params import SamplingParams

VOCABULARY = 11
EOS = 0


class Limits(NamedTuple):
    rows: int = 64
    sequences: int = 8
    logit_rows: int = 8
    block_size: int = 4


def prefix_kv(root, tokens):
    return list(itertools.accumulate(tokens, lambda state, token: hash((state, token)), initial=root_kv(root)))[1:]


def root_kv(root):
    return int.from_bytes(root[:7])


def next_token(kv):
    return hash(tuple(kv)) % VOCABULARY


def expected_tokens(sequence):
    tokens = sequence.tokens[: sequence.prompt_length]
    while len(tokens) < sequence.max_length:
        tokens.append(next_token(prefix_kv(sequence.root, tokens)))
        if tokens[-1] in sequence.stop_tokens:
            break
    return tokens


class Simulation:
    """A step runs only when it lands, which is the latest that a real one could."""

    def __init__(self, num_blocks=64, prefix_caching=True, chunked_prefill=True, **limits):
        self.limits = Limits(**limits)
        self.pool = BlockPool(num_blocks)
        self.scheduler = Scheduler(
            self.limits, self.pool, prefix_caching=prefix_caching, chunked_prefill=chunked_prefill
        )
        self.memory = {}
        self.in_flight = deque()
        self.history = []
        self.finished = []
        self._drawn = {}
        self._ids = itertools.count()

    def add(self, prompt, max_tokens=4, *, priority=0, cache_salt=None, ignore_eos=True, **options):
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=ignore_eos, **options)
        sequence = Sequence(
            next(self._ids),
            list(prompt),
            params,
            block_size=self.limits.block_size,
            eos_token_ids=[EOS],
            cache_salt=cache_salt,
            priority=priority,
            scores_prompt=params.prompt_logprobs is not None,
        )
        self.scheduler.add(sequence)
        return sequence

    def plan(self):
        if step := self.scheduler.plan():
            assert sum(len(work.tokens) for work in step.work) <= self.limits.rows
            assert sum(work.logit_rows for work in step.work) <= self.limits.logit_rows
            assert len({work.sequence_id for work in step.work}) == len(step.work) <= self.limits.sequences
            self.in_flight.append(step)
            self.history.append(step.work)
            assert len(self.in_flight) <= 2
            self.check_writers()
        return step

    def land(self):
        step = self.in_flight.popleft()
        outcomes = [self._run(sequence, work) for sequence, work in zip(step.sequences, step.work, strict=True)]
        self._drawn = {work.sequence_id: outcome.token for work, outcome in zip(step.work, outcomes, strict=True)}
        for sequence, outcome in self.scheduler.land(outcomes):
            if outcome.token in sequence.stop_tokens or len(sequence.tokens) == sequence.max_length:
                self.scheduler.finish(sequence)
                self.finished.append(sequence)

    def run(self):
        for _ in range(100_000):
            while self.plan():
                pass
            if not self.in_flight:
                return
            self.land()
        raise AssertionError("the steps never end")

    def slot(self, blocks, position):
        return blocks[position // self.limits.block_size], position % self.limits.block_size

    def check_writers(self):
        """A block that a step in flight writes is held, and by its writer alone."""
        writers = {}
        for step in self.in_flight:
            for work in step.work:
                for position in range(work.start, work.start + len(work.tokens)):
                    block, _ = self.slot(work.blocks, position)
                    assert writers.setdefault(block, work.sequence_id) == work.sequence_id
                    assert self.pool._holders[block] == 1
                    assert block not in self.pool._digests

    def _run(self, sequence, work):
        tokens = [self._drawn[work.sequence_id]] if work.tokens[0] == PENDING_TOKEN else work.tokens
        kv = [self.memory[self.slot(work.blocks, position)] for position in range(work.start)]
        for position, token in enumerate(tokens, work.start):
            kv.append(hash((kv[-1] if kv else root_kv(sequence.root), token)))
            self.memory[self.slot(work.blocks, position)] = kv[-1]
        if work.scored:
            assert len(work.scored) == len(tokens) - (work.draw is not None)
        if work.draw and sequence.penalized:
            assert prefix_kv(sequence.root, work.draw.history) == kv
        scores = [Score(token, 0.0, 1, [], []) for token in work.scored]
        return Outcome(next_token(kv) if work.draw else None, None, scores)


class SlowRemote:
    """A remote cache that has every prefix, and delivers as much of one as it is told to, when it is told to."""

    def __init__(self, simulation):
        self.loading = []
        self._simulation = simulation
        simulation.scheduler.remote = self

    def load(self, sequence):
        if len(sequence.tokens) < 2 * self._simulation.limits.block_size:
            return False
        self.loading.append((sequence, sequence.blocks, sequence.computed))
        return True

    def save(self, sequence):
        assert sequence.state is not State.FINISHED

    def forget(self, sequence):
        pass

    def deliver(self, index, share):
        simulation = self._simulation
        sequence, blocks, start = self.loading.pop(index)
        end = int(len(sequence.tokens) * share)
        for position, value in list(enumerate(prefix_kv(sequence.root, sequence.tokens)))[start:end]:
            simulation.memory[simulation.slot(blocks, position)] = value
        simulation.scheduler.loaded(sequence, end)
