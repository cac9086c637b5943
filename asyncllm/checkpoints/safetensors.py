"""Where weights come from: safetensors files, or a random generator."""

from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from asyncllm.checkpoints.files import WEIGHTS_FILE, read_index
from asyncllm.checkpoints.shard import Entry, Shard, aligned_copy
from asyncllm.checkpoints.source import WeightSource, slabs
from asyncllm.checkpoints.stacked_experts import expert_parts
from asyncllm.types.errors import StartupError

FLOATS = ("BF16", "F16", "F32")


class Checkpoint(WeightSource):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._opened: dict[str, Shard] = {}
        shards = read_index(folder)
        if shards is None:
            if not (folder / WEIGHTS_FILE).exists():
                raise StartupError(f"{folder} has no {WEIGHTS_FILE} or index of shards; only safetensors are loaded")
            shards = dict.fromkeys(self._open(WEIGHTS_FILE).entries, WEIGHTS_FILE)
        for shard in sorted(set(shards.values())):
            if not (folder / shard).exists():
                raise StartupError(f"shard {shard}, named by the index, is missing from {folder}")
        self._shards = shards
        self.expert_parts = expert_parts(shards, lambda name: self._entry(name).shape)
        self.names = sorted([*shards, *self.expert_parts])

    def __contains__(self, name: str) -> bool:
        return name in self._shards or name in self.expert_parts

    def read(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        dtype, stored_shape = self.describe(name)
        if stored_shape != shape:
            raise StartupError(
                f"tensor {self.label(name)} has shape {list(stored_shape)}; config.json needs {list(shape)}"
            )
        check_dtype(self.label(name), dtype)
        for first, end in slabs(shape):
            yield self._map(name)[first:end]

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        """A tensor's type, as safetensors spells it, and its shape."""
        if part := self.expert_parts.get(name):
            return self._entry(part.stacked).dtype, part.shape
        return self._entry(name)[:2]

    def label(self, name: str) -> str:
        """How a message names a tensor."""
        return f"{name} (in {self.expert_parts[name].stacked})" if name in self.expert_parts else name

    def copy(self, name: str, *index: slice) -> Tensor:
        """A tensor that `describe` has found, or a part of it. A scalar is given one dimension."""
        return aligned_copy(torch.atleast_1d(self._map(name)[index or ...]))

    def parts_of(self, module: str) -> set[str]:
        """The rest of each name that starts with this module's."""
        first, end = (bisect_left(self.names, module + mark) for mark in "./")  # "/" follows "." in ASCII
        return {name[len(module) + 1 :] for name in self.names[first:end]}

    @property
    def file_bytes(self) -> int:
        return sum((self._folder / shard).stat().st_size for shard in set(self._shards.values()))

    def _map(self, name: str) -> Tensor:
        if part := self.expert_parts.get(name):
            return part.take(self._open(self._shards[part.stacked]).map(part.stacked))
        return self._open(self._shards[name]).map(name)

    def _entry(self, name: str) -> Entry:
        shard = self._shards.get(name)
        if shard is None or (entry := self._open(shard).entries.get(name)) is None:
            raise StartupError(f"tensor {name} is missing from {shard or f'the checkpoint in {self._folder}'}")
        return entry

    def _open(self, shard: str) -> Shard:
        if shard not in self._opened:
            self._opened[shard] = Shard(self._folder / shard)
        return self._opened[shard]


class RandomWeights(WeightSource):
    """Weights for benchmarks. They have a trained model's scale, since a GPU multiplies zeros faster than real data."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(seed % 2**63)

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        mean = 1.0 if name.endswith(("norm.weight", "layer_scalar")) else 0.0
        for first, end in slabs(shape):
            slab = torch.empty(end - first, *shape[1:], device=self._generator.device)
            yield slab.normal_(mean, 0.02, generator=self._generator)


def check_dtype(name: str, dtype: str) -> None:
    if dtype not in FLOATS:
        raise StartupError(f"tensor {name} is {dtype}; only BF16, F16 and F32 are supported")
