"""A batch-invariant matmul: whatever the tile, one accumulator takes an output's products in order."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from asyncllm.ops.cuda.jit import common_options, jit
from asyncllm.ops.cuda.row_tiles import Grouping
from asyncllm.ops.cuda.runtime import Runtime
from asyncllm.ops.operands import Matrix, MatrixStack


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# Each key is the most rows that its two tiles serve. The first tile is for a matrix with few outputs, which must still
# give every multiprocessor work, and the second is for one with many.
# Decoding's tile is small enough that the next kernel's blocks fit beside it.
TILES = {
    16: (Tile(16, 16, 128, 2, 6), Tile(16, 16, 128, 2, 6)),
    64: (Tile(64, 32, 128, 4, 6), Tile(64, 64, 128, 4, 4)),
    256: (Tile(64, 128, 128, 4, 4), Tile(128, 128, 64, 4, 5)),
    2**31: (Tile(128, 128, 64, 4, 5), Tile(256, 128, 64, 8, 4)),
}
# With more rows than this, the tensor memory accelerator loads the tiles.
MOST_ROWS_BY_POINTER = 64
# A stack's rows are scattered, so they are loaded by pointer, and a larger tile's pointers would not fit the registers.
MOST_STACK_ROWS = 256
# Tiles of this many rows run side by side, and share their weights through the L2 cache.
ROW_TILES_PER_GROUP = tl.constexpr(8)
PREFETCHED_LINES = tl.constexpr(8)  # how many cache lines of each row of weights


@jit("rows")
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    outputs: int,
    inputs: int,
    out_width: int,
    repeats: int,  # how many rows of `out` read each row of `x`
    tile_matrices: tl.tensor,
    tile_rows: tl.tensor,
    ways: int,
    STACK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    WHOLE_INPUT_TILES: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    PREFETCHERS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    all_row_tiles = tl.num_programs(0) // tl.cdiv(outputs, TILE_OUTPUTS) if STACK else tl.cdiv(rows, TILE_ROWS)
    group_tiles = ROW_TILES_PER_GROUP * tl.cdiv(outputs, TILE_OUTPUTS)
    first_row_tile = tl.program_id(0) // group_tiles * ROW_TILES_PER_GROUP
    row_tiles = tl.minimum(all_row_tiles - first_row_tile, ROW_TILES_PER_GROUP)
    tile = tl.program_id(0) % group_tiles
    row_tile, first_output = first_row_tile + tile % row_tiles, tile // row_tiles * TILE_OUTPUTS
    first_row = row_tile * TILE_ROWS
    row = first_row.to(tl.int64) + tl.arange(0, TILE_ROWS)
    output = first_output.to(tl.int64) + tl.arange(0, TILE_OUTPUTS)
    if PREFETCHERS > 0:  # start on the weights while the previous kernel, which uses little bandwidth, still runs
        _prefetch(weight, tl.minimum(output, outputs - 1), inputs, PREFETCHERS)
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    if STACK:  # `row_tiles.py` explains these lists
        if tile_rows is None:
            way_tiles = all_row_tiles // ways
            matrix = row_tile // way_tiles
            row = (row - matrix * way_tiles * TILE_ROWS) * ways + matrix
        else:
            row = tl.load(tile_rows + row).to(tl.int64)
            row = tl.where(row < 0, rows, row)
        if tile_matrices is not None:
            matrix = tl.load(tile_matrices + row_tile)
            if matrix < 0:
                return
        weight += matrix.to(tl.int64) * outputs * inputs
        if bias is not None:
            bias += matrix * outputs

    total = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    if DESCRIPTORS:
        for done in range(0, inputs, TILE_INPUTS):
            total = tl.dot(x.load([first_row, done]), weight.load([first_output, done]).T, total)
    else:
        step = tl.arange(0, TILE_INPUTS)
        x_tile = x + (row // repeats if STACK else row)[:, None] * inputs + step[None, :]
        weight_tile = weight + output[None, :] * inputs + step[:, None]
        for done in range(0, inputs, TILE_INPUTS):
            x_mask, weight_mask = row[:, None] < rows, output[None, :] < outputs
            if not WHOLE_INPUT_TILES:
                x_mask &= step[None, :] < inputs - done
                weight_mask &= step[:, None] < inputs - done
            total = tl.dot(tl.load(x_tile, x_mask, 0.0), tl.load(weight_tile, weight_mask, 0.0), total)
            x_tile += TILE_INPUTS
            weight_tile += TILE_INPUTS
    if bias is not None:
        total += tl.load(bias + output, output < outputs, 0.0)[None, :]
    inside = (row[:, None] < rows) & (output[None, :] < outputs)
    tl.store(out + row[:, None] * out_width + output[None, :], total.to(out.dtype.element_ty), inside)


@jit()
def _prefetch(weight: tl.tensor, output: tl.tensor, inputs: int, PROGRAMS: tl.constexpr) -> None:
    if tl.program_id(0) < PROGRAMS:
        lines = weight + output[:, None] * inputs + tl.minimum(tl.arange(0, PREFETCHED_LINES) * 64, inputs - 1)[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


def matmul(runtime: Runtime, x: Tensor, matrix: Matrix | MatrixStack, grouping: Grouping, out: Tensor) -> None:
    """`out` may be some columns of a wider tensor."""
    rows, is_stack = len(out), isinstance(matrix, MatrixStack)
    if is_stack:
        tile = choose_stack_tile(grouping.busy_rows)
    else:
        narrow, wide = _tiles_for(rows)
        wide_count = -(-rows // wide.rows) * -(-matrix.outputs // wide.outputs)
        tile = wide if wide_count >= runtime.multiprocessors * 2 // 3 else narrow
    row_tiles, *lists = grouping.cut(runtime, x.dtype, tile.rows)
    stage_bytes = (tile.rows + tile.outputs) * tile.inputs * x.itemsize
    descriptors = runtime.has_tensor_accelerator and rows > MOST_ROWS_BY_POINTER and not is_stack
    prefetches = runtime.overlaps_launches and rows <= min(TILES) and not is_stack
    options = common_options(runtime) | {
        "STACK": is_stack,
        "TILE_ROWS": tile.rows,
        "TILE_OUTPUTS": tile.outputs,
        "TILE_INPUTS": tile.inputs,
        "WHOLE_INPUT_TILES": descriptors or matrix.inputs % tile.inputs == 0,
        "DESCRIPTORS": descriptors,
        "PREFETCHERS": runtime.multiprocessors if prefetches else 0,
        "num_warps": tile.warps,
        "num_stages": min(tile.stages, runtime.shared_memory_bytes // stage_bytes),
    }
    factors = [x, matrix.data]
    if descriptors:
        factors = [
            TensorDescriptor.from_tensor(x, [tile.rows, tile.inputs]),
            TensorDescriptor.from_tensor(matrix.data, [tile.outputs, tile.inputs]),
        ]
    sizes = (rows, matrix.outputs, matrix.inputs, out.stride(0), rows // len(x))
    grid = (row_tiles * -(-matrix.outputs // tile.outputs), 1)
    runtime.launch_triton(_matmul, grid, (*factors, matrix.bias, out, *sizes, *lists), options)


def choose_stack_tile(busy_rows: int) -> Tile:
    """Between them, a stack's matrices always have many outputs."""
    return _tiles_for(min(busy_rows, MOST_STACK_ROWS))[1]


def row_counts_of_every_tile() -> list[int]:
    """Products with these numbers of rows between them use every tile, so running them compiles every variant."""
    return [1, *TILES, *(most_rows + 1 for most_rows in TILES)]


def _tiles_for(rows: int) -> tuple[Tile, Tile]:
    return next(tiles for most_rows, tiles in TILES.items() if rows <= most_rows)
