"""Seeded recurrent layers for any back end, a pool for their states, and a small model that uses both kinds."""

from array import array
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from asyncllm.ops.batch import BatchBuffer, Span, StepLimits
from asyncllm.ops.operands import Convolution, DeltaRule, KVLayout
from asyncllm.ops.state_plan import StatePlan
from tests.ops.steps import NAN, activations, matrix, poisoned, randn

LONGEST = 48  # of a sequence
TABLES = 9
LIMITS = StepLimits(rows=64, sequences=8, logit_rows=8, context=LONGEST, block_size=16)
KV_BLOCKS = array("i", [0] * (LONGEST // LIMITS.block_size))  # no op here reads them


@dataclass(frozen=True)
class ConvLayer:
    taps: int
    channels: int
    is_gated: bool = False
    has_bias: bool = False
    spare: int = 0  # columns of a row, behind those that the op reads

    gain = 1

    @property
    def floats(self):
        return Convolution.state_floats(self.taps, self.channels)

    @property
    def inputs(self):
        return (3 if self.is_gated else 1) * self.channels + self.spare

    def operand(self, ops):
        bias = randn(21, self.channels).to(ops.device) if self.has_bias else None
        return Convolution((randn(20, self.taps, self.channels) / 2).to(ops.device), bias, self.is_gated)

    def run(self, ops, batch, x, pool, offset):
        ops.short_conv(batch, x, self.operand(ops), pool, offset, out := poisoned(ops, len(x), self.channels))
        return out


@dataclass(frozen=True)
class DeltaLayer:
    """A row of its inputs is that of `qkv`, and then that of `gates`."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    spare: int = 0  # columns of `gates`, before those that the op reads

    @property
    def gain(self):
        """What brings outputs to about 1, where an absolute tolerance means something."""
        return self.key_size

    @property
    def floats(self):
        return DeltaRule.state_floats(self.value_heads, self.key_size, self.value_size)

    @property
    def qkv_width(self):
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def inputs(self):
        return self.qkv_width + self.spare + 2 * self.value_heads

    def operand(self, ops):
        rates, time_bias = -(randn(22, self.value_heads) - 2).exp(), randn(23, self.value_heads)
        return DeltaRule(self.key_heads, self.key_size, self.value_size, rates.to(ops.device), time_bias.to(ops.device))

    def run(self, ops, batch, x, pool, offset):
        qkv, gates = (part.clone(memory_format=torch.contiguous_format) for part in x.tensor_split([self.qkv_width], 1))
        out = poisoned(ops, len(x), self.value_heads * self.value_size)
        ops.gated_delta(batch, qkv, gates, self.operand(ops), pool, offset, out)
        return out


class Rows(NamedTuple):
    """One sequence's part of a step. States are given as indices of `States.tables`."""

    sequence: int
    start: int
    end: int
    source: int | None
    target: int
    copies: tuple[tuple[int, int], ...] = ()  # (position, state)


class States:
    """Room for some states, in shuffled blocks of a pool that is full of NaN. The layer's stretch begins at `offset`.

    A page is smaller than its block, so a write past a page's end shows too.
    """

    def __init__(self, ops, layer, page_floats=480, offset=440, seed=0, tables=TABLES):
        self.ops, self.layer, self.offset = ops, layer, offset
        pages = -(-(offset + layer.floats) // page_floats)
        count = tables * pages + 1
        blocks = np.random.default_rng(seed).permutation(count).tolist()
        self.tables = [array("i", blocks[index * pages : (index + 1) * pages]) for index in range(tables)]
        layout = KVLayout(-(-page_floats // 1024), 1, 64, LIMITS.block_size, ops.dtype)
        self.pool = ops.as_states(ops.new_shared_kv([layout], count)[0], page_floats)
        self.pool.data.fill_(NAN)
        self.buffer = BatchBuffer(LIMITS, ops.device, ops.upload, state_blocks=pages)

    def span(self, rows, logit_rows=0):
        tokens = [(7 * position + 13 * rows.sequence) % 50 for position in range(rows.start, rows.end)]
        source = None if rows.source is None else self.tables[rows.source]
        plan = StatePlan(source, self.tables[rows.target], [(at, self.tables[state]) for at, state in rows.copies])
        return Span(tokens, rows.start, KV_BLOCKS, logit_rows, state=plan)

    def inputs(self, step):
        """A position's are always the same."""
        width = self.layer.inputs
        return torch.cat([activations(self.ops, own, LONGEST, width)[start:end] for own, start, end, *_ in step])

    def run(self, step, padding=0, x=None):
        """`step` is a list of `Rows`. Returns their outputs. Padding rows hold NaN."""
        x = self.inputs(step) if x is None else x
        batch = self.buffer.load([*map(self.span, step)], padding)
        padded = torch.cat([x, poisoned(self.ops, padding, x.shape[1])])
        return self.layer.run(self.ops, batch, padded, self.pool, self.offset)[: len(x)].float() * self.layer.gain

    def places(self, state):
        """Where the layer's floats of that state are, as an index of the pool's data."""
        floats = self.offset + torch.arange(self.layer.floats)
        return torch.tensor(self.tables[state])[floats // self.pool.page_floats], floats % self.pool.page_floats

    def read(self, *states):
        data = self.pool.data.cpu()
        return torch.stack([data[self.places(state)] for state in states])

    def written(self):
        return ~self.pool.data.cpu().isnan()

    def mask(self, *states):
        """What `written` is once just these states are."""
        mask = torch.zeros(self.pool.data.shape, dtype=torch.bool)
        for state in states:
            mask[self.places(state)] = True
        return mask


@contextmanager
def host_pages(ops, pool, count):
    if ops.device.type == "cuda":
        torch.cuda.synchronize(ops.device)  # copies don't wait for steps
    block = ops.host_pool.get(4 * count * pool.page_floats)
    yield block.view(torch.float32, count, pool.page_floats).fill_(NAN)
    ops.host_pool.put(block)


def read_pages(ops, pool, blocks):
    with host_pages(ops, pool, len(blocks)) as pages:
        ops.gather_pages(pool, blocks, pages)
        return pages.clone()


def write_pages(ops, pool, blocks, values):
    with host_pages(ops, pool, len(blocks)) as pages:
        ops.scatter_pages(pool, blocks, pages.copy_(values))


class DeltaNet:
    """Gated DeltaNet's ops in their order, on tokens' embeddings. Its stretch is the convolution's, then the rule's."""

    def __init__(self, ops, delta, **pool):
        self.ops, self.delta, self.conv = ops, delta, ConvLayer(4, delta.qkv_width)
        self.floats, self.width = self.conv.floats + delta.floats, delta.value_heads * delta.value_size
        self.states = States(ops, self, **pool)
        self.convolution, self.rule = self.conv.operand(ops), delta.operand(ops)
        self.table = matrix(ops, 1, 56, 64)
        self.to_qkv = matrix(ops, 2, delta.qkv_width, 64, bias=True)
        self.to_gates = matrix(ops, 4, self.width + 2 * delta.value_heads, 64, bias=True)
        self.kept = poisoned(ops, LIMITS.logit_rows, self.width)

    def forward(self, batch, scratch):
        ops, rows, pool, offset = self.ops, len(batch.tokens), self.states.pool, self.states.offset
        widths = (64, self.delta.qkv_width, self.delta.qkv_width, self.to_gates.outputs, self.width)
        embedded, projected, qkv, gates, mixed = (scratch.take(rows, width) for width in widths)
        ops.embed(batch, self.table, embedded, scale=8)
        ops.linear(embedded, self.to_qkv, projected)
        ops.linear(embedded, self.to_gates, gates)
        ops.short_conv(batch, projected, self.convolution, pool, offset, qkv)
        ops.gated_delta(batch, qkv, gates, self.rule, pool, offset + self.conv.floats, mixed)
        ops.gate(mixed, gates, "silu", range(self.width))
        ops.keep_logit_rows(batch, mixed, self.kept[: len(batch.logit_rows)])

    def run(self, steps):
        """Replays one recording. Returns each step's outputs, at the last row of each of its sequences."""
        outputs = []
        with closing(self.ops.record(self.forward, self.states.buffer)) as program:
            for step in steps:
                program.run([self.states.span(rows, logit_rows=1) for rows in step])
                outputs.append(self.kept[: len(step)].to("cpu", torch.float32, copy=True) * self.delta.gain**0.5)
        return outputs
