"""A model in GGUF, which is one file or several splits, and the bytes of its tensors."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncllm.checkpoints.gguf.header import TensorInfo, read_header
from asyncllm.checkpoints.gguf.names import split_names
from asyncllm.checkpoints.gguf.tensor_types import FLOAT_DTYPES
from asyncllm.types.errors import StartupError


class GgufFile(NamedTuple):
    path: Path  # of the first split, which has the model's metadata
    metadata: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]  # of all splits

    def vector(self, name: str) -> list[float]:
        """A short tensor of positive numbers that is really a setting."""
        tensor = self.tensors[name]
        if tensor.type.name not in FLOAT_DTYPES or len(tensor.shape) != 1 or not 0 < tensor.shape[0] <= 4096:
            raise StartupError(f"{tensor.path}: tensor {name} must be a short vector of floats")
        values: list[float] = read_floats(tensor, 0, tensor.shape[0]).tolist()
        if not all(0 < value < math.inf for value in values):
            raise StartupError(f"{tensor.path} is damaged: {name} has a value that is not finite, or not positive")
        return values


def open_gguf(path: Path) -> GgufFile:
    """`path` may be any of the splits."""
    header = read_header(path)
    if (count := header.metadata.get("split.count", 0)) in (0, 1):
        return GgufFile(path, *header)
    paths = [path.with_name(name) for name in split_names(path.name)]
    if len(paths) != count:
        raise StartupError(
            f"{path} is one of {count!r:.20} splits, which must keep their names, such as model-00001-of-00003.gguf"
        )
    if missing := [one.name for one in paths if not one.is_file()]:
        raise StartupError(f"split {missing[0]} is missing from {path.parent}: download all {count} splits")
    headers = [header if one == path else read_header(one) for one in paths]
    tensors = {name: tensor for one in headers for name, tensor in one.tensors.items()}
    total = sum(len(one.tensors) for one in headers)
    for number, (metadata, _) in enumerate(headers):
        claimed = [metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if claimed != [number, count, total] or total != len(tensors):
            raise StartupError(f"the splits of {paths[0]} don't belong together: download them all again")
    return GgufFile(paths[0], headers[0].metadata, tensors)


def read_bytes(tensor: TensorInfo, first_row: int, end_row: int) -> Tensor:
    """uint8 `[rows, bytes]`. They are read and not mapped, so a file that shrinks gives an error and not a crash."""
    rows = torch.empty(end_row - first_row, tensor.nbytes // tensor.shape[0], dtype=torch.uint8)
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset + first_row * rows.shape[1])
            count = file.readinto(rows.numpy().data)
    except OSError as error:
        raise StartupError(f"can't read {tensor.path}: {error.strerror}") from error
    if count != rows.numel():
        raise StartupError(f"{tensor.path} was cut off while it was being read")
    return rows


def read_floats(tensor: TensorInfo, first_row: int, end_row: int) -> Tensor:
    return as_floats(tensor, read_bytes(tensor, first_row, end_row))


def as_floats(tensor: TensorInfo, rows: Tensor) -> Tensor:
    return rows.view(getattr(torch, FLOAT_DTYPES[tensor.type.name])).view(-1, *tensor.shape[1:])
