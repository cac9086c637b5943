"""Looks up a step's tokens in a table of which each rank holds some rows."""

from functools import partial

import torch
from torch import Tensor

from asyncllm.ops.batch import Batch
from asyncllm.ops.kernels import Kernels
from asyncllm.ops.operands import FusedMatrix
from asyncllm.ops.program import Scratch
from asyncllm.ops.rank_group import RankGroup
from asyncllm.ops.reference.matrix import token_ids


def look_up(
    ops: Kernels,
    ranks: RankGroup,
    scratch: Scratch,
    batch: Batch,
    table: FusedMatrix,
    vocab_size: int,
    out: Tensor,
    scale: float,
) -> None:
    """Every rank gets every row's vector, times `scale`. A table is a single module, so it has a single segment."""
    if ranks.size == 1:
        return ops.embed(batch, table.segments[0], out, scale)
    rows, is_own = (scratch.take(len(out), 1, torch.int32) for _ in range(2))
    # A token may stand for one that the last step sampled. Only rank 0 knows those, as it alone has seeds and masks.
    ops.call(partial(ranks.broadcast, batch.sampled))
    ops.call(partial(_find_rows, ranks.share(vocab_size), batch), batch.tokens, rows, is_own)
    ops.embed(batch._replace(tokens=rows.view(-1)), table.segments[0], out, scale)
    ops.call(partial(_merge, ranks), out, is_own)


def _find_rows(own: range, batch: Batch, tokens: Tensor, rows: Tensor, is_own: Tensor) -> None:
    """Another rank's token gets the nearest row, which `_merge` then throws away."""
    in_table = token_ids(batch._replace(tokens=tokens))[:, None] - own.start
    torch.clamp(in_table, 0, len(own) - 1, out=rows)
    is_own.copy_(rows == in_table)


def _merge(ranks: RankGroup, vectors: Tensor, is_own: Tensor) -> None:
    """They are added as integers, so that the others' zeros leave every bit as it is."""
    ranks.all_reduce(vectors.view(torch.int32).mul_(is_own))
