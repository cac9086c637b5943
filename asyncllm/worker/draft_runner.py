"""Runs the draft model within each step, beside its target, which is the model that is served.

A sequence that it does not guess for is only followed: the draft model computes the KV of the same rows, so that it is
there when their block is cached or stored. For the others it waits for the step's tokens. Its first pass takes those,
and each further pass the guess before. It keeps nothing between steps but the KV.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from numpy import int32
from numpy.typing import NDArray
from torch import Tensor

from asyncllm.kvcache.paged import PagedKV
from asyncllm.models.decoder import Decoder
from asyncllm.ops.batch import BatchBuffer, Span
from asyncllm.worker.messages import DraftReport, Guess, GuessPlan, SampleSpec, SequenceInput, SequenceResult
from asyncllm.worker.sampler import Sampler

logger = logging.getLogger(__name__)


@dataclass
class _Draft:
    """One sequence's guesses, while they are being made."""

    sequence_id: int
    span: Span  # the rows of the next pass
    spec: SampleSpec
    plan: GuessPlan
    guesses: list[Guess] = field(default_factory=list)
    chance: float = 1.0

    def extend(self, guess: Guess) -> bool:
        """False if that is the last."""
        self.guesses.append(guess)
        self.chance *= self.plan.hit_rates[guess.confidence]
        self.span = self.span._replace(tokens=[guess.token], start=self.span.start + len(self.span.tokens))
        return len(self.guesses) < self.plan.most and self.chance >= self.plan.least_chance


class DraftRunner:
    """After an error it does nothing more, and says so in every report. No step fails because of it."""

    def __init__(
        self,
        model: Decoder,
        kv: PagedKV,
        target_buffer: BatchBuffer,
        upload: Callable[[NDArray[int32], Tensor], None],
        target_vocab_size: int,
    ) -> None:
        ops, config, groups = model.ops, model.config, kv.layout.draft_groups
        self._limits = limits = target_buffer.limits
        self._groups = slice(groups.start - 1, None)  # of a span's `other_blocks`
        self._buffer = BatchBuffer(limits, ops.device, upload, [kv.caches[group].spacing for group in groups])
        self._target_sampled = target_buffer.sampled
        self._vocab_size, self._target_vocab_size = config.vocab_size, target_vocab_size
        self._logits = torch.empty(limits.logit_rows, config.vocab_size, dtype=torch.float32, device=ops.device)
        self._states = self._logits.new_empty(limits.logit_rows, config.hidden_size, dtype=ops.activation_dtype)
        forward = partial(model.forward, kv=kv.by_draft_layer(), states=self._states, logits=self._logits)
        self._program = ops.record(forward, self._buffer)
        self._sampler = Sampler(ops, config.vocab_size, self._buffer.sampled, self._logits, lambda *_: ())
        self._seconds, self._has_failed = 0.0, False

    def follow(self, inputs: Sequence[SequenceInput], spans: Sequence[Span]) -> float:
        """Returns the seconds that it took. It must come before the target's pass, for two reasons.

        The target's sampling overwrites the last step's tokens, which are needed here. And on a GPU, blocks may be
        copied out as soon as the target's tokens have arrived.
        """
        self._seconds = 0.0
        wanted = [(span, one.for_draft_model) for one, span in zip(inputs, spans, strict=True) if one.for_draft_model]
        if wanted and not self._has_failed:
            with self._timed_and_guarded():
                if any(span.tokens[0] < 0 for span, _ in wanted):
                    torch.clamp(self._target_sampled, max=self._vocab_size - 1, out=self._buffer.sampled)
                self._write_kv(self._own_span(span, own.backlog) for span, own in wanted if not own.guessing)
        return self._seconds

    def guess(
        self, inputs: Sequence[SequenceInput], spans: Sequence[Span], results: Callable[[], list[SequenceResult]]
    ) -> DraftReport:
        guesses, passes, before = {}, 0, self._seconds
        if not self._has_failed and any(one.for_draft_model and one.for_draft_model.guessing for one in inputs):
            drafts = [draft for draft in map(self._start_draft, inputs, spans, results()) if draft]
            with self._timed_and_guarded():
                guesses = {draft.sequence_id: draft.guesses for draft in drafts}
                while drafts:
                    drafts, passes = self._guess_once(drafts), passes + 1
        return DraftReport(self._seconds, guesses, (self._seconds - before) / max(passes, 1), self._has_failed)

    def close(self) -> None:
        self._program.close()

    @contextmanager
    def _timed_and_guarded(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        except Exception:
            logger.exception("The draft model has failed, so it is off from now on. Requests go on without it")
            self._has_failed = True
        self._seconds += time.monotonic() - began

    def _own_span(self, span: Span, backlog: Sequence[int]) -> Span:
        """The target may pad the same vocabulary to a larger size, and a prompt or a sample can hold such an id."""
        tokens, (blocks, *other_blocks) = [*backlog, *span.tokens], span.other_blocks[self._groups]
        if self._vocab_size < self._target_vocab_size:
            tokens = [min(token, self._vocab_size - 1) for token in tokens]
        return Span(tokens, span.start - len(backlog), blocks, 0, other_blocks=other_blocks)

    def _start_draft(self, one: SequenceInput, span: Span, result: SequenceResult) -> _Draft | None:
        if not (one.for_draft_model and (plan := one.for_draft_model.guessing) and one.sample):
            return None
        tokens = [each.token for each in (result, *result.accepted) if each.token is not None]
        if not tokens:  # so its row does not count as computed
            return None
        if tokens == plan.quoted:
            if one.start % self._limits.block_size + len(tokens) < self._limits.block_size:
                return None
            plan = plan._replace(most=1)  # it has filled a block, so one pass is needed all the same
        span = self._own_span(span._replace(tokens=[span.tokens[0], *tokens]), one.for_draft_model.backlog)
        return _Draft(one.sequence_id, span._replace(logit_rows=1), self._own_spec(one.sample), plan)

    def _own_spec(self, spec: SampleSpec) -> SampleSpec:
        """With the target's seed and filters, both draw the same token where their probabilities are close."""
        if self._vocab_size < self._target_vocab_size:  # these may name a token that it has no logit for
            spec = spec._replace(logit_bias=None, allowed_token_ids=None, banned=(), penalties=None)
        return spec._replace(logprobs=None, is_guided=False)

    def _guess_once(self, drafts: list[_Draft]) -> list[_Draft]:
        """Returns those that go on."""
        spans = [draft.span for draft in drafts]
        if sum(len(span.tokens) for span in spans) > self._limits.rows:
            self._write_kv(span._replace(tokens=span.tokens[:-1], logit_rows=0) for span in spans)
            spans = [span._replace(tokens=span.tokens[-1:], start=span.start + len(span.tokens) - 1) for span in spans]
        self._program.run(spans)
        # Row by row, since for more rows torch would wake threads that compete with the kernels'.
        probabilities = [row.softmax(0) for row in self._logits[: len(drafts)]]
        inputs = [
            SequenceInput(draft.sequence_id, span.tokens, span.start, span.blocks, draft.spec)
            for draft, span in zip(drafts, spans, strict=True)
        ]
        going_on, results = [], self._sampler.sample(inputs, self._states).results()
        for draft, own, result in zip(drafts, probabilities, results, strict=True):
            if result.token is not None and result.token < self._target_vocab_size:
                confidence = min(int(10 * float(own[result.token].nan_to_num())), 9)
                if draft.extend(Guess(result.token, confidence)):
                    going_on.append(draft)
        return going_on

    def _write_kv(self, spans: Iterable[Span]) -> None:
        """With their backlogs, the spans may have more rows than one pass holds."""
        batch: list[Span] = []
        room = self._limits.rows
        for span in spans:
            tokens, start = span.tokens, span.start
            while tokens:
                batch.append(span._replace(tokens=(taken := tokens[:room]), start=start))
                tokens, start, room = tokens[len(taken) :], start + len(taken), room - len(taken)
                if not room:
                    self._program.run(batch)
                    batch, room = [], self._limits.rows
        if batch:
            self._program.run(batch)
