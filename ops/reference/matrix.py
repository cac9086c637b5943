"""The ops on a weight matrix. They read any format, through its reference decoding."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from asyncllm.ops.batch import Batch
from asyncllm.ops.formats.base import PANEL
from asyncllm.ops.formats.repack import plan_repacking
from asyncllm.ops.formats.stored import QuantizedRows
from asyncllm.ops.operands import Matrix


def embed(batch: Batch, table: Matrix, out: Tensor, scale: float = 1) -> None:
    out.copy_(table.decode()[token_ids(batch)].float() * scale)


def linear(x: Tensor, matrix: Matrix, out: Tensor, first_column: int = 0) -> None:
    product = torch.nn.functional.linear(x.float(), matrix.decode().float(), matrix.bias)
    out.narrow(1, first_column, matrix.outputs).copy_(product)


def fill_matrix(matrix: Matrix, first_row: int, rows: Tensor) -> None:
    """For a matrix of `PlainRows`. The rows are first copied as bytes, since torch's kernels assume alignment."""
    rows = rows.view(torch.uint8).to(matrix.data.device, copy=True).view(rows.dtype)
    matrix.data[first_row : first_row + len(rows)] = rows


def fill_quantized(matrix: Matrix, first_row: int, rows: QuantizedRows) -> None:
    """For a matrix of `Packed`, in the rows' encoding."""
    device, block_bytes = matrix.data.device, rows.layout.nbytes
    inverted, moves = (part.to(device) for part in plan_repacking(rows.layout))
    blocks = pad(rows.data.to(device), (0, -rows.data.shape[1] % block_bytes)).unflatten(1, (-1, block_bytes))
    sources = pad(blocks, (0, -block_bytes % 4)).view(torch.int32)
    word, source, shift, mask = moves.T
    # A right shift copies the sign, but only into bits that no source could fill, and so that no mask has.
    moved = sources[..., source] << shift.clamp(min=0) >> (-shift).clamp(min=0) & mask
    words = moved.new_zeros(*moved.shape[:2], len(inverted)).index_add_(2, word, moved) ^ inverted
    row = torch.arange(first_row, first_row + len(words), device=device)
    matrix.data[row // PANEL, :, row % PANEL] = words.flatten(1)[:, : matrix.data.shape[1]]


def token_ids(batch: Batch) -> Tensor:
    """Each row's token, with the references to the previous step's samples looked up."""
    sampled = batch.sampled[(~batch.tokens).clamp(min=0)].clamp(min=0)
    return torch.where(batch.tokens < 0, sampled, batch.tokens)
