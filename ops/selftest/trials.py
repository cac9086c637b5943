"""A seeded call of each op, which any back end can run: to be compared with `reference`, or timed."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from asyncllm.ops.backend import Ops
from asyncllm.ops.batch import Batch, BatchBuffer, Span, StepLimits
from asyncllm.ops.formats import scaled_kv
from asyncllm.ops.formats.encoding import Encoding
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.formats.plain import PLAIN
from asyncllm.ops.kernels import ACTIVATIONS, SAMPLE_SETTINGS, SILU, Activation, GateFunction
from asyncllm.ops.operands import (
    AdapterStack,
    Convolution,
    DeltaRule,
    KVCache,
    KVLayout,
    Matrix,
    MatrixStack,
    Router,
    StatePool,
)
from asyncllm.ops.selftest.encodings import random_rows
from asyncllm.ops.selftest.states import STATES_PER_SPAN, RecurrentShape, with_states

# These are checked for every model. The copies come first: the other trials fill and read the cache through them.
COMMON_OP_NAMES = (
    *("scatter_kv", "gather_kv", "embed", "add_norm", "head_norm", "linear", "rope_write_kv", "activate"),
    *("soft_cap", "keep_logit_rows", "lora_shrink", "lora_lookup", "lora_expand", "log_softmax", "sample"),
)
PAGE_OP_NAMES = ("scatter_pages", "gather_pages")
OP_NAMES = (
    *COMMON_OP_NAMES,
    *("attention", "latent_attention", "rotate", "scale_by_position", "gate", "add_scale", "gather_columns"),
    *("route", "grouped_linear", "add_choices", "choice_slots", "short_conv", "gated_delta", *PAGE_OP_NAMES),
)
KV_OP_NAMES = ("scatter_kv", "gather_kv", "rope_write_kv", "attention", "latent_attention")
QUANTIZED_OP_NAMES = ("embed", "linear")
RANK = 16
ROUTED_EXPERTS = 64
LATENT_HEAD_SIZE = 288  # half of DeepSeek's cached vector
DISTINCT_ROWS = 1024  # a larger quantized matrix repeats its rows, since making them is slow


class TrialShape(NamedTuple):
    layout: KVLayout
    heads: int
    width: int
    outputs: int  # of the matrix, and so also the vocabulary
    spans: Sequence[tuple[int, int]]  # each sequence's first position and its number of rows
    # Adds biases, LayerNorm, a long head, a clamped GELU, partial RoPE, a window, and a router with sigmoid scores.
    beyond_llama: bool = False
    encoding: Encoding | None = None  # of the matrix, if that is quantized. `beyond_llama` then shuffles its inputs
    cap: bool = False
    sinks: bool = False
    latent_size: int = 512  # of a value in latent attention
    experts: int = 4  # in a stack. Each row chooses half of them, or with `in_turn` takes them all
    in_turn: bool = False
    recurrent: RecurrentShape = RecurrentShape()
    bidirectional: bool = False
    activation: Activation | None = None  # in place of the one that `beyond_llama` chooses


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
        if shape.bidirectional:
            lengths = [start + rows for start, rows in shape.spans for _ in range(rows)]
            self._batch = self._batch._replace(lengths=torch.tensor(lengths, dtype=torch.int32, device=ops.device))
        self._spans, self._limits = spans, limits
        self._chunk_block = ops.host_pool.get(sum(counts) * block_size * shape.layout.token_bytes)
        self._chunk = self._chunk_block.view(shape.layout.dtype, *shape.layout.chunk_shape(sum(counts) * block_size))

    def close(self) -> None:
        self._ops.host_pool.put(self._chunk_block)

    def scatter_kv(self) -> Trial:
        run = partial(self._ops.scatter_kv, self._kv, self._blocks[::-1], self._chunk)
        return Trial(run, lambda: [self._read_kv().view(torch.uint8)], self._chunk.nbytes)

    def gather_kv(self) -> Trial:
        run = partial(self._ops.gather_kv, self._kv, self._blocks[::-1], self._chunk)
        return Trial(run, lambda: [self._chunk.view(torch.uint8).clone()], self._chunk.nbytes)

    def scatter_pages(self) -> Trial:
        states, pages = self._pages()
        run = partial(self._ops.scatter_pages, states, self._blocks, pages)
        return Trial(run, lambda: [states.data], pages.nbytes)

    def gather_pages(self) -> Trial:
        states, pages = self._pages()
        run = partial(self._ops.gather_pages, states, self._blocks, pages)
        return Trial(run, lambda: [pages.clone()], pages.nbytes)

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
        first_column = 64 if self._shape.beyond_llama else 0
        if self._shape.beyond_llama:
            qkv, weight = self._activations(4224), self._random(torch.float32, 1, 4096)
        nbytes = 2 * self._rows * weight.numel() * qkv.itemsize
        return Trial(partial(self._ops.head_norm, qkv, weight, 1e-5, first_column), lambda: [qkv], nbytes)

    def linear(self) -> Trial:
        x, out, matrix = self._activations(self._shape.width), self._activations(self._shape.outputs), self._matrix()
        return Trial(
            partial(self._ops.linear, x, matrix, out), lambda: [out], x.nbytes + out.nbytes + matrix.data.nbytes
        )

    def rope_write_kv(self) -> Trial:
        qkv, head_size = self._qkv(), self._shape.layout.head_size
        run = partial(self._ops.rope_write_kv, self._batch, qkv, self._rope(), self._kv, self._shape.layout.layers - 1)
        return Trial(run, lambda: [qkv[:, : self._shape.heads * head_size], self._decoded_kv()], 2 * qkv.nbytes)

    def attention(self) -> Trial:
        layout = self._shape.layout
        qkv, out = self._qkv(), self._activations(self._shape.heads * layout.head_size)
        scale, window, cap = 2 * layout.head_size**-0.5, 70 * self._shape.beyond_llama, 3 * self._shape.cap
        sinks = 4 + self._random(torch.float32, self._shape.heads) if self._shape.sinks else None
        run = partial(self._ops.attention, self._batch, qkv, self._kv, 0, scale, window, out, cap, sinks)
        return Trial(run, lambda: [out], self._chunk.nbytes // layout.layers + 2 * out.nbytes)

    def latent_attention(self) -> Trial:
        layout, heads = self._shape.layout, self._shape.heads
        queries, out = (self._activations(heads * size) for size in (2 * layout.head_size, self._shape.latent_size))
        run = partial(self._ops.latent_attention, self._batch, queries, self._kv, 0, layout.head_size**-0.5, out)
        return Trial(run, lambda: [out], self._chunk.nbytes // layout.layers + queries.nbytes + out.nbytes)

    def rotate(self) -> Trial:
        x, head_size = self._qkv(), self._shape.layout.head_size
        return Trial(partial(self._ops.rotate, self._batch, x, self._rope(), head_size), lambda: [x], 2 * x.nbytes)

    def scale_by_position(self) -> Trial:
        x, scales = self._activations(2 * self._shape.width), self._random(torch.float32, self._batch.context)
        run = partial(self._ops.scale_by_position, self._batch, x, scales, self._shape.width)
        return Trial(run, lambda: [x], x.nbytes)

    def gate(self) -> Trial:
        x = self._activations(self._shape.width)
        by_run, by_element = (self._activations(count) for count in (x.shape[1] // 64, x.shape[1] + 12))
        # Each function has a copy of `x`, so that no product grows too small for float16.
        outs, columns = {function: x.clone() for function in get_args(GateFunction)}, range(8, 8 + x.shape[1])
        calls = [partial(self._ops.gate, out, by_element, function, columns) for function, out in outs.items()]
        calls.append(partial(self._ops.gate, x, by_run, "softplus"))
        return Trial(partial(_run_all, calls), lambda: [x, *outs.values()], (2 + 3 * len(outs)) * x.nbytes)

    def short_conv(self) -> Trial:
        own, channels = self._shape.recurrent, self._shape.width
        x, out = self._activations((3 if own.is_gated else 1) * channels + 8), self._activations(channels)
        bias = self._random(torch.float32, channels) if self._shape.beyond_llama else None
        convolution = Convolution(self._random(torch.float32, own.taps, channels), bias, own.is_gated)
        batch, states, state_bytes = self._states(Convolution.state_floats(own.taps, channels))
        run = partial(self._ops.short_conv, batch, x, convolution, states, own.offset, out)
        return Trial(run, lambda: [out, states.data], x.nbytes + out.nbytes + state_bytes)

    def gated_delta(self) -> Trial:
        own = self._shape.recurrent
        out, gates = (self._activations(own.value_heads * size) for size in (own.value_size, 3))
        qkv = self._activations(2 * own.key_heads * own.key_size + out.shape[1])
        rates, time_bias = (self._random(torch.float32, own.value_heads) for _ in range(2))
        rule = DeltaRule(own.key_heads, own.key_size, own.value_size, -rates.exp() / 16, time_bias)
        batch, states, state_bytes = self._states(rule.state_floats(own.value_heads, own.key_size, own.value_size))
        run = partial(self._ops.gated_delta, batch, qkv, gates, rule, states, own.offset, out)
        return Trial(run, lambda: [out, states.data], qkv.nbytes + out.nbytes + state_bytes)

    def add_scale(self) -> Trial:
        x, out = (self._activations(self._shape.width) for _ in range(2))
        logits = self._random(torch.float32, self._rows, 300)
        calls = [partial(self._ops.add_scale, x, out, 0.7), partial(self._ops.add_scale, None, logits, 0.7)]
        return Trial(partial(_run_all, calls), lambda: [out, logits], 3 * x.nbytes + 2 * logits.nbytes)

    def gather_columns(self) -> Trial:
        x, out = self._activations(self._shape.width), self._activations(self._shape.width + 16)
        columns = torch.arange(x.shape[1], dtype=torch.int32, device=x.device).flip(0)
        return Trial(partial(self._ops.gather_columns, x, columns, out, 8), lambda: [out], 2 * x.nbytes)

    def route(self) -> Trial:
        # Rounding may break a near tie either way. These few rows are the same on every device, and have none.
        drawn = torch.from_numpy(np.random.default_rng(0).standard_normal((10, ROUTED_EXPERTS), np.float32))
        scales, bias, logits = drawn[0], drawn[1] / 4, drawn[2 + torch.arange(self._rows) % 8]
        scales, bias, logits = (one.to(self._ops.device) for one in (scales, bias, logits))
        router = Router(8, "softmax", normalize=True, expert_scales=scales)
        if self._shape.beyond_llama:
            router = Router(8, "sigmoid", normalize=True, scale=2.5, choice_bias=bias, groups=8, top_groups=4)
        choices, weights = (logits.new_zeros(self._rows, 8, dtype=dtype) for dtype in (torch.int32, torch.float32))
        run = partial(self._ops.route, logits, router, choices, weights)
        return Trial(run, lambda: [choices, weights], logits.nbytes + 2 * weights.nbytes)

    def grouped_linear(self) -> Trial:
        stack, choices = self._stack(self._shape.experts), None if self._shape.in_turn else self._choices()
        top_k = len(stack) if choices is None else choices.shape[1]
        x = self._activations((top_k if self._shape.in_turn else 1) * stack.inputs).view(-1, stack.inputs)
        out = self._activations(top_k * stack.outputs).view(-1, stack.outputs)
        nbytes = x.nbytes + out.nbytes + min(len(out), len(stack)) * stack[0].data.nbytes
        return Trial(partial(self._ops.grouped_linear, x, stack, choices, out), lambda: [out], nbytes)

    def add_choices(self) -> Trial:
        top_k, width = self._shape.experts // 2, self._shape.width
        x, out = self._activations(top_k * width).view(-1, width), self._activations(width)
        run = partial(self._ops.add_choices, x, self._random(torch.float32, self._rows, top_k), True, out)
        return Trial(run, lambda: [out], x.nbytes + 2 * out.nbytes)

    def choice_slots(self) -> Trial:
        out = torch.zeros_like(choices := self._choices())
        run = partial(self._ops.choice_slots, self._batch.adapter_slots - 1, choices, self._shape.experts, out)
        return Trial(run, lambda: [out], 2 * out.nbytes)

    def activate(self) -> Trial:
        gate_up, out = self._activations(2 * self._shape.outputs), self._activations(self._shape.outputs)
        activation = ACTIVATIONS["gelu"]._replace(limit=2, up_offset=1) if self._shape.beyond_llama else SILU
        run = partial(self._ops.activate, gate_up, out, self._shape.activation or activation)
        return Trial(run, lambda: [out], 3 * out.nbytes)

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
        layout = self._shape.layout
        kv = self._ops.new_kv(layout, len(self._blocks))
        heads = self._random(self._ops.dtype, *self._chunk.shape[:3], layout.kv_heads, layout.head_size)
        self._chunk.copy_(scaled_kv.encode(heads, layout.dtype, layout.width) if layout.is_scaled else heads.flatten(3))
        self._ops.scatter_kv(kv, self._blocks, self._chunk)
        return kv

    def _read_kv(self) -> Tensor:
        self._ops.gather_kv(self._kv, self._blocks, self._chunk)
        return self._chunk.clone()

    def _decoded_kv(self) -> Tensor:
        layout, rows = self._shape.layout, self._read_kv()
        return scaled_kv.decode(rows, layout.kv_heads, layout.head_size).flatten(3) if layout.is_scaled else rows

    def _pages(self) -> tuple[StatePool, Tensor]:
        """A pool with pages as large as blocks of KV, and a page on the host for each."""
        pages = self._chunk.view(len(self._blocks), -1).view(torch.float32)
        pages.copy_(self._random(torch.float32, *pages.shape))
        return StatePool(self._random(torch.float32, len(pages), pages.shape[1] + 16), pages.shape[1]), pages

    def _states(self, floats: int) -> tuple[Batch, StatePool, int]:
        """For a layer with that many floats: the batch, the pool, and the bytes that updating each state moves."""
        own, sequences = self._shape.recurrent, len(self._spans)
        blocks = -(-(own.offset + floats) // own.page_floats)
        buffer = BatchBuffer(self._limits, self._ops.device, self._ops.upload, state_blocks=blocks)
        data = self._random(torch.float32, sequences * STATES_PER_SPAN * blocks, own.page_floats + 16)
        batch = buffer.load(with_states(self._spans, blocks))
        return batch, StatePool(data, own.page_floats), 2 * sequences * floats * data.itemsize

    def _matrix(self) -> Matrix:
        return self._stack(1)[0]

    def _stack(self, count: int) -> MatrixStack:
        shape, encoding = self._shape, self._shape.encoding
        outputs, inputs = shape.outputs, shape.width
        orders = self._random(torch.float32, count, inputs).argsort() if encoding and shape.beyond_llama else None
        stored = Packed(encoding) if encoding else self._ops.find_format(PLAIN)
        stack = self._ops.new_stack(count, outputs, inputs, stored, orders)
        for index in range(count):
            if encoding:
                rows = random_rows(encoding, index, min(outputs, DISTINCT_ROWS), inputs)
                for first in range(0, outputs, DISTINCT_ROWS):
                    self._ops.fill_quantized(stack[index], first, rows._replace(data=rows.data[: outputs - first]))
            else:
                self._ops.fill_matrix(stack[index], 0, self._random(self._ops.dtype, outputs, inputs))
        bias_size = 0.5 if encoding else 8
        return (
            replace(stack, bias=bias_size * self._random(torch.float32, count, outputs))
            if shape.beyond_llama
            else stack
        )

    def _adapters(self, inputs: int, outputs: int) -> AdapterStack:
        stack = self._ops.new_adapters(len(self._shape.spans), RANK, inputs, outputs)
        for slot in range(stack.slots):
            pair = self._random(self._ops.dtype, RANK, inputs), self._random(self._ops.dtype, outputs, RANK)
            self._ops.fill_adapter(stack, slot, pair)
        return stack

    def _choices(self) -> Tensor:
        merits = self._random(torch.float32, self._rows, self._shape.experts)
        return merits.topk(self._shape.experts // 2).indices.int()

    def _rope(self) -> Tensor:
        head_size = self._shape.layout.head_size
        width = min(head_size, 32) if self._shape.beyond_llama else head_size
        return self._random(torch.float32, self._batch.context, width).sin()

    def _qkv(self) -> Tensor:
        return self._activations((self._shape.heads + 2 * self._shape.layout.kv_heads) * self._shape.layout.head_size)

    def _activations(self, width: int) -> Tensor:
        return self._random(self._ops.activation_dtype, self._rows, width)

    def _random(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._ops.device).to(dtype)


def _run_all(calls: Sequence[Callable[[], None]]) -> None:
    for call in calls:
        call()
