"""Runs planned steps on a model, off the event loop. The only code that knows tensors, models and devices together."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from numpy import int32
from numpy.typing import NDArray
from torch import Tensor

from asyncllm.kvcache.paged import PagedKV
from asyncllm.lora.targets import AdapterWeights
from asyncllm.models.decoder import Decoder
from asyncllm.ops.backend import Ops
from asyncllm.ops.batch import NO_SLOT, BatchBuffer, Span, StepLimits
from asyncllm.worker.messages import PENDING_TOKEN, SequenceInput, SequenceResult
from asyncllm.worker.profiler import Profile
from asyncllm.worker.sampler import Sampled, Sampler


class Submitted(Future[list[SequenceResult]]):
    def __init__(self, works: Sequence[SequenceInput]) -> None:
        super().__init__()
        self.works = works
        self.submitted_at = self.ended_at = time.monotonic()
        self.set_running_or_notify_cancel()

    def fail_with(self, job: Future[None]) -> None:
        """A job fails without running if its thread can't be started, or bound to the device."""
        if (error := job.exception()) is not None and not self.done():
            self.set_exception(error)


_Held = deque[tuple[Sampled, Submitted]]


class Runner:
    def __init__(self, model: Decoder, kv: PagedKV, limits: StepLimits, fingerprint: bytes = b"") -> None:
        self.ops = ops = model.ops
        self.kv = kv
        self.limits = limits
        self.fingerprint = fingerprint
        self.profile: Profile | None = None
        self._latest: Submitted | None = None
        self._held: _Held = deque()  # a step that is done, while the one behind it gets ready
        buffer = BatchBuffer(limits, ops.device, partial(_upload_and_report, ops, self._held))
        logits = torch.empty(limits.logit_rows, model.config.vocab_size, dtype=torch.float32, device=ops.device)
        self._states = logits.new_empty(limits.logit_rows, model.config.hidden_size, dtype=ops.activation_dtype)
        forward = partial(model.forward, kv=kv.cache, states=self._states, logits=logits)
        self._program = ops.record(forward, buffer)
        # A recording of their own, so that adapters cost nothing in a step that has none.
        self.adapters = model.adapters
        self._adapted_program = ops.record(partial(forward, adapted=True), buffer) if self.adapters else None
        self._fills: dict[int, AdapterWeights] = {}
        self._sampler = Sampler(ops, model.config.vocab_size, buffer.drawn, logits)
        self._drawn_rows: dict[int, int] = {}
        self._launcher = ThreadPoolExecutor(1, "asyncllm-runner", ops.bind_thread)
        # A device works after its launch has returned. Waiting for it apart lets the next step be launched meanwhile.
        self._waiter = ThreadPoolExecutor(1, "asyncllm-waiter", ops.bind_thread)

    def submit(self, works: Sequence[SequenceInput]) -> Submitted:
        """Steps run in the order of submission, and once submitted they can't be cancelled."""
        self._latest = step = Submitted(works)
        fills, self._fills = self._fills, {}
        self._launcher.submit(self._launch, step, fills).add_done_callback(step.fail_with)
        return step

    def start_profile(self) -> Profile:
        """Before the first step."""
        self.profile = Profile([program for program in (self._program, self._adapted_program) if program])
        return self.profile

    def fill_slot(self, slot: int, weights: AdapterWeights) -> None:
        """Steps that have been submitted still see the adapter that was there, and later ones see this."""
        self._fills[slot] = weights

    def stop(self) -> None:
        """Finish the submitted steps and drop the recording."""
        self._launcher.shutdown()
        self._waiter.shutdown()
        _report(self._held)
        if self.profile:
            self.profile.close()
        self._program.close()
        if self._adapted_program:
            self._adapted_program.close()

    def close(self) -> None:
        self.stop()
        self.ops.close()

    def _launch(self, step: Submitted, fills: Mapping[int, AdapterWeights]) -> None:
        began = time.monotonic()
        try:
            program = self._program
            if self.adapters and self._adapted_program:
                for slot, weights in fills.items():
                    self.adapters.fill(slot, weights)
                if any(work.adapter_slot is not None for work in step.works):
                    program = self._adapted_program
            program.run(self._spans(step.works))
            ran = time.monotonic()
            sampled = self._sampler.sample(step.works, self._states)
            if self.profile:
                self.profile.stepped(sum(len(work.tokens) for work in step.works), began, ran, sampled.draw_seconds)
        except BaseException as error:
            _report(self._held)
            step.set_exception(error)
            return
        if sampled.download.fence:
            self._waiter.submit(_collect, sampled, step).add_done_callback(step.fail_with)
        else:
            self._held.append((sampled, step))
            if step is self._latest:
                _report(self._held)

    def _spans(self, works: Sequence[SequenceInput]) -> list[Span]:
        spans, drawn_rows, row = [], {}, 0
        for work in works:
            tokens = work.tokens
            if tokens[0] == PENDING_TOKEN:
                tokens = [~self._drawn_rows[work.sequence_id], *tokens[1:]]
            slot = NO_SLOT if work.adapter_slot is None else work.adapter_slot
            spans.append(Span(tokens, work.start, work.blocks, work.logit_rows, slot))
            row += spans[-1].logit_rows
            if work.draw:
                drawn_rows[work.sequence_id] = row - 1
        self._drawn_rows = drawn_rows
        return spans


def _upload_and_report(ops: Ops, held: _Held, values: NDArray[int32], out: Tensor) -> None:
    """The last thing before the next step's kernels. Told any sooner, the loop would take the GIL and hold them up."""
    ops.upload(values, out)
    _report(held)


def _report(held: _Held) -> None:
    while held:
        _collect(*held.popleft())


def _collect(sampled: Sampled, step: Submitted) -> None:
    try:
        outcomes = sampled.outcomes()
    except BaseException as error:
        step.set_exception(error)
    else:
        step.ended_at = time.monotonic()
        step.set_result(outcomes)
