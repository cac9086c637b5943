"""Launches the kernels for quantized weights, which are compiled for one encoding and one tile at a time."""

from functools import cache
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from asyncllm.ops.cuda.row_tiles import Grouping
from asyncllm.ops.cuda.runtime import WARP, Macros, Runtime
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.formats.encoding import BLOCK, CODE_TABLES, Encoding
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.operands import Matrix, MatrixStack

SLICES = 8  # the most parts into which a row's sum is cut. It sets the order of sums, so all tiles share it
FACTORS = ("scale", "block_scale", "zero", "minimum", "block_minimum")
LARGEST_ZERO = 128  # above this, bfloat16 can't hold what `integer_pair` in packed.cuh subtracts


class Tile(NamedTuple):
    """What one thread block computes."""

    rows: int
    warp_outputs: int  # 16 or 32
    warps: int | None = None  # each has outputs of its own. Without a number, the warps split the inputs instead

    @property
    def kernel(self) -> str:
        return "packed_tiled.tiled_product" if self.warps else "packed_sliced.sliced_product"


# Each key is the most rows that its tile serves. A larger last tile would spill registers.
TILES = {8: Tile(8, 16), 16: Tile(16, 32), 64: Tile(32, 32), 2**31: Tile(48, 32, warps=4)}


def check_encoding(encoding: Encoding) -> None:
    if isinstance(zero := encoding.zero, int) and not 0 <= zero <= LARGEST_ZERO:
        raise UnsupportedError(f"a zero point of {zero} is not from 0 to {LARGEST_ZERO}: pass --backend reference")


def choose_tile(rows: int) -> Tile:
    return next(tile for most_rows, tile in TILES.items() if rows <= most_rows)


def product(
    runtime: Runtime, x: Tensor, matrix: Matrix | MatrixStack, grouping: Grouping, out: Tensor, tile: Tile | None = None
) -> None:
    """`out` may be some columns of a wider tensor."""
    tile = tile or choose_tile(grouping.busy_rows)
    row_tiles, *lists = grouping.cut(runtime, x.dtype, tile.rows)
    blocks = -(-matrix.inputs // BLOCK)
    slice_blocks = -(-blocks // SLICES)
    warps = tile.warps or -(-blocks // slice_blocks)
    grid = row_tiles, -(-matrix.outputs // (tile.warp_outputs * (tile.warps or 1)))
    sizes = len(out), matrix.outputs, matrix.inputs, out.stride(0)
    arguments = x, matrix.data, matrix.bias, out, *sizes, out.dtype == torch.float32, len(out) // len(x), *lists
    macros = product_macros(cast(Packed, matrix.format).encoding, tile)
    runtime.launch(tile.kernel, x.dtype, grid, WARP * warps, arguments, macros)


@cache
def product_macros(encoding: Encoding, tile: Tile) -> Macros:
    sizes = {"THREAD_OUTPUTS": tile.warp_outputs // 8, "BLOCK_ROWS": tile.rows, "WARPS": tile.warps, "SLICES": SLICES}
    return _as_macros(_describe(encoding) | sizes)


@cache
def embedding_macros(encoding: Encoding) -> Macros:
    return _as_macros(_describe(encoding) | {"THREAD_OUTPUTS": 1})


def _as_macros(values: dict[str, object]) -> Macros:
    return tuple(f"{name}={value}" for name, value in values.items() if value is not None)


def _describe(encoding: Encoding) -> dict[str, object]:
    """The macros that packed.cuh reads."""
    packed, zero = Packed(encoding), encoding.zero if isinstance(encoding.zero, int) else 0
    codes, table = "integer" if encoding.codes.startswith("int") else encoding.codes, np.zeros(16)
    if codes == "nl4":  # the kernels take a table's entries as unsigned bytes
        codes, table, zero = "table", np.add(CODE_TABLES[codes], 128), 128
    macros: dict[str, object] = {
        "CODES": codes,
        "CODE_BITS": encoding.code_bits,
        "CODE_ZERO": zero,
        "FACTOR_WORDS": packed.factor_words,
    }
    macros |= {f"TABLE_{index}": f"{word}u" for index, word in enumerate(table.astype(np.uint8).view("<u4"))}
    for name in FACTORS:
        factor = encoding.factors.get(name)
        fields = (factor.type, factor.bits, factor.span, packed.factor_bits[name]) if factor else ("none", 0, BLOCK, 0)
        for field, value in zip(("TYPE", "BITS", "SPAN", "FIRST_BIT"), fields, strict=True):
            macros[f"{name.upper()}_{field}"] = value
    return macros
