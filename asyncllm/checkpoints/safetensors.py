"""Where weights come from: safetensors files, or a random generator."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from asyncllm.checkpoints.files import WEIGHTS_FILE, read_index
from asyncllm.checkpoints.source import WeightSource, slabs
from asyncllm.types.errors import StartupError

FLOATS = ("BF16", "F16", "F32")


class Checkpoint(WeightSource):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        shards = read_index(folder)
        if shards is None:
            if not (folder / WEIGHTS_FILE).exists():
                raise StartupError(f"{folder} has no {WEIGHTS_FILE} or index of shards; only safetensors are loaded")
            with self._open(WEIGHTS_FILE) as file:
                shards = dict.fromkeys(file.keys(), WEIGHTS_FILE)
        for shard in sorted(set(shards.values())):
            if not (folder / shard).exists():
                raise StartupError(f"shard {shard}, named by the index, is missing from {folder}")
        self._shards, self.names = shards, sorted(shards)
        self._described: dict[str, tuple[str, tuple[int, ...]]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def read(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        for first, end in slabs(shape):
            with self._mapped(name) as stored:
                if tuple(stored.get_shape()) != shape:
                    raise StartupError(f"tensor {name} has shape {stored.get_shape()}; config.json needs {list(shape)}")
                check_dtype(name, stored.get_dtype())
                yield stored[first:end]

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        """A tensor's type, as safetensors spells it, and its shape."""
        if name not in self._described and name in self._shards:
            # Opening a file parses its whole header, so all its tensors are described at once.
            with self._open(shard := self._shards[name]) as file:
                for one in filter(lambda one: self._shards.get(one) == shard, file.keys()):
                    stored = file.get_slice(one)
                    self._described[one] = stored.get_dtype(), tuple(stored.get_shape())
        if name not in self._described:
            raise self._missing(name)
        return self._described[name]

    def copy(self, name: str, *index: slice) -> Tensor:
        """A tensor of any type, or a part of it. A scalar is given one dimension."""
        with self._mapped(name) as stored:
            return aligned_copy(torch.atleast_1d(stored[index or ...]))

    def parts_of(self, module: str) -> set[str]:
        """The rest of each name that starts with this module's."""
        first, end = (bisect_left(self.names, module + mark) for mark in "./")  # "/" follows "." in ASCII
        return {name[len(module) + 1 :] for name in self.names[first:end]}

    @property
    def file_bytes(self) -> int:
        return sum((self._folder / shard).stat().st_size for shard in set(self._shards.values()))

    @contextmanager
    def _mapped(self, name: str) -> Iterator[Any]:
        """Mapped pages stay resident until the file is closed, so each read gets its own mapping."""
        if name not in self._shards:
            raise self._missing(name)
        with self._open(self._shards[name]) as file:
            try:
                stored = file.get_slice(name)
            except SafetensorError as error:
                raise self._missing(name) from error
            yield stored

    def _missing(self, name: str) -> StartupError:
        place = self._shards.get(name) or f"the checkpoint in {self._folder}"
        return StartupError(f"tensor {name} is missing from {place}")

    def _open(self, shard: str) -> Any:
        try:
            return safe_open(self._folder / shard, framework="pt")
        except (SafetensorError, OSError) as error:
            raise StartupError(f"can't read {self._folder / shard}: {error}") from error


class RandomWeights(WeightSource):
    """Weights for benchmarks. They have a trained model's scale, since a GPU multiplies zeros faster than real data."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(seed % 2**63)

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        for first, end in slabs(shape):
            slab = torch.empty(end - first, *shape[1:], device=self._generator.device)
            yield slab.normal_(mean, 0.02, generator=self._generator)


def check_dtype(name: str, dtype: str) -> None:
    if dtype not in FLOATS:
        raise StartupError(f"tensor {name} is {dtype}; only BF16, F16 and F32 are supported")


def aligned_copy(mapped: Tensor) -> Tensor:
    """Torch's kernels assume aligned memory, which a tensor in a mapped file may not have.

    The copy also stays valid if the file is rewritten.
    """
    return mapped.view(torch.uint8).clone().view(mapped.dtype)
