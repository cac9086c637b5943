"""What can differ between instruction sets: the shapes of tiles, conversions, and the edges of floating point."""

import math
from typing import get_args

import torch

from asyncllm.ops.batch import Span
from asyncllm.ops.kernels import ACTIVATIONS, GateFunction
from tests.ops import contract, contract_recurrent
from tests.ops.encodings import ENCODINGS, random_rows
from tests.ops.states import LIMITS, ConvLayer, DeltaLayer, Rows, States
from tests.ops.steps import NAN, Sequences, int32s, matrix, poisoned, randn, read_kv, sample
from tests.sanitize.dump import THREADS, DumpingKernels
from tests.sanitize.scenarios import DumpedOps, model_steps, plant, quantized_matrices, scaled_kv

# With room for larger tiles than any instruction set has.
MOST_ROWS, MOST_PANELS = 16, 8
SPECIALS = [NAN, math.inf, 0.0, 1e-45, 3e-41, 1.1754942e-38, 1.1754944e-38, 2e-20, 3e-8, 6e-5, 65520.0, 3.4e38]
SETTINGS = [{"temperature": 0}, {}, {"temperature": 1e-30}, {"top_k": 5, "top_p": 0.8}, {"min_p": 0.01}]


class RoomyKernels(DumpingKernels):
    def attention_scratch(self, *sizes):
        """An instruction set with taller tiles needs more than this CPU's."""
        return 2 * super().attention_scratch(*sizes)


def everything(kernels, folder, dtype):
    model_steps(kernels, folder, dtype, bypass=True)
    ops = DumpedOps(kernels, dtype, bypass=True)
    tiles_of_products(ops, "plain", inputs=19)
    tiles_of_attention(ops)
    tiles_of_adapters(ops)
    ragged_rows(ops)
    kernels.any_nan = True
    if dtype.itemsize == 2:
        every_16_bit_value(ops)
    for weight_format in ops.formats:
        special_products(ops, weight_format.name)
    special_rows(ops)
    special_attention(ops)
    if dtype == torch.float32:  # they take no other type
        special_gates(ops)
        special_states(ops)


def quantized_products(kernels):
    """These are the same in every dtype, and are all that an instruction set with dot products of bytes changes."""
    ops = DumpedOps(kernels, torch.float32, bypass=True)
    quantized_matrices(ops, row_counts=range(1, MOST_ROWS + 1))
    tiles_of_products(ops, "int8", inputs=67)
    scaled_kv(ops)
    kernels.any_nan = True
    special_products(ops, "int8")
    x = specials(37)
    for encoding in ENCODINGS.values():
        codes = torch.arange(2**encoding.code_bits).byte()[:, None].expand(-1, 37)
        weight = ops.new_quantized(len(codes), 37, encoding)
        ops.fill_quantized(weight, 0, random_rows(encoding, 0, len(codes), 37, codes))
        for rows in (x, x[7:9]):
            contract.linear(ops, rows, weight)


def tiles_of_products(ops, format_name, inputs):
    """Few rows take several panels at once, as many as each thread's share comes to."""
    for panels in [*range(1, MOST_PANELS + 1), *range(MOST_PANELS + 1, THREADS * MOST_PANELS + 1, THREADS)]:
        weight = matrix(ops, panels, 16 * panels - panels % 16, inputs, bias=panels % 2, format_name=format_name)
        for rows in range(1, 2 * MOST_ROWS + 2 if panels == 2 else MOST_PANELS // 2 + 1):
            contract.linear(ops, randn(rows, rows, inputs), weight)


def tiles_of_attention(ops):
    """A tile is of one KV head's queries. Many queries read a widened copy of the cache."""
    sequences = Sequences(ops, [70], heads=1, kv_heads=1, head_size=18)
    sequences.write([(0, 0, 70)])
    for rows in [*range(1, MOST_ROWS + 1), *range(36, 70, 3)]:
        sequences.attend([(0, 70 - rows, 70)], window=rows % 2 * 40)


def tiles_of_adapters(ops):
    """A tile is a run of rows with one adapter, within one of eight strips for each thread."""
    stack = contract.adapters(ops, 17, 19, 21)
    strips = 8 * THREADS
    slots = [0 if row < strip % MOST_ROWS else 2 for strip in range(strips) for row in range(MOST_ROWS)]
    rows, slots = len(slots), int32s(ops, slots)
    low_rank = torch.zeros(rows, stack.max_rank)
    ops.lora_shrink(randn(0, rows, 19), stack, slots, 0.3, low_rank)
    ops.lora_expand(low_rank, stack, slots, 1, True, randn(1, rows, 22))


def row_ops(ops, x):
    rows, width = x.shape
    for bias in (None, randn(1, width)):
        ops.add_norm(None, x, randn(2, width), 1e-30, poisoned(ops, rows, width), bias)
    ops.head_norm(x.clone(), randn(3, 1, width), 1e-6)
    for activation in ACTIVATIONS.values():
        ops.activate(x, poisoned(ops, rows, width), activation)
    ops.activate(torch.cat([x, x.flip(0)], 1), poisoned(ops, rows, width))
    ops.soft_cap(x.clone(), 30)
    ops.log_softmax(x.clone())
    for setting in SETTINGS:
        sample(ops, x, [setting | {"seed": row} for row in range(rows)])


def ragged_rows(ops):
    for width in range(1, 34):
        row_ops(ops, randn(width, 3, width) * torch.tensor([[0.1], [3], [60]]))


def every_16_bit_value(ops):
    """Widened by a product and by a lookup; narrowed, with the ties between them and their neighbours, into KV."""
    every = torch.arange(-(2**15), 2**15).short().view(ops.dtype)
    table = ops.new_matrix(len(every), 1)
    ops.fill_matrix(table, 0, every[:, None])
    contract.linear(ops, torch.ones(1, 1), table)
    table = ops.new_matrix(1, len(every))
    ops.fill_matrix(table, 0, every[None])
    sequences = Sequences(ops, [1024], heads=1, kv_heads=1, head_size=256, rotated=0)
    ops.embed(sequences.buffer.load([Span([0], 0, sequences.tables[0], 0)]), table, poisoned(ops, 1, len(every)))

    ties = ((every.double() + every.roll(1).double()) / 2).float()
    ties[:3] = torch.tensor([65519.996, 65520, -3.4e38])
    near = [ties.nextafter(torch.tensor(toward)) for toward in (-math.inf, math.inf)]
    values = torch.cat([every.float(), ties, *near]).view(-1, 256)
    batch = sequences.buffer.load([sequences.span(0, 0, len(values))])
    ops.rope_write_kv(batch, values.repeat(1, 3), sequences.rope, sequences.kv, 0)


def specials(width):
    """For each special value and sign: a row full of it, and rows that have it in one lane. Then mixtures."""
    values = torch.tensor(SPECIALS)
    values = torch.cat([values, -values])
    once = randn(0, 2 * len(values), width)
    once[torch.arange(len(once)), torch.arange(len(once)) * 7 % width] = values.repeat(2)
    picks = torch.randint(1000, (8, width), generator=torch.Generator().manual_seed(0))
    small, zeros = values[values.abs() < 1e-37], values[values == 0]
    mixtures = [some[picks % len(some)] for some in (values[values.isfinite()], small, zeros)]
    return torch.cat([values[:, None].expand(-1, width), once, *mixtures, randn(1, 4, width) * 1e-39])


def special_products(ops, format_name):
    x = specials(37)
    weight = ops.new_matrix(len(x), 37, format_name)
    ops.fill_matrix(weight, 0, x.to(ops.dtype))
    contract.linear(ops, x, weight)
    for row in x[::5]:
        contract.linear(ops, row[None], weight)
    sequences = Sequences(ops, [len(x)], heads=1, kv_heads=1, head_size=2)
    ops.embed(sequences.buffer.load([Span(range(len(x)), 0, sequences.tables[0], 0)]), weight, poisoned(ops, *x.shape))


def special_rows(ops):
    x = specials(37)
    row_ops(ops, x)
    row_ops(ops, torch.linspace(-140, 140, 16 * 37).view(16, 37))  # exponentials that overflow and underflow
    stack, slots = contract.adapters(ops, 17, 37, 37), int32s(ops, [0] * len(x))
    low_rank = torch.zeros(len(x), stack.max_rank)
    ops.lora_shrink(x, stack, slots, 1, low_rank)
    ops.lora_expand(low_rank, stack, slots, 0, True, x.flip(0))


def special_attention(ops):
    """In the queries, the keys and the values in turn. The window is narrow, so that NaN does not hide the rest."""
    x = specials(18)
    sequences = Sequences(ops, [len(x)], heads=1, kv_heads=1, head_size=18)
    for part in range(3):
        batch, qkv = sequences.load([(0, 0, len(x))])
        qkv[:, 18 * part : 18 * (part + 1)] = x
        ops.rope_write_kv(batch, qkv, sequences.rope, sequences.kv, 1)
        for cap in (0, 2):
            sequences.attend_written(batch, qkv, window=2, cap=cap)
        read_kv(ops, sequences.kv, sequences.tables[0])


def special_gates(ops):
    for gates in (specials(37), torch.linspace(-140, 140, 16 * 37).view(16, 37)):
        for function in get_args(GateFunction):
            ops.gate(randn(0, *gates.shape), gates, function)


def special_states(ops):
    """Each row of specials is a sequence, between two ordinary rows, so that its NaN does not hide the others."""
    conv, gated_conv, delta = ConvLayer(3, 19, has_bias=True), ConvLayer(2, 7, is_gated=True), DeltaLayer(1, 2, 3, 17)
    count = LIMITS.sequences
    for layer in (conv, gated_conv, delta):
        states = States(ops, layer, offset=0, tables=count)
        for rows in specials(layer.inputs).split(count):
            x = states.inputs(step := [Rows(own, 0, 3, None, own) for own in range(len(rows))])
            x[1::3] = rows
            states.run(step, x=x)
    contract_recurrent.extreme_gates(ops, delta)


# Pairs of what a kernel gives and what is claimed of it, which must be told apart even where NaNs are all alike.
WRONG_RESULTS = {"last bit": (1.0, 1.0000001), "sign of zero": (0.0, -0.0), "infinity for NaN": (-math.inf, NAN)}


def wrong_result(kernels, given, claimed):
    kernels.any_nan = True
    row = torch.zeros(1, dtype=torch.int32)
    plant(kernels, "gather_rows", indices=row, x=torch.tensor([given]), width=1, out=torch.tensor([claimed]))
