"""The ops that write, read and copy the KV cache, which is `[2, layers, slots, kv_heads * head_size]` here."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from asyncllm.ops.batch import Batch
from asyncllm.ops.operands import KVCache, KVLayout


def rope_write_kv(batch: Batch, qkv: Tensor, rope: Tensor, kv: KVCache, layer: int) -> None:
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
    batch: Batch, qkv: Tensor, kv: KVCache, layer: int, scale: float, window: int, out: Tensor, cap: float = 0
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


def gather_kv(kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
    chunk.copy_(_by_block(kv.data, kv.layout)[:, :, list(blocks)].flatten(2, 3))


def scatter_kv(kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
    for index, block in enumerate(blocks):
        if block >= 0:
            _by_block(kv.data, kv.layout)[:, :, block] = _by_block(chunk, kv.layout)[:, :, index]


def _by_block(values: Tensor, layout: KVLayout) -> Tensor:
    return torch.unflatten(values, 2, (-1, layout.block_size))
