"""The ops on a weight matrix. They read any format, through its reference decoding."""

import torch
from torch import Tensor

from asyncllm.ops.batch import Batch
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


def token_ids(batch: Batch) -> Tensor:
    """Each row's token, with the references to the previous step's samples looked up."""
    sampled = batch.sampled[(~batch.tokens).clamp(min=0)].clamp(min=0)
    return torch.where(batch.tokens < 0, sampled, batch.tokens)
