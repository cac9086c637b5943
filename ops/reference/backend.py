"""Every op in plain torch: the definition that the fast back ends are tested against."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from asyncllm.ops.backend import Ops
from asyncllm.ops.batch import Batch
from asyncllm.ops.kernels import NO_TOKEN, SAMPLE_SETTINGS, SILU, Activation
from asyncllm.ops.operands import AdapterStack, KVCache, KVLayout, Matrix
from asyncllm.ops.pool import DevicePool

WEIGHT_ONE = 2**31  # the sampling weight of the likeliest token
_MASK64 = 2**64 - 1


def random_bits(seed: int, position: int) -> int:
    """Output number `position` of a SplitMix64 stream: no state, so no order of requests can change it."""

    def mix(z: int) -> int:
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK64
        z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK64
        return z ^ z >> 31

    return mix((mix(seed) + (position + 1) * 0x9E3779B97F4A7C15) & _MASK64)


class ReferenceOps(Ops):
    """Not exact: torch picks its order of sums by shape. KV is `[2, layers, slots, kv_heads * head_size]`."""

    name = "reference"
    exact = False

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self.activation_dtype = torch.float32 if self.device.type == "cpu" else dtype
        self.pool = DevicePool(lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device=device))
        self.host_pool = DevicePool()

    def new_matrix(self, outputs: int, inputs: int) -> Matrix:
        return Matrix(torch.empty(outputs, inputs, dtype=self.activation_dtype, device=self.device), outputs, inputs)

    def fill_matrix(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        # As bytes, since torch's kernels assume alignment.
        rows = rows.view(torch.uint8).to(self.device, copy=True).view(rows.dtype)
        matrix.data[first_row : first_row + len(rows)] = rows

    def new_kv(self, layout: KVLayout, blocks: int) -> KVCache:
        shape = layout.chunk_shape(blocks * layout.block_size)
        return KVCache(torch.empty(shape, dtype=layout.dtype, device=self.device), layout, blocks)

    def embed(self, batch: Batch, table: Matrix, out: Tensor, scale: float = 1) -> None:
        out.copy_(table.data[_tokens(batch)].float() * scale)

    def add_norm(
        self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, out: Tensor, bias: Tensor | None = None
    ) -> None:
        if x is not None:
            residual += x
        wide = residual.float()
        if bias is None:
            out.copy_(_rms_norm(wide, eps) * weight)
        else:
            out.copy_(_rms_norm(wide - wide.mean(-1, keepdim=True), eps) * weight + bias)

    def head_norm(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        heads = qkv[:, : weight.numel()].unflatten(1, weight.shape)
        heads.copy_(_rms_norm(heads.float(), eps) * weight)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        out.copy_(torch.nn.functional.linear(x.float(), matrix.data.float(), matrix.bias))

    def rope_write_kv(self, batch: Batch, qkv: Tensor, rope: Tensor, kv: KVCache, layer: int) -> None:
        kv_heads = kv.layout.kv_heads
        heads = qkv.unflatten(1, (-1, kv.layout.head_size))
        half = rope.shape[1] // 2
        cos, sin = rope[batch.positions, None].tensor_split([half], -1)
        low, high, rest = heads[:, :-kv_heads].float().tensor_split([half, 2 * half], -1)
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)
        heads[:, : -2 * kv_heads] = rotated[:, :-kv_heads]
        real = batch.kv_slots >= 0
        for plane, values in enumerate((rotated[:, -kv_heads:], heads[:, -kv_heads:])):
            kv.data[plane, layer, batch.kv_slots[real]] = values[real].flatten(1).to(kv.layout.dtype)

    def attention(
        self, batch: Batch, qkv: Tensor, kv: KVCache, layer: int, scale: float, window: int, out: Tensor, cap: float = 0
    ) -> None:
        _, kv_heads, head_size, block_size, _ = kv.layout
        for table, (first, end) in zip(batch.table_starts.tolist(), pairwise(batch.row_starts.tolist()), strict=True):
            if first == end:
                continue
            positions = batch.positions[first:end]
            seen = torch.arange(int(positions[-1]) + 1, device=qkv.device)
            slots = batch.block_tables[table + seen // block_size] * block_size + seen % block_size
            keys, values = kv.data[:, layer, slots].float().unflatten(-1, (kv_heads, head_size))
            queries = qkv[first:end, : out.shape[1]].float().unflatten(1, (kv_heads, -1, head_size))
            distance = positions[:, None] - seen
            hidden = (distance < 0) | (distance >= (window or len(seen)))
            scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * scale
            scores = (cap * torch.tanh(scores / cap) if cap else scores).masked_fill(hidden, -math.inf)
            out[first:end] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1)

    def activate(self, x: Tensor, out: Tensor, curve: Activation = SILU) -> None:
        gate, up = x.float().tensor_split([out.shape[1]], -1)
        activated = gate * torch.sigmoid(curve.linear * gate + curve.cubic * gate**3)
        out.copy_(activated * up if up.shape[1] else activated)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.copy_(cap * torch.tanh(logits / cap))

    def keep_logit_rows(self, batch: Batch, x: Tensor, out: Tensor) -> None:
        out.copy_(x[batch.logit_rows])

    def lora_shrink(self, x: Tensor, stack: AdapterStack, slots: Tensor, scale: float, out: Tensor) -> None:
        for rows, a, _ in _adapters(stack, slots):
            out[rows, : len(a)] = scale * (x[rows].float() @ a.float().T)

    def lora_lookup(self, batch: Batch, stack: AdapterStack, out: Tensor) -> None:
        for rows, a, _ in _adapters(stack, batch.adapter_slots):
            out[rows, : len(a)] = a.T[_tokens(batch)[rows]].float()

    def lora_expand(self, x: Tensor, stack: AdapterStack, slots: Tensor, offset: int, add: bool, out: Tensor) -> None:
        columns = out[:, offset : offset + stack.outputs]
        for rows, a, b in _adapters(stack, slots):
            delta = x[rows, : len(a)] @ b[: columns.shape[1]].float().T
            columns[rows] = (columns[rows] + delta if add else delta).to(out.dtype)

    def log_softmax(self, logits: Tensor) -> None:
        logits.copy_(logits.log_softmax(-1))

    def sample(self, logits: Tensor, settings: Tensor, out: Tensor) -> None:
        rows = zip(logits.cpu(), settings.cpu().numpy().view(SAMPLE_SETTINGS).ravel(), strict=True)
        out.copy_(torch.tensor([_draw_row(row, setting) for row, setting in rows]))

    def gather_kv(self, kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
        chunk.copy_(_by_block(kv.data, kv.layout)[:, :, list(blocks)].flatten(2, 3))

    def scatter_kv(self, kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
        for index, block in enumerate(blocks):
            if block >= 0:
                _by_block(kv.data, kv.layout)[:, :, block] = _by_block(chunk, kv.layout)[:, :, index]


def _tokens(batch: Batch) -> Tensor:
    drawn = batch.drawn[(~batch.tokens).clamp(min=0)].clamp(min=0)
    return torch.where(batch.tokens < 0, drawn, batch.tokens)


def _adapters(stack: AdapterStack, slots: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each slot that is not empty: which rows are its own, its `a` and its `b`."""
    for slot, rank in enumerate(stack.ranks.tolist()):
        if rank:
            a, b = stack.a[slot, : rank * stack.inputs], stack.b[slot, : stack.outputs * rank]
            yield slots == slot, a.view(rank, -1), b.view(-1, rank)


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _by_block(values: Tensor, layout: KVLayout) -> Tensor:
    return torch.unflatten(values, 2, (-1, layout.block_size))


def _draw_row(logits: Tensor, setting: np.void) -> int:
    """Weights are integers, so that their sums are the same in any order and a kernel need not sort."""
    seed, position, top_k, temperature, top_p, min_p, _ = setting.item()
    best = logits.max()
    if not best.isfinite():
        return NO_TOKEN
    if temperature == 0:
        return int(logits.argmax())
    weights = (torch.exp((logits - best) / temperature) * WEIGHT_ONE).long()
    weights[weights < int(min_p * WEIGHT_ONE)] = 0
    if 0 < top_k < len(weights):
        weights[weights < weights.topk(top_k).values[-1]] = 0
    if top_p < 1:
        ranked = weights.sort(descending=True).values
        needed = max(math.ceil(top_p * int(weights.sum())), 1)
        weights[weights < ranked[torch.searchsorted(ranked.cumsum(0), needed)]] = 0
    target = random_bits(seed, position) * int(weights.sum()) >> 64
    return int(torch.searchsorted(weights.cumsum(0), target, right=True))
