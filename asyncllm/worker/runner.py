"""One step on the device: describe the batch, replay the model's recorded forward pass, and sample."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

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
from asyncllm.worker.logits_processors import MaskSource
from asyncllm.worker.messages import PENDING_TOKEN, SequenceInput
from asyncllm.worker.profiler import Profiler
from asyncllm.worker.sampler import SampledStep, Sampler


class Runner:
    """It owns `kv`, which is freed when the runner closes."""

    def __init__(
        self,
        model: Decoder,
        adapters: AdapterStacks | None,
        kv: PagedKV,
        limits: StepLimits,
        before_kernels: Callable[[], None],
        masks: MaskSource = lambda sequence_id, deadline: None,
        profile_seconds: float | None = None,
    ) -> None:
        """With `profile_seconds`, a profile is logged that often."""
        self.ops = ops = model.ops
        self.kv = kv

        def upload(values: NDArray[int32], out: Tensor) -> None:
            ops.upload(values, out)
            before_kernels()

        buffer = BatchBuffer(limits, ops.device, upload, [cache.spacing for cache in kv.caches], kv.layout.state_blocks)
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
        self.profiler = None if profile_seconds is None else Profiler(self._programs, profile_seconds)

    def launch(self, inputs: Sequence[SequenceInput], adapter_loads: Mapping[int, AdapterWeights]) -> SampledStep:
        """On a GPU, this returns before the kernels have run."""
        began, program = time.monotonic(), self._program
        if self._adapters and self._adapted_program:
            for slot, weights in adapter_loads.items():
                self._adapters.fill(slot, weights)
            if any(one.adapter_slot is not None for one in inputs):
                program = self._adapted_program
        program.run(self._spans(inputs))
        ran = time.monotonic()
        sampled = self._sampler.sample(inputs, self._states)
        if self.profiler:
            self.profiler.record_step(sum(len(one.tokens) for one in inputs), began, ran, sampled.kernel_seconds)
        return sampled

    def close(self) -> None:
        if self.profiler:
            self.profiler.close()
        for program in self._programs:
            program.close()
        self.kv.close()

    def _spans(self, inputs: Sequence[SequenceInput]) -> list[Span]:
        """A pending token becomes the number of the row that sampled it. The embedding kernel looks it up there."""
        spans, sampled_rows, row = [], {}, 0
        for one in inputs:
            tokens = one.tokens
            if tokens[0] == PENDING_TOKEN:
                tokens = [~self._sampled_rows[one.sequence_id], *tokens[1:]]
            slot = NO_SLOT if one.adapter_slot is None else one.adapter_slot
            spans.append(Span(tokens, one.start, one.blocks, one.logit_rows, slot, one.other_blocks, one.state))
            row += spans[-1].logit_rows
            if one.sample:
                sampled_rows[one.sequence_id] = row - 1
        self._sampled_rows = sampled_rows
        return spans
