"""Paged attention for any mix of prefill and decode, with the same bits for a row in every batch.

The keys are cut into splits of a fixed size, by absolute position. Each split gets a softmax of its own, and the
results are merged in order of position. In a large batch, one Triton program computes and merges all of a query's
splits. In a small batch the splits run in parallel to fill the GPU, and a second kernel merges them.

Scores are exponents of 2, and their running maximum is rounded up to a whole number. So every rescaling multiplies by
a power of two, which is exact, and both ways give the same bits.

A partial result has three parts: `row_max` is that running maximum, `row_sum` is the sum of the softmax weights, and
`acc` is the weighted sum of the values. A sink is the partial result that all others are merged into.

A program takes a tile of one sequence's queries for one KV head. They are counted by token, and within a token by head.
In latent attention a key is a prefix and then the value, so the value is loaded once and serves both products.

With 8-bit KV, `TURN` is the size of the groups in which the cache is turned, and otherwise 0: see `scaled_kv.py`.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from asyncllm.ops.batch import Batch
from asyncllm.ops.cuda.jit import common_options, jit
from asyncllm.ops.cuda.runtime import USE_REFERENCE, Runtime
from asyncllm.ops.cuda.scaled_kv import decode, load_scales, turn, turn_query
from asyncllm.ops.cuda.workspace import Workspace
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.formats.scaled_kv import turn_size
from asyncllm.ops.operands import KVCache

SPLIT_KEYS = 256
MAX_SPLIT_KV_ROWS = tl.constexpr(32)  # a batch of up to this many rows runs its splits in parallel
# Each split of such a batch needs a copy of the output, so a model with very wide rows allows fewer of them.
MAX_SPLIT_KV_OUTPUTS = MAX_SPLIT_KV_ROWS.value * 8192
# A small batch is spread over this many programs for each multiprocessor, so that few stand idle in the last wave.
PROGRAMS_PER_SM = 4
LOG2_E = tl.constexpr(1.4426950408889634)
NO_MAX = tl.constexpr(-1e30)  # not -inf, which would give a NaN in a row that has seen no key yet


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# Each key is the longest value that its tile serves. Registers hold two float32 results for each of a tile's queries.
TILES = {128: Tile(64, 64, 4, 3), 256: Tile(64, 32, 8, 3), 512: Tile(16, 32, 8, 2)}
MAX_PREFIX = 64  # with a longer one, the last tile would not fit in 99 KiB of shared memory


@jit()
def _start(sinks: tl.tensor, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The maximum and the sum before any key."""
    if sinks is None:
        return tl.full(head.shape, NO_MAX, tl.float32), tl.zeros(head.shape, tl.float32)
    else:
        sink = tl.load(sinks + head) * LOG2_E
        top = tl.maximum(tl.ceil(sink), NO_MAX)
        return top, tl.exp2(sink - top)


@jit()
def _merge(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor, new_max: tl.tensor, new_sum: tl.tensor, new_acc: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top = tl.maximum(row_max, new_max)
    old, new = tl.exp2(row_max - top), tl.exp2(new_max - top)
    return top, row_sum * old + new_sum * new, acc * old[:, None] + new_acc * new[:, None]


@jit()
def _first_tile(row_start: tl.tensor, sequence: tl.tensor, GROUP: tl.constexpr, QUERIES: tl.constexpr) -> tl.tensor:
    """The tile at which a sequence starts. One is added for each earlier sequence, so that each has enough."""
    return row_start * GROUP // QUERIES + sequence


@jit()
def _find_sequence(
    row_starts: tl.tensor, sequences: int, tile: tl.tensor, GROUP: tl.constexpr, QUERIES: tl.constexpr
) -> tl.tensor:
    found = -1
    for first in range(0, sequences, 256):
        index = first + tl.arange(0, 256)
        first_tile = _first_tile(tl.load(row_starts + index, index < sequences, 0), index, GROUP, QUERIES)
        found += tl.sum(((index < sequences) & (first_tile <= tile)).to(tl.int32))
    return found


@jit()
def _real_tiles(row_starts: tl.tensor, sequences: int, GROUP: tl.constexpr, QUERIES: tl.constexpr) -> tl.tensor:
    """How many tiles a small batch has without its padding."""
    index, rows = tl.arange(0, MAX_SPLIT_KV_ROWS), tl.load(row_starts + sequences)
    has_rows = (index < sequences) & (tl.load(row_starts + index, index < sequences, 0) < rows)
    return tl.maximum(_first_tile(rows, tl.sum(has_rows.to(tl.int32)), GROUP, QUERIES), 1)


@jit()
def _load_joined(
    keys: tl.tensor, values: tl.tensor, place: tl.tensor, dim: tl.tensor, mask: tl.tensor, HEAD_SIZE: tl.constexpr
) -> tl.tensor:
    """Some elements of the vectors whose halves are cached as a key and a value."""
    return tl.load(tl.where(dim < HEAD_SIZE, keys + dim, values + (dim - HEAD_SIZE)) + place, mask, 0.0)


@jit()
def _store(
    out: tl.tensor,
    index: tl.tensor,
    result: tl.tensor,
    mask: tl.tensor,
    OUT_SIZE: tl.constexpr,
    SURPLUS: tl.constexpr,
    TURN: tl.constexpr,
) -> None:
    """Writes the results of the heads at `index`, without their first SURPLUS elements."""
    dim = tl.arange(0, result.shape[1])[None, :] - SURPLUS
    if TURN:
        result = turn(result, TURN)
    tl.store(out + index[:, None] * OUT_SIZE + dim, result.to(out.dtype.element_ty), mask & (dim >= 0))


@jit("sequences", "splits", "window")
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    lengths: tl.tensor,  # None unless attention is bidirectional
    partials: tl.tensor,
    out: tl.tensor,
    sequences: int,
    splits: int,
    window: int,
    scale: float,
    cap_scale: float | None,  # None without a soft cap. Annotated `float`, None would be taken for a number.
    QKV_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,  # of the cache
    SLOT_STRIDE: tl.constexpr,
    FP8: tl.constexpr,
    LATENT: tl.constexpr,
    PREFIX: tl.constexpr,  # how much longer a key is than a value
    PADDED_PREFIX: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    SURPLUS: tl.constexpr,  # elements before the true value, which only complete its first turned group
    TURN: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    # A sequence's later tiles see more keys and take longer, so they are started first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    way, ways = 0, 1  # a tile's splits are dealt out in turn to `ways` programs
    if partials is not None:
        # A graph's grid has a tile for each of its rows, but one sequence that checks a draft may have all those rows.
        # The programs of the empty tiles then take a share of its splits, or most of the GPU would stand idle.
        tiles, busy = tl.num_programs(0) // KV_HEADS, _real_tiles(row_starts, sequences, GROUP, TILE_QUERIES)
        program = tl.program_id(1) * tiles + tile
        tile, way, ways = program % busy, program // busy, tl.num_programs(1) * tiles // busy
    sequence = _find_sequence(row_starts, sequences, tile, GROUP, TILE_QUERIES)
    sequence_row = tl.load(row_starts + sequence)
    first_query = (tile - _first_tile(sequence_row, sequence, GROUP, TILE_QUERIES)) * TILE_QUERIES
    queries = tl.minimum((tl.load(row_starts + sequence + 1) - sequence_row) * GROUP - first_query, TILE_QUERIES)
    first_row = sequence_row + first_query // GROUP
    first_position = tl.load(positions + first_row, queries > 0, 0)
    table = block_tables + tl.load(table_starts + sequence)
    if OVERLAP:  # the loads above did not have to wait for the previous kernel, since no kernel writes those arrays
        gdc_launch_dependents()
        gdc_wait()
    first_key = tl.maximum(first_position - window + 1, 0)
    end_key = first_position + tl.cdiv(first_query % GROUP + queries, GROUP)
    if lengths is not None:
        end_key = tl.minimum(end_key + window - 1, tl.load(lengths + first_row, queries > 0, 0))
    first_split = first_key // SPLIT_KEYS + way
    if (queries <= 0) | (way >= ways) | (first_split * SPLIT_KEYS >= end_key):
        return

    index = first_query % GROUP + tl.arange(0, TILE_QUERIES)
    token, head, real = index // GROUP, kv_head * GROUP + index % GROUP, tl.arange(0, TILE_QUERIES) < queries
    row, position = (first_row + token).to(tl.int64), first_position + token
    dim = tl.arange(0, PADDED_SIZE)[None, :]
    query_mask = real[:, None] & (dim < VALUE_SIZE)
    query_start = qkv + (row * QKV_WIDTH + head * (PREFIX + VALUE_SIZE))[:, None]
    query = tl.load(query_start + PREFIX + dim, query_mask, 0.0)
    if PREFIX > 0:
        prefix_dim = tl.arange(0, PADDED_PREFIX)[None, :]
        query_prefix = tl.load(query_start + prefix_dim, real[:, None] & (prefix_dim < PREFIX), 0.0)
        if TURN:
            query_prefix = turn_query(query_prefix, TURN)
    if TURN:
        query = turn_query(query, TURN)

    all_max, all_sum = _start(sinks, head)
    all_acc = tl.zeros((TILE_QUERIES, PADDED_SIZE), tl.float32)
    for split in range(first_split, tl.cdiv(end_key, SPLIT_KEYS), ways):
        row_max = tl.full((TILE_QUERIES,), NO_MAX, tl.float32)
        row_sum = tl.zeros((TILE_QUERIES,), tl.float32)
        acc = tl.zeros((TILE_QUERIES, PADDED_SIZE), tl.float32)
        start = tl.maximum(split * SPLIT_KEYS, first_key // TILE_KEYS * TILE_KEYS)
        for first in range(start, tl.minimum((split + 1) * SPLIT_KEYS, end_key), TILE_KEYS):
            key = first + tl.arange(0, TILE_KEYS)
            # Blocks before the window may have been freed, so neither they nor their table entries may be read.
            seen = (key >= first_key) & (key < end_key)
            slot = tl.load(table + key // BLOCK_SIZE, seen, 0).to(tl.int64) * BLOCK_SIZE + key % BLOCK_SIZE
            place = (slot * SLOT_STRIDE + kv_head * HEAD_SIZE)[:, None]
            written = seen[:, None] & (dim < VALUE_SIZE)
            if TURN:
                key_scales = load_scales(keys + slot * SLOT_STRIDE + KV_HEADS * HEAD_SIZE, kv_head, seen, TURN)
                value_scales = load_scales(values + slot * SLOT_STRIDE + KV_HEADS * HEAD_SIZE, kv_head, seen, TURN)
            if LATENT:
                key_tile = _load_joined(keys, values, place, PREFIX + dim, written, HEAD_SIZE)
            else:
                key_tile = tl.load(keys + place + dim, written, 0.0)
            if TURN:
                scales = tl.where(PREFIX + dim < HEAD_SIZE, key_scales, value_scales) if LATENT else key_scales
                key_tile = decode(key_tile, scales, FP8, query.dtype)
            scores = tl.dot(query, tl.trans(key_tile))
            if PREFIX > 0:
                prefix_mask = seen[:, None] & (prefix_dim < PREFIX)
                key_prefix = _load_joined(keys, values, place, prefix_dim, prefix_mask, HEAD_SIZE)
                if TURN:
                    prefix_scales = tl.where(prefix_dim < HEAD_SIZE, key_scales, value_scales)
                    key_prefix = decode(key_prefix, prefix_scales, FP8, query.dtype)
                scores = tl.dot(query_prefix, tl.trans(key_prefix), scores)
            if cap_scale is not None:  # this is the soft cap's tanh, and `scale` then holds the cap
                scores = 1 - 2 / (tl.exp2(tl.minimum(scores * cap_scale, 64.0)) + 1)
            if lengths is not None:
                near = tl.abs(position[:, None] - key[None, :]) < window
                scores = tl.where(near & (key < end_key)[None, :], scores, -float("inf"))
            # Only a tile of keys that reaches the queries' positions or the window's edge needs a mask.
            elif (first + TILE_KEYS > first_position) | (end_key - first > window):
                distance = position[:, None] - key[None, :]
                scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
            top = tl.maximum(row_max, tl.ceil(tl.max(scores, 1) * scale))
            weights = tl.exp2(tl.fma(scores, scale, -top[:, None]))
            rescale = tl.exp2(row_max - top)
            row_max, row_sum = top, row_sum * rescale + tl.sum(weights, 1)
            value_tile = key_tile if LATENT else tl.load(values + place + dim, written, 0.0)
            if TURN > 0 and not LATENT:
                value_tile = decode(value_tile, value_scales, FP8, query.dtype)
            acc = tl.dot(weights.to(query.dtype), value_tile, acc * rescale[:, None])
        if partials is None:
            all_max, all_sum, all_acc = _merge(all_max, all_sum, all_acc, row_max, row_sum, acc)
        else:
            partial = partials + ((row * HEADS + head) * splits + split) * (VALUE_SIZE + 16)
            tl.store(partial[:, None] + dim, acc, query_mask)
            tl.store(partial + VALUE_SIZE, row_max, real)
            tl.store(partial + VALUE_SIZE + 1, row_sum, real)
    if partials is None:
        result = all_acc / tl.where(real, all_sum, 1.0)[:, None]
        _store(out, row * HEADS + head, result, query_mask, VALUE_SIZE - SURPLUS, SURPLUS, TURN)


@jit("sequences", "splits", "window")
def _merge_splits(
    partials: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    out: tl.tensor,
    sequences: int,
    splits: int,
    window: int,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    SURPLUS: tl.constexpr,
    TURN: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
    UNROLLED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    position, real_rows = tl.load(positions + row), tl.load(row_starts + sequences)
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
    if row >= real_rows:
        return
    head = tl.program_id(1) + tl.arange(0, 1)
    index = (row * HEADS + head).to(tl.int64)
    dim = tl.arange(0, PADDED_SIZE)[None, :]
    row_max, row_sum = _start(sinks, head)
    acc = tl.zeros((1, PADDED_SIZE), tl.float32)
    end_split = position // SPLIT_KEYS + 1
    for first in range(tl.maximum(position - window + 1, 0) // SPLIT_KEYS, end_split, UNROLLED):
        for ahead in tl.static_range(UNROLLED):  # unrolled, so that the loads are in flight together
            split = first + ahead + tl.arange(0, 1)
            partial, exists = partials + (index * splits + split) * (VALUE_SIZE + 16), split < end_split
            new_max = tl.load(partial + VALUE_SIZE, exists, NO_MAX)
            new_sum = tl.load(partial + VALUE_SIZE + 1, exists, 0.0)
            new_acc = tl.load(partial[:, None] + dim, exists[:, None] & (dim < VALUE_SIZE), 0.0)
            row_max, row_sum, acc = _merge(row_max, row_sum, acc, new_max, new_sum, new_acc)
    _store(out, index, acc / row_sum[:, None], dim < VALUE_SIZE, VALUE_SIZE - SURPLUS, SURPLUS, TURN)


def attention(
    runtime: Runtime,
    workspace: Workspace,
    batch: Batch,
    qkv: Tensor,
    kv: KVCache,
    layer: int,
    scale: float,
    out: Tensor,
    *,
    window: int = 0,
    cap: float = 0,
    sinks: Tensor | None = None,
    latent: bool = False,
) -> None:
    kv_heads, head_size = kv.layout.kv_heads, kv.layout.head_size
    key_size = 2 * head_size if latent else head_size
    rows, sequences, heads = len(qkv), len(batch.table_starts), (qkv if latent else out).shape[1] // key_size
    value_size = out.shape[1] // heads
    if value_size > max(TILES) or key_size - value_size > MAX_PREFIX:
        sizes_taken = f"values of up to {max(TILES)} elements, and keys of up to {MAX_PREFIX} more"
        raise UnsupportedError(f"attention takes {sizes_taken}, not {value_size} and {key_size}: {USE_REFERENCE}")
    turned = turn_size(head_size) if kv.layout.is_scaled else 0
    # Only whole groups can be turned back. So a latent that begins within one is computed from that group's start.
    surplus = -value_size % turned if turned else 0
    value_size += surplus
    tile = next(tile for longest, tile in TILES.items() if value_size <= longest)
    if turned and latent:  # shared memory then holds the codes, and the widened tile once for each product
        tile = tile._replace(keys=tile.keys // 2)
    programs = (rows * heads // kv_heads // tile.queries + sequences) * kv_heads
    splits = -(-batch.context // SPLIT_KEYS)
    split_kv_rows = min(MAX_SPLIT_KV_OUTPUTS // out.shape[1], MAX_SPLIT_KV_ROWS.value)
    split_kv = rows <= split_kv_rows and batch.lengths is None  # whole sequences this short have a single split
    partials = workspace.take(torch.float32, split_kv_rows, heads, splits, value_size + 16) if split_kv else None
    parallel_splits = min(splits, -(-PROGRAMS_PER_SM * runtime.multiprocessors // programs)) if split_kv else 1

    sizes = (sequences, splits, window or batch.context)
    shared = common_options(runtime) | {
        "HEADS": heads,
        "VALUE_SIZE": value_size,
        "PADDED_SIZE": _padded(value_size),
        "SURPLUS": surplus,
        "TURN": turned,
        "SPLIT_KEYS": SPLIT_KEYS,
    }
    options = {
        "QKV_WIDTH": qkv.shape[1],
        "KV_HEADS": kv_heads,
        "HEAD_SIZE": head_size,
        "SLOT_STRIDE": kv.data.stride(2),
        "FP8": kv.layout.dtype == torch.float8_e4m3fn,
        "LATENT": latent,
        "PREFIX": key_size - value_size,
        "PADDED_PREFIX": _padded(key_size - value_size),
        "BLOCK_SIZE": kv.layout.block_size,
        "TILE_QUERIES": tile.queries,
        "TILE_KEYS": tile.keys,
        "num_warps": tile.warps,
        "num_stages": tile.stages + 2 * (split_kv and runtime.shared_memory_bytes >= 160 << 10),
    }
    log2_e, planes = LOG2_E.value, kv.data[:, layer]
    if turned:
        scale, planes = scale * turned, planes.view(torch.int8)
    scales = (cap * log2_e, 2 * scale / cap * log2_e) if cap else (scale * log2_e, None)
    tables = (batch.positions, batch.row_starts, batch.table_starts, batch.block_tables, batch.lengths)
    arguments = (qkv, *planes, sinks, *tables, partials, out, *sizes, *scales)
    runtime.launch_triton(_attend, (programs, parallel_splits), arguments, shared | options)
    if split_kv:
        merging = (partials, sinks, batch.positions, batch.row_starts, out, *sizes)
        runtime.launch_triton(
            _merge_splits, (rows, heads), merging, shared | {"UNROLLED": min(splits, 8), "num_warps": 1}
        )


def _padded(size: int) -> int:
    """Triton's tiles have sides that are powers of two, and at least 16 in a product."""
    return max(1 << (size - 1).bit_length(), 16)
