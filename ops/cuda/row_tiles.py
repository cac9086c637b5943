"""Cuts the rows of a product into tiles, each of which one matrix of a stack multiplies. A thread block takes one tile.

A row here is a row of the result, so a token has one for each of its choices. There are three cases:

- The tokens use all the matrices in turn, and a single matrix is a stack of one. Row `r` then belongs to matrix
  `r % ways`, and the kernels work out a tile's rows from its index.
- There is one token, as in the decoding of one stream. Its choices are the tiles' matrices as they stand.
- Otherwise a kernel lists each tile's matrix and rows. The host never learns how many tiles those lists fill, so it
  launches as many as any choices could need, and the spare ones end at once.

A matrix's tiles are neighbours, so they run together and its weights are read from memory once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from asyncllm.ops.cuda.runtime import MAX_THREADS, Runtime, whole_warps
from asyncllm.ops.cuda.workspace import Workspace


class RowTiles(NamedTuple):
    tiles: int
    matrices: Tensor | None = None  # int32 [tiles], with -1 for a spare tile
    rows: Tensor | None = None  # int32 [tiles, tile size], with -1 after a tile's last row
    ways: int = 1  # without a list of rows: how far apart a tile's rows are


class Grouping(NamedTuple):
    """How the `tokens * top_k` rows of a product are shared among `matrices`."""

    tokens: int
    top_k: int = 1
    matrices: int = 1
    choices: Tensor | None = None
    workspace: Workspace | None = None  # for the lists, which only `choices` need

    @property
    def busy_rows(self) -> int:
        """The rows to expect of a much chosen matrix, which are twice the mean. The tile's size is picked for these."""
        return min(self.tokens, -(-2 * self.tokens * self.top_k // self.matrices))

    def cut(self, runtime: Runtime, dtype: torch.dtype, size: int) -> RowTiles:
        if self.choices is None or self.tokens == 1:
            return RowTiles(self.top_k * -(-self.tokens // size), self.choices, ways=self.top_k)
        assert self.workspace
        rows = self.choices.numel()
        tiles = (rows + min(self.matrices, rows) * (size - 1)) // size
        # The rows come first, which leaves both lists aligned to 16 bytes.
        tile_rows, tile_matrices = self.workspace.take(torch.int32, tiles * (size + 1)).tensor_split([tiles * size])
        arguments = (self.choices, tile_matrices, tile_rows, rows, self.matrices, tiles, size)
        runtime.launch("experts.group_rows", dtype, (1, 1), min(whole_warps(tiles * size // 4), MAX_THREADS), arguments)
        return RowTiles(tiles, tile_matrices, tile_rows)
