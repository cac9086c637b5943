"""Seeded inputs for any back end, and a one-layer model that uses every op of a step."""

from array import array
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from asyncllm.ops.batch import BatchBuffer, Span, StepLimits
from asyncllm.ops.formats.plain import PLAIN
from asyncllm.ops.kernels import SAMPLE_SETTINGS
from asyncllm.ops.operands import KVLayout
from tests.ops.encodings import ENCODINGS, quantized_matrix

NAN = float("nan")
LAYERS = 2


def randn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def activations(ops, seed, *shape):
    """Values that every dtype holds exactly, so that back ends which differ in precision start alike."""
    return ((randn(seed, *shape).clamp(-3.9, 3.9) * 64).round() / 64).to(ops.device, ops.activation_dtype)


def poisoned(ops, *shape, dtype=None):
    return torch.full(shape, NAN, dtype=dtype or ops.activation_dtype, device=ops.device)


def int32s(ops, values):
    return torch.tensor(values, dtype=torch.int32, device=ops.device)


def bits(values):
    return values.cpu().contiguous().view({1: torch.int8, 2: torch.int16, 4: torch.int32}[values.itemsize])


def assert_same_bits(actual, expected):
    torch.testing.assert_close(bits(actual), bits(expected), rtol=0, atol=0)


def weights(ops, seed, *shape):
    return (randn(seed, *shape) * shape[-1] ** -0.5).to(ops.dtype)


def matrix(ops, seed, outputs, inputs, bias=False, format_name=PLAIN):
    """`format_name` may also name one of ENCODINGS."""
    if format_name in ENCODINGS:
        return quantized_matrix(ops, ENCODINGS[format_name], seed, outputs, inputs, bias)
    made = ops.new_matrix(outputs, inputs, format_name)
    ops.fill_matrix(made, 0, weights(ops, seed, outputs, inputs))
    return replace(made, bias=randn(seed + 1, outputs).to(ops.device)) if bias else made


def unaligned(values):
    """The same values, one byte off their alignment."""
    memory = bytearray(b"\0" + values.contiguous().view(torch.uint8).numpy().tobytes())
    return torch.frombuffer(memory, dtype=values.dtype, offset=1).view(values.shape)


def sample_settings(ops, rows):
    """`rows` are dicts of the fields that differ from plain sampling."""
    table = np.zeros(len(rows), SAMPLE_SETTINGS)
    for index, row in enumerate(rows):
        for name, value in ({"temperature": 1, "top_p": 1} | row).items():
            table[name][index] = value
    return torch.from_numpy(table.view(np.int32).reshape(len(rows), -1)).to(ops.device)


def sample(ops, logits, rows):
    out = int32s(ops, [-7] * len(rows))
    ops.sample(logits.to(ops.device, copy=True), sample_settings(ops, rows), out)
    return out.tolist()


def kv_poison(layout):
    """With 8 bits, it is the byte of which four make a scale of NaN."""
    return torch.tensor(-1, dtype=torch.int8).view(layout.dtype) if layout.is_scaled else torch.tensor(NAN)


@contextmanager
def host_chunk(ops, layout, blocks):
    tokens = blocks * layout.block_size
    block = ops.host_pool.get(tokens * layout.token_bytes)
    yield block.view(layout.dtype, *layout.chunk_shape(tokens)).copy_(kv_poison(layout))
    ops.host_pool.put(block)


def read_kv(ops, kv, blocks):
    if ops.device.type == "cuda":
        torch.cuda.synchronize(ops.device)  # copies don't wait for steps
    with host_chunk(ops, kv.layout, len(blocks)) as chunk:
        ops.gather_kv(kv, blocks, chunk)
        return chunk.clone()


def write_kv(ops, kv, blocks, values):
    with host_chunk(ops, kv.layout, len(blocks)) as chunk:
        ops.scatter_kv(kv, blocks, chunk.copy_(values))


class Sequences:
    """Sequences of the given lengths, in shuffled blocks of a cache that is otherwise full of NaN."""

    def __init__(
        self, ops, lengths, heads=4, kv_heads=2, head_size=64, block_size=16, seed=0, rotated=None, kv_dtype=None
    ):
        self.ops, self.lengths, self.heads = ops, lengths, heads
        self.layout = KVLayout(LAYERS, kv_heads, head_size, block_size, kv_dtype or ops.dtype)
        self.width = (heads + 2 * kv_heads) * head_size
        needs = [-(-length // block_size) for length in lengths]
        self.all_blocks = list(range(sum(needs) + 2))
        free = iter(np.random.default_rng(seed).permutation(self.all_blocks).tolist())
        self.tables = [array("i", [next(free) for _ in range(need)]) for need in needs]
        self.kv = ops.new_kv(self.layout, len(self.all_blocks))
        write_kv(ops, self.kv, self.all_blocks, kv_poison(self.layout))
        angles = randn(99, max(lengths), (head_size if rotated is None else rotated) // 2)
        self.rope = torch.cat([angles.cos(), angles.sin()], 1).to(ops.device)
        rows = sum(lengths) + 4
        self.limits = StepLimits(rows, len(lengths) + 4, min(rows, 24), max(lengths), block_size)
        self.buffer = BatchBuffer(self.limits, ops.device, ops.upload)

    def span(self, sequence, start, end, logit_rows=1):
        tokens = [(7 * position + 13 * sequence) % 50 for position in range(start, end)]
        return Span(tokens, start, self.tables[sequence], logit_rows)

    def load(self, parts, padding=0):
        """`parts` are (sequence, start, end). Returns their batch and qkv; a position's qkv is always the same."""
        batch = self.buffer.load([self.span(*part) for part in parts], padding)
        rows = [activations(self.ops, own, self.lengths[own], self.width)[start:end] for own, start, end in parts]
        return batch, torch.cat([*rows, activations(self.ops, 98, padding, self.width)])

    def write(self, parts, padding=0, layer=1):
        batch, qkv = self.load(parts, padding)
        self.ops.rope_write_kv(batch, qkv, self.rope, self.kv, layer)
        return batch, qkv

    def attend(self, parts, window=0, padding=0, layer=1, cap=0):
        return self.attend_written(*self.write(parts, padding, layer), window, layer, cap)[: -padding or None]

    def attend_written(self, batch, qkv, window=0, layer=1, cap=0):
        out = poisoned(self.ops, len(qkv), self.heads * self.layout.head_size)
        self.ops.attention(batch, qkv, self.kv, layer, self.layout.head_size**-0.5, window, out, cap)
        return out

    def read(self):
        return read_kv(self.ops, self.kv, self.all_blocks)


class Model(Sequences):
    def __init__(self, ops, lengths, hidden=64, mlp=96, vocab=56, format_name=PLAIN, **shape):
        super().__init__(ops, lengths, **shape)
        self.hidden, self.mlp = hidden, mlp
        self.table = matrix(ops, 1, vocab, hidden, format_name=format_name)
        self.qkv = matrix(ops, 2, self.width, hidden, bias=True, format_name=format_name)
        self.gate_up = matrix(ops, 4, 2 * mlp, self.heads * self.layout.head_size, format_name=format_name)
        self.down = matrix(ops, 5, hidden, mlp, format_name=format_name)
        self.norm = (1 + randn(6, hidden) / 8).to(ops.device)
        self.logits = poisoned(ops, self.limits.logit_rows, vocab, dtype=torch.float32)

    def forward(self, batch, scratch):
        ops, rows, logit_rows = self.ops, len(batch.tokens), len(batch.logit_rows)
        widths = (*[self.hidden] * 3, self.width, self.gate_up.inputs, 2 * self.mlp, self.mlp)
        residual, normed, update, qkv, attended, gate_up, activated = (scratch.take(rows, width) for width in widths)
        ops.embed(batch, self.table, residual)
        for layer in range(LAYERS):
            ops.add_norm(update if layer else None, residual, self.norm, 1e-5, normed)
            ops.linear(normed, self.qkv, qkv)
            ops.rope_write_kv(batch, qkv, self.rope, self.kv, layer)
            ops.attention(batch, qkv, self.kv, layer, self.layout.head_size**-0.5, 0, attended)
            ops.linear(attended, self.gate_up, gate_up)
            ops.activate(gate_up, activated)
            ops.linear(activated, self.down, update)
        if logit_rows:
            ops.add_norm(update, residual, self.norm, 1e-5, normed)
            ops.keep_logit_rows(batch, normed, update[:logit_rows])
            self.head(ops.over_logit_rows(), scratch, update[:logit_rows], self.logits[:logit_rows])

    def head(self, ops, scratch, states, logits):
        ops.linear(states, self.table, logits)

    def run(self, steps):
        """Each step is a list of (sequence, start, end, logit rows). Returns each step's logits."""
        program = self.ops.record(self.forward, self.buffer)
        logits = []
        try:
            for step in steps:
                program.run([self.span(*part) for part in step])
                logits.append(self.logits[: sum(part[3] for part in step)].to("cpu", copy=True))
        finally:
            program.close()
        return logits
