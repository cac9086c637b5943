"""A seeded call of each op, which any back end can run: to be compared with `reference`, or timed."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncllm.ops.backend import Ops
from asyncllm.ops.batch import BatchBuffer, Span, StepLimits
from asyncllm.ops.formats.encoding import Encoding
from asyncllm.ops.kernels import ACTIVATIONS, SAMPLE_SETTINGS
from asyncllm.ops.operands import AdapterStack, KVCache, KVLayout, Matrix
from asyncllm.ops.selftest.encodings import random_rows

# The copies come first: the other trials fill and read the cache through them.
OP_NAMES = (
    *("scatter_kv", "gather_kv", "embed", "add_norm", "head_norm", "linear", "rope_write_kv", "attention"),
    *("activate", "soft_cap", "keep_logit_rows", "lora_shrink", "lora_lookup", "lora_expand", "log_softmax", "sample"),
)
QUANTIZED_OP_NAMES = ("embed", "linear")
RANK = 16
DISTINCT_ROWS = 1024  # a larger quantized matrix repeats its rows, since making them is slow


class TrialShape(NamedTuple):
    layout: KVLayout
    heads: int
    width: int
    outputs: int  # of the matrix, and so also the vocabulary
    spans: Sequence[tuple[int, int]]  # each sequence's first position and its number of rows
    beyond_llama: bool = False  # adds biases, LayerNorm, GELU, partial RoPE, a window and a cap
    encoding: Encoding | None = None  # of the matrix, if that is quantized. `beyond_llama` then shuffles its inputs


class Trial(NamedTuple):
    run: Callable[[], None]
    results: Callable[[], Sequence[Tensor]]
    nbytes: int  # how many bytes `run` must read and write


class Trials:
    """Has a method for each of OP_NAMES. Back ends on one device get the same inputs."""

    def __init__(self, ops: Ops, shape: TrialShape) -> None:
        self._ops, self._shape = ops, shape
        self._generator = torch.Generator(ops.device).manual_seed(0)
        block_size = shape.layout.block_size
        counts = [-(-(start + rows) // block_size) for start, rows in shape.spans]
        self._blocks = np.random.default_rng(0).permutation(sum(counts)).tolist()
        spans: list[Span] = []
        blocks = iter(self._blocks)
        for (start, rows), count in zip(shape.spans, counts, strict=True):
            tokens = [(start + 7 * row) % shape.outputs for row in range(rows)]
            table = array("i", [next(blocks) for _ in range(count)])
            spans.append(Span(tokens, start, table, rows, len(spans)))
        self._rows = sum(rows for _, rows in shape.spans)
        limits = StepLimits(self._rows, len(spans), self._rows, max(counts) * block_size, block_size)
        self._batch = BatchBuffer(limits, ops.device, ops.upload).load(spans)
        self._chunk_block = ops.host_pool.get(sum(counts) * block_size * shape.layout.token_bytes)
        self._chunk = self._chunk_block.view(ops.dtype, *shape.layout.chunk_shape(sum(counts) * block_size))

    def close(self) -> None:
        self._ops.host_pool.put(self._chunk_block)

    def scatter_kv(self) -> Trial:
        run = partial(self._ops.scatter_kv, self._kv, self._blocks[::-1], self._chunk)
        return Trial(run, lambda: [self._read_kv()], self._chunk.nbytes)

    def gather_kv(self) -> Trial:
        run = partial(self._ops.gather_kv, self._kv, self._blocks[::-1], self._chunk)
        return Trial(run, lambda: [self._chunk.clone()], self._chunk.nbytes)

    def embed(self) -> Trial:
        out, table = self._activations(self._shape.width), self._matrix()
        nbytes = out.nbytes + self._rows * table.data.nbytes // table.outputs
        return Trial(partial(self._ops.embed, self._batch, table, out), lambda: [out], nbytes)

    def add_norm(self) -> Trial:
        x, residual, out = (self._activations(self._shape.width) for _ in range(3))
        weight, bias = (self._random(torch.float32, x.shape[1]) for _ in range(2))
        run = partial(self._ops.add_norm, x, residual, weight, 1e-5, out, bias if self._shape.beyond_llama else None)
        return Trial(run, lambda: [residual, out], 4 * x.nbytes)

    def head_norm(self) -> Trial:
        qkv, layout = self._qkv(), self._shape.layout
        weight = self._random(torch.float32, self._shape.heads + layout.kv_heads, layout.head_size)
        nbytes = 2 * self._rows * weight.numel() * qkv.itemsize
        return Trial(partial(self._ops.head_norm, qkv, weight, 1e-5), lambda: [qkv], nbytes)

    def linear(self) -> Trial:
        x, out, matrix = self._activations(self._shape.width), self._activations(self._shape.outputs), self._matrix()
        return Trial(
            partial(self._ops.linear, x, matrix, out), lambda: [out], x.nbytes + out.nbytes + matrix.data.nbytes
        )

    def rope_write_kv(self) -> Trial:
        qkv, head_size = self._qkv(), self._shape.layout.head_size
        rope = self._random(torch.float32, self._batch.context, 32 if self._shape.beyond_llama else head_size).sin()
        run = partial(self._ops.rope_write_kv, self._batch, qkv, rope, self._kv, self._shape.layout.layers - 1)
        return Trial(run, lambda: [qkv[:, : self._shape.heads * head_size], self._read_kv()], 2 * qkv.nbytes)

    def attention(self) -> Trial:
        layout = self._shape.layout
        qkv, out = self._qkv(), self._activations(self._shape.heads * layout.head_size)
        window, cap = (70, 3) if self._shape.beyond_llama else (0, 0)
        run = partial(self._ops.attention, self._batch, qkv, self._kv, 0, 2 * layout.head_size**-0.5, window, out, cap)
        return Trial(run, lambda: [out], self._chunk.nbytes // layout.layers + 2 * out.nbytes)

    def activate(self) -> Trial:
        gate_up, out = self._activations(2 * self._shape.outputs), self._activations(self._shape.outputs)
        activation = ACTIVATIONS["gelu" if self._shape.beyond_llama else "silu"]
        return Trial(partial(self._ops.activate, gate_up, out, activation), lambda: [out], 3 * out.nbytes)

    def soft_cap(self) -> Trial:
        logits = self._random(torch.float32, self._rows, self._shape.outputs)
        return Trial(partial(self._ops.soft_cap, logits, 1.5), lambda: [logits], 2 * logits.nbytes)

    def keep_logit_rows(self) -> Trial:
        x, out = (self._activations(self._shape.width) for _ in range(2))
        batch = self._batch._replace(logit_rows=self._batch.logit_rows.flip(0))
        return Trial(partial(self._ops.keep_logit_rows, batch, x, out), lambda: [out], 2 * x.nbytes)

    def lora_shrink(self) -> Trial:
        x, out = self._activations(self._shape.width), self._random(torch.float32, self._rows, RANK)
        stack = self._adapters(self._shape.width, RANK)
        run = partial(self._ops.lora_shrink, x, stack, self._batch.adapter_slots, 0.5, out)
        return Trial(run, lambda: [out], x.nbytes + stack.a.nbytes + out.nbytes)

    def lora_lookup(self) -> Trial:
        stack, out = self._adapters(self._shape.outputs, RANK), self._random(torch.float32, self._rows, RANK)
        return Trial(partial(self._ops.lora_lookup, self._batch, stack, out), lambda: [out], 2 * out.nbytes)

    def lora_expand(self) -> Trial:
        x, out = self._random(torch.float32, self._rows, RANK), self._activations(self._shape.width)
        stack = self._adapters(RANK, self._shape.width)
        run = partial(self._ops.lora_expand, x, stack, self._batch.adapter_slots, 0, True, out)
        return Trial(run, lambda: [out], x.nbytes + stack.b.nbytes + 2 * out.nbytes)

    def log_softmax(self) -> Trial:
        logits = self._random(torch.float32, self._rows, self._shape.outputs)
        return Trial(partial(self._ops.log_softmax, logits), lambda: [logits], 2 * logits.nbytes)

    def sample(self) -> Trial:
        logits = 4 * self._random(torch.float32, self._rows, self._shape.outputs)
        lines = [(row, 3, row % 3 * 8, row % 4 / 2, 1 - row % 5 / 10, 0, 0) for row in range(self._rows)]
        settings = torch.from_numpy(np.array(lines, SAMPLE_SETTINGS).view(np.int32)).view(-1, 8).to(self._ops.device)
        out, overwritten = self._batch.sampled, torch.empty_like(logits)
        return Trial(
            lambda: self._ops.sample(overwritten.copy_(logits), settings, out), lambda: [out], 3 * logits.nbytes
        )

    @cached_property
    def _kv(self) -> KVCache:
        kv = self._ops.new_kv(self._shape.layout, len(self._blocks))
        self._chunk.copy_(self._random(self._ops.dtype, *self._chunk.shape))
        self._ops.scatter_kv(kv, self._blocks, self._chunk)
        return kv

    def _read_kv(self) -> Tensor:
        self._ops.gather_kv(self._kv, self._blocks, self._chunk)
        return self._chunk.clone()

    def _matrix(self) -> Matrix:
        outputs, inputs = self._shape.outputs, self._shape.width
        if self._shape.encoding:
            matrix, bias_size = self._quantized_matrix(self._shape.encoding, outputs, inputs), 0.5
        else:
            matrix, bias_size = self._ops.new_matrix(outputs, inputs), 8
            self._ops.fill_matrix(matrix, 0, self._random(self._ops.dtype, outputs, inputs))
        bias = bias_size * self._random(torch.float32, outputs) if self._shape.beyond_llama else None
        return replace(matrix, bias=bias)

    def _quantized_matrix(self, encoding: Encoding, outputs: int, inputs: int) -> Matrix:
        order = self._random(torch.float32, inputs).argsort() if self._shape.beyond_llama else None
        matrix = self._ops.new_quantized(outputs, inputs, encoding, order)
        rows = random_rows(encoding, 0, min(outputs, DISTINCT_ROWS), inputs)
        for first in range(0, outputs, DISTINCT_ROWS):
            self._ops.fill_quantized(matrix, first, rows._replace(data=rows.data[: outputs - first]))
        return matrix

    def _adapters(self, inputs: int, outputs: int) -> AdapterStack:
        stack = self._ops.new_adapters(len(self._shape.spans), RANK, inputs, outputs)
        for slot in range(stack.slots):
            pair = self._random(self._ops.dtype, RANK, inputs), self._random(self._ops.dtype, outputs, RANK)
            self._ops.fill_adapter(stack, slot, pair)
        return stack

    def _qkv(self) -> Tensor:
        return self._activations((self._shape.heads + 2 * self._shape.layout.kv_heads) * self._shape.layout.head_size)

    def _activations(self, width: int) -> Tensor:
        return self._random(self._ops.activation_dtype, self._rows, width)

    def _random(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._ops.device).to(dtype)
