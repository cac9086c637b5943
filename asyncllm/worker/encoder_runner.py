"""One step of a bidirectional model: whole texts go in, side by side, and the states of their pooled rows come out.

No key or value outlives its layer, so there is no KV pool. The attention kernels read the paged layout, so each layer
writes its keys and values to the same few scratch blocks, and attends over those.
"""

import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from asyncllm.kvcache.groups.layers import LayerCache
from asyncllm.kvcache.paged import LayerKV
from asyncllm.lora.targets import AdapterWeights
from asyncllm.models.decoder import Decoder
from asyncllm.models.encoder import Encoder
from asyncllm.models.spec import ModelSpec
from asyncllm.ops.backend import Ops
from asyncllm.ops.batch import Batch, BatchBuffer, Span, StepLimits
from asyncllm.ops.operands import KVLayout
from asyncllm.ops.program import Scratch
from asyncllm.worker.messages import SequenceInput, SequenceResult
from asyncllm.worker.pooled_states import pooled_results
from asyncllm.worker.profiler import Profiler
from asyncllm.worker.runner import LaunchedStep


class EncoderRunner:
    def __init__(
        self,
        model: Encoder | Decoder,
        spec: ModelSpec,
        limits: StepLimits,
        before_kernels: Callable[[], None],
        profile_seconds: float | None = None,
    ) -> None:
        self._ops = ops = model.ops
        self._config, self._block_size = spec.config, limits.block_size
        kv = _scratch_kv(ops, spec, limits, model.ranks.size)
        self._states = torch.empty(limits.rows, spec.config.hidden_size, dtype=ops.activation_dtype, device=ops.device)
        # For each row: its sequence's length, its position's id and its token type. Each list starts on 16 bytes.
        self._by_row = np.zeros((3, -(-limits.rows // 4) * 4), np.int32)
        self._by_row_on_device = by_row = torch.zeros(self._by_row.shape, dtype=torch.int32, device=ops.device)
        states = self._states

        def forward(batch: Batch, scratch: Scratch) -> None:
            lengths, position_ids, token_types = by_row[:, : len(batch.tokens)]
            batch = batch._replace(lengths=lengths)
            if isinstance(model, Encoder):
                model.forward(batch, scratch, kv, states, position_ids, token_types)
            else:
                model.forward(batch, scratch, kv, states, logits=None)

        def upload(values: npt.NDArray[np.int32], out: Tensor) -> None:
            ops.upload(values, out)
            before_kernels()

        self._program = ops.record(forward, BatchBuffer(limits, ops.device, upload), decodes=False)
        self.profiler = None if profile_seconds is None else Profiler([self._program], profile_seconds)

    def launch(self, inputs: Sequence[SequenceInput], adapter_loads: Mapping[int, AdapterWeights]) -> LaunchedStep:
        began, width = time.monotonic(), self._config.hidden_size
        rows = self._upload_by_row(inputs)
        self._program.run(self._spans(inputs))
        ran = time.monotonic()
        download = self._ops.download(self._states[: sum(len(one.pooled) for one in inputs)].float())
        if self.profiler:
            self.profiler.record_step(rows, began, ran, 0)

        def results() -> list[SequenceResult]:
            if download.fence:
                download.fence.synchronize()
            return list(pooled_results(inputs, download.read(), width))

        return LaunchedStep(download.fence, results)

    def close(self) -> None:
        if self.profiler:
            self.profiler.close()
        self._program.close()

    def _spans(self, inputs: Sequence[SequenceInput]) -> list[Span]:
        spans, end = [], 0
        for one in inputs:
            first, end = end, end + -(-len(one.tokens) // self._block_size)
            spans.append(Span(one.tokens, 0, array("i", range(first, end)), 0, pooled=one.pooled))
        return spans

    def _upload_by_row(self, inputs: Sequence[SequenceInput]) -> int:
        """Returns the number of rows."""
        (lengths, position_ids, token_types), end = self._by_row, 0
        token_types[:] = 0
        for one in inputs:
            first, end = end, end + len(one.tokens)
            lengths[first:end] = len(one.tokens)
            if encoder := self._config.encoder:
                position_ids[first:end] = encoder.position_ids(one.tokens)
                token_types[end - one.second_text_tokens : end] = 1
        self._ops.upload(self._by_row, self._by_row_on_device)
        return end


def _scratch_kv(ops: Ops, spec: ModelSpec, limits: StepLimits, ranks: int) -> dict[int, LayerKV]:
    """Room for one layer of the largest step, for each shape of head. Each sequence starts a new block."""

    @cache
    def room(kv_heads: int, head_size: int) -> LayerKV:
        layout = KVLayout(1, kv_heads, head_size, limits.block_size, ops.dtype)
        return LayerKV(0, ops.new_kv(layout, limits.rows // limits.block_size + limits.sequences), 0)

    caches = enumerate(whole.of_rank(ranks) for whole in spec.caches)
    return {layer: room(own.kv_heads, own.head_size) for layer, own in caches if isinstance(own, LayerCache)}
