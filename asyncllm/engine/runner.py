"""Runs planned steps on a model, off the event loop. The only code that knows tensors, models and devices together."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch

from asyncllm.engine.plan import PENDING_TOKEN, Outcome, Work
from asyncllm.engine.sampler import Sampled, Sampler
from asyncllm.kvcache.paged import PagedKV
from asyncllm.lora.targets import AdapterWeights
from asyncllm.models.decoder import Decoder
from asyncllm.ops.batch import NO_SLOT, BatchBuffer, Span, StepLimits


class Runner:
    def __init__(self, model: Decoder, kv: PagedKV, limits: StepLimits, fingerprint: bytes = b"") -> None:
        self.ops = ops = model.ops
        self.kv = kv
        self.limits = limits
        self.fingerprint = fingerprint
        buffer = BatchBuffer(limits, ops.device, ops.upload)
        self._logits = torch.empty(limits.logit_rows, model.config.vocab_size, dtype=torch.float32, device=ops.device)
        self._states = self._logits.new_empty(limits.logit_rows, model.config.hidden_size, dtype=ops.activation_dtype)
        forward = partial(model.forward, kv=kv.cache, states=self._states, logits=self._logits)
        self._program = ops.record(forward, buffer)
        # A recording of their own, so that adapters cost nothing in a step that has none.
        self.adapters = model.adapters
        self._adapted_program = ops.record(partial(forward, adapted=True), buffer) if self.adapters else None
        self._fills: dict[int, AdapterWeights] = {}
        self._sampler = Sampler(ops, model.config.vocab_size, buffer.drawn)
        self._drawn_rows: dict[int, int] = {}
        self._launcher = ThreadPoolExecutor(1, "asyncllm-runner", ops.bind_thread)
        # A device works after its launch has returned. Waiting for it apart lets the next step be launched meanwhile.
        self._waiter = ThreadPoolExecutor(1, "asyncllm-waiter", ops.bind_thread)

    def submit(self, works: Sequence[Work]) -> Future[list[Outcome]]:
        """Steps run in the order of submission, and once submitted they can't be cancelled."""
        outcomes: Future[list[Outcome]] = Future()
        outcomes.set_running_or_notify_cancel()
        fills, self._fills = self._fills, {}
        self._launcher.submit(self._launch, works, fills, outcomes)
        return outcomes

    def fill_slot(self, slot: int, weights: AdapterWeights) -> None:
        """Steps that have been submitted still see the adapter that was there, and later ones see this."""
        self._fills[slot] = weights

    def stop(self) -> None:
        """Finish the submitted steps and drop the recording."""
        self._launcher.shutdown()
        self._waiter.shutdown()
        self._program.close()
        if self._adapted_program:
            self._adapted_program.close()

    def close(self) -> None:
        self.stop()
        self.ops.close()

    def _launch(
        self, works: Sequence[Work], fills: Mapping[int, AdapterWeights], outcomes: Future[list[Outcome]]
    ) -> None:
        try:
            program = self._program
            if self.adapters and self._adapted_program:
                for slot, weights in fills.items():
                    self.adapters.fill(slot, weights)
                if any(work.adapter_slot is not None for work in works):
                    program = self._adapted_program
            program.run(self._spans(works))
            sampled = self._sampler.sample(works, self._states, self._logits)
        except BaseException as error:
            outcomes.set_exception(error)
            return
        if sampled.download.fence:
            self._waiter.submit(_collect, sampled, outcomes)
        else:
            _collect(sampled, outcomes)

    def _spans(self, works: Sequence[Work]) -> list[Span]:
        spans, drawn_rows, row = [], {}, 0
        for work in works:
            tokens = [~self._drawn_rows[work.sequence_id]] if work.tokens[0] == PENDING_TOKEN else work.tokens
            slot = NO_SLOT if work.adapter_slot is None else work.adapter_slot
            spans.append(Span(tokens, work.start, work.blocks, work.logit_rows, slot))
            row += spans[-1].logit_rows
            if work.draw:
                drawn_rows[work.sequence_id] = row - 1
        self._drawn_rows = drawn_rows
        return spans


def _collect(sampled: Sampled, outcomes: Future[list[Outcome]]) -> None:
    try:
        outcomes.set_result(sampled.outcomes())
    except BaseException as error:
        outcomes.set_exception(error)
