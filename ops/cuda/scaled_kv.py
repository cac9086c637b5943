"""8-bit KV: the launch that writes it, and the Triton functions with which attention reads it.

Attention widens each tile of codes to 16 bits on the chip, and multiplies it as it does a 16-bit cache. Queries and
tiles are both divided by the turn's size. So neither is larger than before it was turned, and float16 can't overflow.
"""

import torch
import triton.language as tl
from torch import Tensor

from asyncllm.ops.batch import Batch
from asyncllm.ops.cuda.jit import jit
from asyncllm.ops.cuda.runtime import PACK, WARP, Macros, Runtime
from asyncllm.ops.formats.scaled_kv import LARGEST_TURN, turn_size
from asyncllm.ops.operands import KVCache

HEADS_PER_BLOCK = 4
MOST_STAGES = tl.constexpr(LARGEST_TURN.bit_length() - 1)


def write_macros(head_size: int, dtype: torch.dtype) -> Macros:
    return f"HEAD_SIZE={head_size}", f"TURN_SIZE={turn_size(head_size)}", f"FP8={int(dtype.is_floating_point)}"


def rope_write_kv(runtime: Runtime, batch: Batch, qkv: Tensor, rope: Tensor, kv: KVCache, layer: int) -> None:
    layout = kv.layout
    all_heads = qkv.shape[1] // layout.head_size
    tensors = (qkv, rope, batch.positions, batch.kv_slots, *kv.data[:, layer])
    heads = (all_heads - 2 * layout.kv_heads, layout.kv_heads)
    arguments = (*tensors, *heads, rope.shape[1] // 2 // PACK, layout.width, kv.data.stride(2))
    grid, macros = (len(qkv), -(-all_heads // HEADS_PER_BLOCK)), write_macros(layout.head_size, layout.dtype)
    runtime.launch("scaled_kv.rope_write_scaled_kv", qkv.dtype, grid, HEADS_PER_BLOCK * WARP, arguments, macros)


@jit()
def turn(x: tl.tensor, TURN: tl.constexpr) -> tl.tensor:
    """Turns each row of float32. Every sum has two terms, so a row's bits are the same in a tile of any shape."""
    is_first = (tl.arange(0, 2) == 0)[None, None, :, None]
    for stage in tl.static_range(MOST_STAGES):
        if (1 << stage) < TURN:
            pairs = tl.reshape(x, (x.shape[0], x.shape[1] // (2 << stage), 2, 1 << stage))
            sums = tl.sum(pairs, 2, keep_dims=True)
            differences = tl.sum(tl.where(is_first, pairs, -pairs), 2, keep_dims=True)
            x = tl.reshape(tl.where(is_first, sums, differences), x.shape)
    return x


@jit()
def turn_query(query: tl.tensor, TURN: tl.constexpr) -> tl.tensor:
    return (turn(query.to(tl.float32), TURN) * (1 / TURN)).to(query.dtype)


@jit()
def load_scales(first_scales: tl.tensor, kv_head: tl.tensor, seen: tl.tensor, TURN: tl.constexpr) -> tl.tensor:
    """A column with one head's scale for each key. `first_scales` points at the bytes of the first head's."""
    return (tl.load(first_scales.to(tl.pointer_type(tl.float32)) + kv_head, seen, 0.0) * (1 / TURN))[:, None]


@jit()
def decode(codes: tl.tensor, scales: tl.tensor, FP8: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """`codes` are int8 whatever they stand for, since Triton has no fp8 type for GPUs before Ada."""
    if FP8:  # with its bits moved to their places in a float16, a code has 1/256 of its value, even if it is subnormal
        shifted = (codes.to(tl.int16) << 7) & ~0x4000
        return (shifted.to(tl.float16, bitcast=True).to(tl.float32) * (scales * 256)).to(dtype)
    else:
        return (codes.to(tl.float32) * scales).to(dtype)
