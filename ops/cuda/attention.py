"""Paged attention for any mix of prefill and decode, with the same bits for a row in every batch.

The keys are cut into splits of a fixed size, by absolute position. Each split gets a softmax of its own, and the
results are merged in order of position. In a large batch, one Triton program computes and merges all of a query's
splits. In a small batch the splits run in parallel to fill the GPU, and a second kernel merges them.

Scores are exponents of 2, and their running maximum is rounded up to a whole number. So every rescaling multiplies by
a power of two, which is exact, and both ways give the same bits.

A partial result has three parts: `row_max` is that running maximum, `row_sum` is the sum of the softmax weights, and
`acc` is the weighted sum of the values.
"""

from collections.abc import Callable

import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from asyncllm.ops.batch import Batch
from asyncllm.ops.cuda.jit import common_options, jit
from asyncllm.ops.cuda.runtime import Runtime
from asyncllm.ops.operands import KVCache

SPLIT_KEYS = 256
TILE_QUERIES = 64  # the queries in a tile: its tokens times the query heads that share a KV head
MAX_SPLIT_KV_ROWS = 32  # a batch of up to this many rows runs its splits in parallel
# A small batch is spread over this many programs for each multiprocessor, so that few stand idle in the last wave.
PROGRAMS_PER_SM = 4
LOG2_E = 1.4426950408889634
NO_MAX = tl.constexpr(-1e30)  # not -inf, which would give a NaN in a row that has seen no key yet


@jit()
def _merge(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor, new_max: tl.tensor, new_sum: tl.tensor, new_acc: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top = tl.maximum(row_max, new_max)
    old, new = tl.exp2(row_max - top), tl.exp2(new_max - top)
    return top, row_sum * old + new_sum * new, acc * old[:, None] + new_acc * new[:, None]


@jit()
def _find_sequence(row_starts: tl.tensor, sequences: int, tile: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """Which sequence owns `tile`. Sequence s starts at tile row_starts[s] // TOKENS + s, so each has enough tiles."""
    found = -1
    for first in range(0, sequences, 256):
        index = first + tl.arange(0, 256)
        first_tile = tl.load(row_starts + index, index < sequences, 0) // TOKENS + index
        found += tl.sum(((index < sequences) & (first_tile <= tile)).to(tl.int32))
    return found


@jit("sequences", "splits", "window")
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    sequences: int,
    splits: int,
    window: int,
    scale: float,
    cap_scale: float | None,  # None without a soft cap. Annotated `float`, None would be taken for a number.
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TOKENS: tl.constexpr = TILE_QUERIES // GROUP
    kv_head = tl.program_id(0) % KV_HEADS
    # A sequence's later tiles see more keys and take longer, so they are started first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    sequence = _find_sequence(row_starts, sequences, tile, TOKENS)
    sequence_row = tl.load(row_starts + sequence)
    first_row = sequence_row + (tile - sequence_row // TOKENS - sequence) * TOKENS
    tokens = tl.minimum(tl.load(row_starts + sequence + 1) - first_row, TOKENS)
    first_position = tl.load(positions + first_row, tokens > 0, 0)
    table = block_tables + tl.load(table_starts + sequence)
    if OVERLAP:  # the loads above did not have to wait for the previous kernel, since no kernel writes those arrays
        gdc_launch_dependents()
        gdc_wait()
    first_key = tl.maximum(first_position - window + 1, 0)
    end_key = first_position + tokens
    first_split = first_key // SPLIT_KEYS + tl.program_id(1)
    if (tokens <= 0) | (first_split * SPLIT_KEYS >= end_key):
        return

    token = tl.arange(0, TILE_QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, TILE_QUERIES) % GROUP
    row, position, real = (first_row + token).to(tl.int64), first_position + token, token < tokens
    dim = tl.arange(0, PADDED_SIZE)[None, :]
    query_mask = real[:, None] & (dim < HEAD_SIZE)
    query = tl.load(qkv + (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * HEAD_SIZE + dim, query_mask, 0.0)

    all_max = tl.full((TILE_QUERIES,), NO_MAX, tl.float32)
    all_sum = tl.zeros((TILE_QUERIES,), tl.float32)
    all_acc = tl.zeros((TILE_QUERIES, PADDED_SIZE), tl.float32)
    for split in range(first_split, tl.cdiv(end_key, SPLIT_KEYS), tl.num_programs(1)):
        row_max = tl.full((TILE_QUERIES,), NO_MAX, tl.float32)
        row_sum = tl.zeros((TILE_QUERIES,), tl.float32)
        acc = tl.zeros((TILE_QUERIES, PADDED_SIZE), tl.float32)
        start = tl.maximum(split * SPLIT_KEYS, first_key // TILE_KEYS * TILE_KEYS)
        for first in range(start, tl.minimum((split + 1) * SPLIT_KEYS, end_key), TILE_KEYS):
            key = first + tl.arange(0, TILE_KEYS)
            # Blocks before the window may have been freed, so neither they nor their table entries may be read.
            seen = (key >= first_key) & (key < end_key)
            slot = tl.load(table + key // BLOCK_SIZE, seen, 0).to(tl.int64) * BLOCK_SIZE + key % BLOCK_SIZE
            place = (slot * KV_HEADS + kv_head)[:, None] * HEAD_SIZE + dim
            written = seen[:, None] & (dim < HEAD_SIZE)
            scores = tl.dot(query, tl.trans(tl.load(keys + place, written, 0.0)))
            if cap_scale is not None:  # this is the soft cap's tanh, and `scale` then holds the cap
                scores = 1 - 2 / (tl.exp2(tl.minimum(scores * cap_scale, 64.0)) + 1)
            # Only a tile of keys that reaches the queries' positions or the window's edge needs a mask.
            if (first + TILE_KEYS > first_position) | (end_key - first > window):
                distance = position[:, None] - key[None, :]
                scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
            top = tl.maximum(row_max, tl.ceil(tl.max(scores, 1) * scale))
            weights = tl.exp2(tl.fma(scores, scale, -top[:, None]))
            rescale = tl.exp2(row_max - top)
            row_max, row_sum = top, row_sum * rescale + tl.sum(weights, 1)
            acc = tl.dot(weights.to(query.dtype), tl.load(values + place, written, 0.0), acc * rescale[:, None])
        if partials is None:
            all_max, all_sum, all_acc = _merge(all_max, all_sum, all_acc, row_max, row_sum, acc)
        else:
            partial = partials + ((row * HEADS + head) * splits + split) * (HEAD_SIZE + 16)
            tl.store(partial[:, None] + dim, acc, query_mask)
            tl.store(partial + HEAD_SIZE, row_max, real)
            tl.store(partial + HEAD_SIZE + 1, row_sum, real)
    if partials is None:
        result = all_acc / tl.where(real, all_sum, 1.0)[:, None]
        tl.store(out + (row * HEADS + head)[:, None] * HEAD_SIZE + dim, result.to(query.dtype), query_mask)


@jit("sequences", "splits", "window")
def _merge_splits(
    partials: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    out: tl.tensor,
    sequences: int,
    splits: int,
    window: int,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    position, real_rows = tl.load(positions + row), tl.load(row_starts + sequences)
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
    if row >= real_rows:
        return
    index = (row * HEADS + tl.program_id(1) + tl.arange(0, 1)).to(tl.int64)
    dim = tl.arange(0, PADDED_SIZE)[None, :]
    row_max = tl.full((1,), NO_MAX, tl.float32)
    row_sum = tl.zeros((1,), tl.float32)
    acc = tl.zeros((1, PADDED_SIZE), tl.float32)
    end_split = position // SPLIT_KEYS + 1
    for first in range(tl.maximum(position - window + 1, 0) // SPLIT_KEYS, end_split, 8):
        for ahead in tl.static_range(8):  # unrolled, so that the loads are in flight together
            split = first + ahead + tl.arange(0, 1)
            partial, exists = partials + (index * splits + split) * (HEAD_SIZE + 16), split < end_split
            new_max = tl.load(partial + HEAD_SIZE, exists, NO_MAX)
            new_sum = tl.load(partial + HEAD_SIZE + 1, exists, 0.0)
            new_acc = tl.load(partial[:, None] + dim, exists[:, None] & (dim < HEAD_SIZE), 0.0)
            row_max, row_sum, acc = _merge(row_max, row_sum, acc, new_max, new_sum, new_acc)
    tl.store(out + index[:, None] * HEAD_SIZE + dim, (acc / row_sum[:, None]).to(out.dtype.element_ty), dim < HEAD_SIZE)


def attention(
    runtime: Runtime,
    workspace: Callable[[int], Tensor],
    batch: Batch,
    qkv: Tensor,
    kv: KVCache,
    layer: int,
    scale: float,
    window: int,
    cap: float,
    out: Tensor,
) -> None:
    """`workspace(n)` gives scratch memory of n float32s, which must stay valid while a CUDA graph uses it."""
    _, kv_heads, head_size, block_size, _ = kv.layout
    rows, sequences, heads = qkv.shape[0], batch.table_starts.shape[0], out.shape[1] // head_size
    programs = (rows // (TILE_QUERIES * kv_heads // heads) + sequences) * kv_heads
    splits = -(-batch.context // SPLIT_KEYS)
    split_kv = rows <= MAX_SPLIT_KV_ROWS
    partials = workspace(MAX_SPLIT_KV_ROWS * heads * splits * (head_size + 16)) if split_kv else None
    parallel_splits = min(splits, -(-PROGRAMS_PER_SM * runtime.multiprocessors // programs)) if split_kv else 1

    sizes = (sequences, splits, window or batch.context)
    shared = common_options(runtime) | {
        "HEADS": heads,
        "HEAD_SIZE": head_size,
        "PADDED_SIZE": 1 << (head_size - 1).bit_length(),
        "SPLIT_KEYS": SPLIT_KEYS,
    }
    options = {
        "KV_HEADS": kv_heads,
        "BLOCK_SIZE": block_size,
        "TILE_QUERIES": TILE_QUERIES,
        "TILE_KEYS": 64 if head_size <= 128 else 32,
        "num_warps": 4 if head_size <= 128 else 8,
        "num_stages": 5 if split_kv and runtime.shared_memory_bytes >= 160 << 10 else 3,
    }
    scales = (cap * LOG2_E, 2 * scale / cap * LOG2_E) if cap else (scale * LOG2_E, None)
    tables = (batch.positions, batch.row_starts, batch.table_starts, batch.block_tables)
    arguments = (qkv, kv.data[0, layer], kv.data[1, layer], *tables, partials, out, *sizes, *scales)
    runtime.launch_triton(_attend, (programs, parallel_splits), arguments, shared | options)
    if split_kv:
        merging = (partials, batch.positions, batch.row_starts, out, *sizes)
        runtime.launch_triton(_merge_splits, (rows, heads), merging, shared | {"num_warps": 1})
