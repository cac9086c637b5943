"""One step on the device: describe the batch, replay the model's recorded forward pass, and sample."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from numpy import int32
from numpy.typing import NDArray
from torch import Tensor

from asyncllm.kvcache.paged import PagedKV
from asyncllm.lora.stacks import AdapterStacks
from asyncllm.lora.tables import ProgramWithTables
from asyncllm.lora.targets import AdapterWeights
from asyncllm.models.decoder import Decoder
from asyncllm.ops.batch import NO_SLOT, BatchBuffer, Span, StepLimits
from asyncllm.ops.pool import Fence
from asyncllm.worker.draft_runner import DraftRunner
from asyncllm.worker.logits_processors import MaskSource
from asyncllm.worker.messages import PENDING_TOKEN, DraftReport, SequenceInput, SequenceResult
from asyncllm.worker.profiler import Profiler
from asyncllm.worker.sampler import Sampler


class LaunchedStep(NamedTuple):
    fence: Fence | None  # set if the device may still be working on it
    results: Callable[[], list[SequenceResult]]  # waits for the device. Call it once
    draft_report: DraftReport | None = None


class Runner:
    """It owns `kv`, which is freed when the runner closes."""

    def __init__(
        self,
        model: Decoder,
        adapters: AdapterStacks | None,
        kv: PagedKV,
        limits: StepLimits,
        before_kernels: Callable[[], None],
        masks: MaskSource = lambda sequence_id, deadline: (),
        profile_seconds: float | None = None,
        draft_model: Decoder | None = None,
    ) -> None:
        """With `profile_seconds`, a profile is logged that often."""
        self.ops = ops = model.ops
        self.kv = kv

        def upload(values: NDArray[int32], out: Tensor) -> None:
            ops.upload(values, out)
            before_kernels()

        spacings = [kv.caches[group].spacing for group in kv.layout.target_groups]
        buffer = BatchBuffer(limits, ops.device, upload, spacings, kv.layout.state_blocks)
        logits = torch.empty(limits.logit_rows, model.config.vocab_size, dtype=torch.float32, device=ops.device)
        self._states = logits.new_empty(limits.logit_rows, model.config.hidden_size, dtype=ops.activation_dtype)
        forward = partial(model.forward, kv=kv.by_layer(), states=self._states, logits=logits)
        self._program = ops.record(forward, buffer)
        # Adapters have a recording of their own, so that they cost nothing in a step that has none.
        self._adapters = adapters
        self._adapted_program = adapters and ProgramWithTables(
            model, adapters.tables, partial(forward, adapters=adapters), buffer, self._states, logits
        )
        self._programs = [program for program in (self._program, self._adapted_program) if program]
        self._sampler = Sampler(ops, model.config.vocab_size, buffer.sampled, logits, masks)
        self._sampled_rows: dict[int, int] = {}  # by sequence: the logit row that sampled for it in the last step
        self.draft_runner = draft_model and DraftRunner(draft_model, kv, buffer, upload, model.config.vocab_size)
        self.profiler = None if profile_seconds is None else Profiler(self._programs, profile_seconds)

    def launch(self, inputs: Sequence[SequenceInput], adapter_loads: Mapping[int, AdapterWeights]) -> LaunchedStep:
        """On a GPU, this returns before the kernels have run, unless the draft model guesses on from their tokens."""
        began, program = time.monotonic(), self._program
        if self._adapters and self._adapted_program:
            for slot, weights in adapter_loads.items():
                self._adapters.fill(slot, weights)
            if any(one.adapter_slot is not None for one in inputs):
                program = self._adapted_program
        spans = self._spans(inputs)
        followed = self.draft_runner.follow(inputs, spans) if self.draft_runner else 0.0
        program.run(spans)
        ran = time.monotonic()
        sampled = self._sampler.sample(inputs, self._states)
        launched = LaunchedStep(sampled.download.fence, sampled.results)
        if self.draft_runner:
            results = cache(sampled.results)
            launched = LaunchedStep(launched.fence, results, self.draft_runner.guess(inputs, spans, results))
        if self.profiler:
            drafting = (followed, launched.draft_report.seconds - followed) if launched.draft_report else (0.0, 0.0)
            rows = sum(len(one.tokens) for one in inputs)
            self.profiler.record_step(rows, began, ran, sampled.kernel_seconds, *drafting)
        return launched

    def close(self) -> None:
        if self.profiler:
            self.profiler.close()
        for program in self._programs:
            program.close()
        if self.draft_runner:
            self.draft_runner.close()
        self.kv.close()

    def _spans(self, inputs: Sequence[SequenceInput]) -> list[Span]:
        """A pending token becomes the number of the row that sampled it. The embedding kernel looks it up there."""
        spans, sampled_rows, row = [], {}, 0
        for one in inputs:
            tokens = one.tokens
            if tokens[0] == PENDING_TOKEN:
                tokens = [~self._sampled_rows[one.sequence_id], *tokens[1:]]
            slot = NO_SLOT if one.adapter_slot is None else one.adapter_slot
            caches = one.other_blocks, one.state
            spans.append(Span(tokens, one.start, one.blocks, one.logit_rows, slot, *caches, one.pooled))
            row += spans[-1].logit_rows
            if one.sample:
                sampled_rows[one.sequence_id] = row - 1
        self._sampled_rows = sampled_rows
        return spans
