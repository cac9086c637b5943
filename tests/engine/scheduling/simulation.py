"""A scheduler over a pretend model, whose KV is a hash of the prefix, so that any wrong block changes a token."""

import itertools
import operator
import random
from collections import deque
from functools import partial
from typing import NamedTuple

from asyncllm.engine.offload.race import Offer, Race, RaceRules
from asyncllm.engine.scheduling.scheduler import Scheduler
from asyncllm.engine.scheduling.sequence import Sequence, State
from asyncllm.kvcache.blocks import BlockPool
from asyncllm.kvcache.groups.manager import CacheManager
from asyncllm.kvcache.groups.retention import Retention
from asyncllm.kvcache.identity import root_digest
from asyncllm.kvcache.spans import SpanGrid
from asyncllm.types.errors import EngineGenerateError
from asyncllm.types.sampling_params import SamplingParams
from asyncllm.worker.messages import PENDING_TOKEN, SequenceResult, TokenLogprobs

VOCABULARY = 11
EOS = 0


class Limits(NamedTuple):
    rows: int = 64
    sequences: int = 8
    logit_rows: int = 8
    block_size: int = 4


def prefix_kv(sequence, tokens):
    """Of these tokens, under the sequence's salt and adapter."""
    root = int.from_bytes(root_digest(sequence.cache_salt)[:7]) + int.from_bytes(sequence.adapter_digest or b"")
    return list(itertools.accumulate(tokens, lambda state, token: hash((state, token)), initial=root))[1:]


def next_token(kv, banned=()):
    token = hash(tuple(kv)) % VOCABULARY
    return token + 1 if token in banned else token


def expected_tokens(sequence, stops=True):
    tokens = sequence.tokens[: sequence.prompt_length]
    while len(tokens) < sequence.max_length:
        banned = sequence.stop_tokens if len(tokens) - sequence.prompt_length < sequence.params.min_tokens else ()
        tokens.append(next_token(prefix_kv(sequence, tokens), banned))
        if stops and tokens[-1] in sequence.stop_tokens:
            break
    return tokens


class Simulation:
    """A step runs only when it lands, which is the latest that a real one could.

    `windows` has an entry for each cache group. A step checks that each slot that it reads is held, and has its KV.
    """

    def __init__(self, num_blocks=64, prefix_caching=True, chunked_prefill=True, windows=(0,), run_blocks=1, **limits):
        self.limits, self.windows = Limits(**limits), windows
        self.pool = BlockPool(num_blocks)
        self.cache = self._make_cache([Retention(self.limits.block_size, one, run_blocks) for one in windows])
        self.scheduler = Scheduler(
            self.limits, self.cache, prefix_caching=prefix_caching, chunked_prefill=chunked_prefill
        )
        self.memory = {}
        self.in_flight = deque()
        self.history = []
        self.finished = []
        self.accepted = self.rejected = self.deferred = self.deferred_drafts = 0
        self.spoils_drafts = False
        self.unread = ()  # the groups of a draft model that has been dropped
        self.failing, self.failed = set(), set()  # the sequences whose next token can't be sampled, or could not
        self._siblings = {}
        self._drawn = {}
        self._ids = itertools.count()

    def add(
        self,
        prompt,
        max_tokens=4,
        *,
        priority=0,
        cache_salt=None,
        adapter=None,
        ignore_eos=True,
        guide=None,
        sibling_of=None,
        **options,
    ):
        """A sibling is another answer of one request, and starts at the first answer's first token."""
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=ignore_eos, **options)
        sequence = Sequence(
            next(self._ids),
            list(prompt),
            params,
            block_size=self.limits.block_size,
            eos_token_ids=[EOS],
            cache_salt=cache_salt,
            adapter_digest=adapter,
            priority=priority,
            wants_prompt_logprobs=params.prompt_logprobs is not None,
            guide=guide,
        )
        if sibling_of:
            self._siblings.setdefault(sibling_of, []).append(sequence)
        else:
            self.scheduler.add(sequence)
        return sequence

    def plan(self):
        if step := self.scheduler.plan():
            assert sum(len(planned.tokens) for planned in step.inputs) <= self.limits.rows
            assert sum(planned.logit_rows for planned in step.inputs) <= self.limits.logit_rows
            assert len({planned.sequence_id for planned in step.inputs}) == len(step.inputs) <= self.limits.sequences
            self.in_flight.append(step)
            self.history.append(step.inputs)
            assert len(self.in_flight) <= 2
            self.check_writers()
        return step

    def complete(self):
        step = self.in_flight.popleft()
        results = [self._run(sequence, planned) for sequence, planned in zip(step.sequences, step.inputs, strict=True)]
        pairs = zip(step.inputs, results, strict=True)
        self._drawn = {planned.sequence_id: result.token for planned, result in pairs if not planned.drafted}
        for sequence, result in self.scheduler.complete_step(results):
            for sibling in self._siblings.pop(sequence, ()):
                if sibling.state is State.NEW:
                    self.scheduler.add(sibling)
            if result.error or result.token in sequence.stop_tokens or len(sequence.tokens) == sequence.max_length:
                self.scheduler.finish(sequence)
                self.finished.append(sequence)
        self.check_blocks()

    def run(self):
        for _ in range(100_000):
            while self.plan():
                pass
            if not self.in_flight:
                return
            self.complete()
        raise AssertionError("the steps never end")

    def slot(self, blocks, position):
        return blocks[position // self.limits.block_size], position % self.limits.block_size

    def check_writers(self):
        """A block that a step in flight writes is held, and by its writer alone."""
        writers = {}
        for step in self.in_flight:
            for planned in step.inputs:
                for _, _, (block, _) in self._slots(planned, planned.start + len(planned.tokens)):
                    assert writers.setdefault(block, planned.sequence_id) == planned.sequence_id
                    assert self.pool._holders[block] == 1
                    assert block not in self.pool._digests

    def check_blocks(self):
        """A sequence that no step writes holds no block beyond its tokens."""
        for sequence in self.scheduler.running:
            if not sequence.steps_in_flight:
                blocks = -(-len(sequence.tokens) // self.limits.block_size)
                assert max(map(len, sequence.tables.by_group)) <= blocks

    def _make_cache(self, retentions):
        return CacheManager(self.pool, retentions)

    def _slots(self, planned, end, reads=False):
        """The group, the position and the slot of each row up to `end`, or of all that they read before the first."""
        for group, (window, blocks) in enumerate(
            zip(self.windows, [planned.blocks, *planned.other_blocks], strict=True)
        ):
            oldest = max(planned.start + 1 - window, 0) if window else 0
            for position in () if group in self.unread else range(oldest if reads else planned.start, end):
                yield group, position, self.slot(blocks, position)

    def _run(self, sequence, planned):
        if sequence in self.failed or (sequence in self.failing and planned.sample and not planned.drafted):
            self.failed.add(sequence)
            self._spoil(planned)
            return SequenceResult(error=EngineGenerateError("the logits are NaN"))
        tokens = [self._drawn[planned.sequence_id] if token == PENDING_TOKEN else token for token in planned.tokens]
        assert planned.start + len(tokens) < sequence.max_length
        kv = prefix_kv(sequence, sequence.tokens[: planned.start] + tokens)
        self._forward(planned, kv)
        if planned.prompt_targets:
            assert len(planned.prompt_targets) == len(tokens) - (planned.sample is not None)
        if planned.sample and sequence.penalized:
            assert prefix_kv(sequence, sequence.tokens) == kv[: len(kv) - planned.drafted]
        scores = [TokenLogprobs(token, 0.0, 1, [], []) for token in planned.prompt_targets]
        masks = planned.drafted + 1
        if planned.sample and (guide := sequence.guide):
            if not (masks := len(guide.allowed(0))):
                self.deferred += 1
                self.deferred_drafts += bool(planned.drafted)
                return SequenceResult(prompt_logprobs=scores, mask_was_late=True)
            assert guide.generated == sequence.tokens[sequence.prompt_length :]
            assert guide.draft == tokens[len(tokens) - planned.drafted :]
        if planned.drafted:
            return self._verify(planned, kv[: planned.start + masks])
        return SequenceResult(next_token(kv, planned.sample.banned) if planned.sample else None, None, scores)

    def _forward(self, planned, kv):
        for group, position, slot in self._slots(planned, planned.start, reads=True):
            assert slot[0] in self.pool._holders, "a step reads a freed block"
            assert self.memory[slot] == (group, kv[position])
        self.memory |= {slot: (group, kv[position]) for group, position, slot in self._slots(planned, len(kv))}

    def _spoil(self, planned):
        self.memory |= {slot: -1 for _, _, slot in self._slots(planned, planned.start + len(planned.tokens))}

    def _verify(self, planned, kv):
        if self.spoils_drafts:
            self._spoil(planned)
            return SequenceResult()
        drawn = [next_token(kv[:end], planned.sample.banned) for end in range(planned.start + 1, len(kv) + 1)]
        right = len(list(itertools.takewhile(bool, map(operator.eq, drawn[:-1], planned.tokens[1:]))))
        self.accepted += right
        self.rejected += planned.drafted - right
        return SequenceResult(drawn[0], accepted=[SequenceResult(token) for token in drawn[1 : right + 1]])


class Oracle:
    """A drafter that knows the answers, even past a stop token, and lies at random."""

    def __init__(self, answer, seed=0, honesty=0.8, longest=7):
        self._answer, self._rng, self._honesty, self._longest = answer, random.Random(seed), honesty, longest

    def draft(self, step):
        drafts, spare = {}, min(step.rows_left, step.logit_rows_left)
        for index, sequence in enumerate(step.sequences):
            room = sequence.room_for_drafts() if len(step.inputs[index].tokens) == 1 else 0
            if count := min(room, self._rng.randint(0, self._longest), spare):
                truth = [*self._answer(sequence), *[1] * count][sequence.planned : sequence.planned + count]
                # A lie stays within the vocabulary, as every real guess does.
                drafts[index] = [token if self._rng.random() < self._honesty else abs(token - 1) for token in truth]
                spare -= count
        return drafts

    def forget(self, sequence):
        assert sequence.state is State.FINISHED


class SlowGuide:
    """Allows every token, but some of its masks come only when it is told so, and some of a draft's never."""

    def __init__(self, rng):
        self.generated, self.draft = None, []
        self.is_late = self.is_closed = False
        self._rng, self._has_mask, self._stalls = rng, False, rng.random() < 0.7

    @property
    def is_stalled(self):
        return self.is_late and self._stalls

    def room_for_drafts(self, most):
        return most

    def ask_draft(self, draft):
        self.draft = draft

    def ask(self, generated):
        self.draft = []
        if generated or self.generated is None:
            self.generated = [*(self.generated or ()), *generated]
            self._has_mask = self._rng.random() < 0.5
            self.is_late = not self._has_mask and bool(generated) and self._rng.random() < 0.3

    def allowed(self, deadline):
        assert not self.is_late, "a step has a row that it was told to leave out"
        self.is_late = not self._has_mask
        return [True] * (1 + min(self._rng.randint(0, 7), len(self.draft))) if self._has_mask else []

    def arrive(self):
        self._has_mask, self.is_late = True, False

    def close(self):
        self.arrive()
        self.is_closed = True


class SlowOffload:
    """A remote cache that has every chunk, and races for each when it is told to. Its clock moves only by hand.

    With `tails`, it also has every tail, as if from several tiers, so its objects overlap in every possible way.
    """

    def __init__(self, simulation, chunk_blocks=2, token_seconds=0.001, tails=False):
        size = simulation.limits.block_size
        self.rules = RaceRules(chunk_blocks * size, size, grace_seconds=0.03)
        self.now = 0.0
        self.offers = {}  # by race: the spans of the objects that may still come
        self.scatters = []
        self._simulation, self._token_seconds, self._tails = simulation, token_seconds, tails
        self._grid = SpanGrid(chunk_blocks * size, size)
        simulation.scheduler._offload = self

    def load(self, sequence):
        grid, start = self._grid, sequence.planned
        stop = (grid.block_start if self._tails else grid.chunk_start)(len(sequence.tokens))
        offers = self.offers[Race(sequence, stop, self.rules, self._token_seconds, self.now)] = grid.chunks(start, stop)
        if self._tails:
            for first in range(grid.chunk_start(start), stop, grid.chunk_size):
                offers += grid.tails(max(first, start), stop)
        self.update_loads()

    def update_loads(self):
        for race, offers in list(self.offers.items()):
            race.update(partial(self._offers_in, offers), self.now)
            if race.is_over:
                del self.offers[race]

    def save(self, sequence):
        assert sequence.state is not State.FINISHED

    def forget(self, sequence):
        for race in [race for race in self.offers if race.sequence is sequence]:
            race.cancel()
            del self.offers[race]

    def chunk(self, index):
        return range(index * self.rules.chunk_size, (index + 1) * self.rules.chunk_size)

    def arrive(self, race, span):
        """An object's bytes have come. From now until `settle`, its blocks hold rubbish."""
        self.offers[race].remove(span)
        if race.wants(span):
            size, blocks = self.rules.block_size, race.claim(span)
            values = self._values(race, span)
            slots = [(block, offset) for block in blocks for offset in range(size)]
            writes = zip(slots, values, strict=True)
            writes = {slot: value for slot, value in writes if slot[0] >= 0 and value is not None}
            held = [block for block in blocks if block >= 0]
            self._simulation.pool.hold(held)
            self._simulation.memory.update(dict.fromkeys(writes, -1))
            self.scatters.append((race, span, held, writes))

    def settle(self, place=0, sound=True):
        race, span, held, writes = self.scatters.pop(place)
        if sound:
            self._simulation.memory.update(writes)
        self._simulation.pool.release(held)
        race.credit(race.settle(span, "store" if sound else None), self.now)

    def deliver(self, *chunks):
        """The oldest race's chunks, by index; by default all that it is still offered."""
        race = next(iter(self.offers))
        for span in [*map(self.chunk, chunks)] or list(self.offers[race]):
            self.arrive(race, span)
        while self.scatters:
            self.settle()

    def _values(self, race, span, groups=(0,)):
        kv = prefix_kv(race.sequence, race.sequence.tokens)[span.start : span.stop]
        return [(group, value) for group in groups for value in kv]

    def _offers_in(self, offers, chunk):
        return [Offer(span, True) for span in offers if span.start in self.chunk(chunk)]
