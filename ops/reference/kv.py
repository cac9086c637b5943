"""The ops that write, read and copy the KV cache, which is `[2, layers, slots, width]` here."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from asyncllm.ops.batch import Batch
from asyncllm.ops.formats import scaled_kv
from asyncllm.ops.operands import KVCache, KVLayout


def rope_write_kv(batch: Batch, qkv: Tensor, rope: Tensor, kv: KVCache, layer: int) -> None:
    kv_heads = kv.layout.kv_heads
    heads = qkv.unflatten(1, (-1, kv.layout.head_size))
    rotated = _rotated(batch, heads[:, :-kv_heads], rope)
    heads[:, : -2 * kv_heads] = rotated[:, :-kv_heads]
    real = batch.kv_slots >= 0
    for plane, values in enumerate((rotated[:, -kv_heads:], heads[:, -kv_heads:])):
        kv.data[plane, layer, batch.kv_slots[real]] = _encoded(values[real], kv.layout)


def rotate(batch: Batch, x: Tensor, rope: Tensor, head_size: int) -> None:
    x.copy_(_rotated(batch, x.unflatten(1, (-1, head_size)), rope).flatten(1))


def attention(
    batch: Batch,
    qkv: Tensor,
    kv: KVCache,
    layer: int,
    scale: float,
    window: int,
    out: Tensor,
    cap: float = 0,
    sinks: Tensor | None = None,
) -> None:
    kv_heads, head_size = kv.layout.kv_heads, kv.layout.head_size
    for rows, cached, hidden in _contexts(batch, kv, layer, window):
        keys, values = cached.unflatten(-1, (kv_heads, head_size))
        queries = qkv[rows, : out.shape[1]].float().unflatten(1, (kv_heads, -1, head_size))
        scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * scale
        scores = (cap * torch.tanh(scores / cap) if cap else scores).masked_fill(hidden, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(kv_heads, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        out[rows] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(values)], values).flatten(1)


def latent_attention(batch: Batch, queries: Tensor, kv: KVCache, layer: int, scale: float, out: Tensor) -> None:
    for rows, cached, hidden in _contexts(batch, kv, layer, window=0):
        vectors = torch.cat(list(cached), -1)
        heads = queries[rows].float().unflatten(1, (-1, vectors.shape[1]))
        scores = (torch.einsum("qhd,kd->hqk", heads, vectors) * scale).masked_fill(hidden, -math.inf)
        values = vectors[:, -(out.shape[1] // heads.shape[1]) :]
        out[rows] = torch.einsum("hqk,kd->qhd", scores.softmax(-1), values).flatten(1)


def gather_kv(kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
    chunk.copy_(_by_block(kv.data, kv.layout)[:, :, list(blocks)].flatten(2, 3))


def scatter_kv(kv: KVCache, blocks: Sequence[int], chunk: Tensor) -> None:
    for index, block in enumerate(blocks):
        if block >= 0:
            _by_block(kv.data, kv.layout)[:, :, block] = _by_block(chunk, kv.layout)[:, :, index]


def _encoded(heads: Tensor, layout: KVLayout) -> Tensor:
    return (
        scaled_kv.encode(heads, layout.dtype, layout.width) if layout.is_scaled else heads.flatten(1).to(layout.dtype)
    )


def _decoded(rows: Tensor, layout: KVLayout) -> Tensor:
    return scaled_kv.decode(rows, layout.kv_heads, layout.head_size).flatten(-2) if layout.is_scaled else rows.float()


def _by_block(values: Tensor, layout: KVLayout) -> Tensor:
    return torch.unflatten(values, 2, (-1, layout.block_size))


def _rotated(batch: Batch, heads: Tensor, rope: Tensor) -> Tensor:
    half = rope.shape[1] // 2
    cos, sin = rope[batch.positions, None].tensor_split([half], -1)
    low, high, rest = heads.float().tensor_split([half, 2 * half], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)


def _contexts(batch: Batch, kv: KVCache, layer: int, window: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each sequence: its rows, the keys and values that any of them sees, and which of those each row does not."""
    block_size = kv.layout.block_size
    for table, (first, end) in zip(batch.table_starts.tolist(), pairwise(batch.row_starts.tolist()), strict=True):
        if first == end:
            continue
        positions = batch.positions[first:end]
        oldest = max(int(positions[0]) + 1 - window, 0) if window else 0
        end_key = int(positions[-1]) + 1 if batch.lengths is None else int(batch.lengths[first])
        seen = torch.arange(oldest, end_key, device=positions.device)
        slots = batch.block_tables[table + seen // block_size] * block_size + seen % block_size
        distance = positions[:, None] - seen
        distance = distance if batch.lengths is None else distance.abs()
        hidden = (distance < 0) | (distance >= (window or len(seen)))
        yield slice(first, end), _decoded(kv.data[:, layer, slots], kv.layout), hidden
