"""The LoRA ops on tensor cores, for prefill: a tile of rows is multiplied once by each adapter that it holds.

The sums come in another order than in lora.cu, so these serve only when exactness is off.
"""

import triton.language as tl
from torch import Tensor

from asyncllm.ops.backend import RANK_STEP
from asyncllm.ops.cuda.jit import jit
from asyncllm.ops.cuda.runtime import Runtime
from asyncllm.ops.operands import AdapterStack

TILE_ROWS = tl.constexpr(32)
TILE_WIDTH = tl.constexpr(256)
TILE_RANK = tl.constexpr(RANK_STEP)


@jit()
def _tile_rows(slots: tl.tensor, rows: int, slot_count: int) -> tuple[tl.tensor, tl.tensor]:
    """This tile's rows, and their slots, with -1 for a row that is to be left untouched."""
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    slot = tl.load(slots + row, row < rows, -1)
    return row, tl.where(slot < slot_count, slot, -1)


@jit("rows", "slot_count")
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    slots: tl.tensor,
    ranks: tl.tensor,
    slot_count: int,
    max_rank: int,
    out: tl.tensor,
    rows: int,
    inputs: int,
    scale: float,
) -> None:
    row, left = _tile_rows(slots, rows, slot_count)
    first_rank = tl.program_id(1) * TILE_RANK
    rank = first_rank + tl.arange(0, TILE_RANK)[None, :]
    slot = tl.max(left)
    while slot >= 0:
        own = (left == slot)[:, None]
        if first_rank < tl.load(ranks + slot):
            total = tl.zeros((TILE_ROWS, TILE_RANK), tl.float32)
            for done in range(0, inputs, TILE_WIDTH):
                step = done + tl.arange(0, TILE_WIDTH)
                values = tl.load(x + row[:, None] * inputs + step[None, :], own & (step[None, :] < inputs), 0.0)
                weights = a + (slot.to(tl.int64) * max_rank + rank) * inputs + step[:, None]
                total = tl.dot(values, tl.load(weights, step[:, None] < inputs, 0.0), total)
            tl.store(out + row[:, None] * max_rank + rank, total * scale, own)
        left = tl.where(left == slot, -1, left)
        slot = tl.max(left)


@jit("rows", "slot_count")
def _expand(
    x: tl.tensor,
    b: tl.tensor,
    slots: tl.tensor,
    ranks: tl.tensor,
    slot_count: int,
    max_rank: int,
    out: tl.tensor,
    rows: int,
    outputs: int,
    offset: int,
    out_width: int,
    ADD: tl.constexpr,
) -> None:
    row, left = _tile_rows(slots, rows, slot_count)
    output = tl.program_id(1) * TILE_WIDTH + tl.arange(0, TILE_WIDTH)[None, :]
    inside = (output < outputs) & (offset + output < out_width)
    slot = tl.max(left)
    while slot >= 0:
        rank = tl.multiple_of(tl.load(ranks + slot), TILE_RANK)
        own = (left == slot)[:, None]
        if rank > 0:
            total = tl.zeros((TILE_ROWS, TILE_WIDTH), tl.float32)
            for done in range(0, rank, TILE_RANK):
                step = done + tl.arange(0, TILE_RANK)
                values = tl.load(x + row[:, None] * max_rank + step[None, :], own, 0.0)
                weights = tl.load(
                    b + slot.to(tl.int64) * outputs * max_rank + output * rank + step[:, None], inside, 0.0
                )
                total = tl.dot(values.to(weights.dtype), weights, total)
            target = out + row[:, None] * out_width + offset + output
            if ADD:
                total += tl.load(target, own & inside, 0.0)
            tl.store(target, total.to(out.dtype.element_ty), own & inside)
        left = tl.where(left == slot, -1, left)
        slot = tl.max(left)


def shrink(runtime: Runtime, x: Tensor, stack: AdapterStack, slots: Tensor, scale: float, out: Tensor) -> None:
    rows = x.shape[0]
    arguments = (x, stack.a, slots, stack.ranks, stack.slots, stack.max_rank, out, rows, stack.inputs, float(scale))
    grid = (-(-rows // TILE_ROWS.value), stack.max_rank // RANK_STEP)
    runtime.launch_triton(_shrink, grid, arguments, {"enable_fp_fusion": False})


def expand(
    runtime: Runtime, x: Tensor, stack: AdapterStack, slots: Tensor, offset: int, add: bool, out: Tensor
) -> None:
    rows, width = out.shape
    arguments = (x, stack.b, slots, stack.ranks, stack.slots, stack.max_rank, out, rows, stack.outputs, offset, width)
    grid = (-(-rows // TILE_ROWS.value), -(-stack.outputs // TILE_WIDTH.value))
    runtime.launch_triton(_expand, grid, arguments, {"ADD": add, "enable_fp_fusion": False})
