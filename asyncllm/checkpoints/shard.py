"""One safetensors file. Its header is parsed once, since a model with experts reads thousands of tensors from it."""

import json
import math
import mmap
import os
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from asyncllm.types.errors import StartupError

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "I32": torch.int32, "I64": torch.int64}
_DTYPES |= {"U8": torch.uint8, "I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.uint8}
_LENGTH_BYTES = 8  # a file starts with the length of its header


class Entry(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    offset: int  # from the start of the file


class Shard:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._read_header()

    def map(self, name: str) -> Tensor:
        """Mapped pages stay resident for as long as the result lives, so each read should get its own mapping.

        The result may lie at any address, aligned or not.
        """
        try:
            with self._path.open("rb") as file:
                if _version(os.fstat(file.fileno())) != self._version:
                    raise StartupError(f"{self._path} has changed since the model began to load")
                stored_type, shape, offset = self.entries[name]
                dtype, count, lead = _DTYPES[stored_type], math.prod(shape), offset % mmap.ALLOCATIONGRANULARITY
                length = lead + count * dtype.itemsize
                pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=offset - lead)
        except OSError as error:
            raise StartupError(f"can't read {self._path}: {error}") from error
        return torch.frombuffer(pages, dtype=dtype, count=count, offset=lead).view(shape)

    def _read_header(self) -> None:
        """The library checks the header against the file, but does not tell where a tensor lies."""
        try:
            with safe_open(self._path, framework="pt", backend="pread"), self._path.open("rb") as file:
                self._version = _version(os.fstat(file.fileno()))
                header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
                start = file.tell()
        except (SafetensorError, OSError) as error:
            raise StartupError(f"can't read {self._path}: {error}") from error
        header.pop("__metadata__", None)
        self.entries = {
            name: Entry(one["dtype"], tuple(one["shape"]), start + one["data_offsets"][0])
            for name, one in header.items()
        }


def aligned_copy(mapped: Tensor) -> Tensor:
    """Torch's kernels assume aligned memory, which a tensor in a mapped file may not have.

    The copy also stays valid if the file is rewritten.
    """
    return mapped.view(torch.uint8).clone().view(mapped.dtype)


def aligned(mapped: Tensor) -> Tensor:
    return aligned_copy(mapped) if mapped.data_ptr() % mapped.itemsize else mapped


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
