"""Where weights come from: safetensors files, or a random generator."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from asyncllm.checkpoints.files import WEIGHTS_FILE, read_index
from asyncllm.checkpoints.source import WeightSource, slabs
from asyncllm.types.errors import StartupError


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
        self._shards = shards

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def read(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        if name not in self._shards:
            raise StartupError(f"tensor {name} is missing from the checkpoint in {self._folder}")
        for first, end in slabs(shape):
            # Mapped pages stay resident until the file is closed, so each slab gets its own mapping.
            with self._open(self._shards[name]) as file:
                try:
                    stored = file.get_slice(name)
                except SafetensorError as error:
                    raise StartupError(f"tensor {name} is missing from {self._shards[name]}") from error
                if tuple(stored.get_shape()) != shape:
                    raise StartupError(f"tensor {name} has shape {stored.get_shape()}; config.json needs {list(shape)}")
                check_dtype(name, stored.get_dtype())
                yield stored[first:end]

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
    if dtype not in ("BF16", "F16", "F32"):
        raise StartupError(f"tensor {name} is {dtype}; only BF16, F16 and F32 are supported")


def aligned_copy(mapped: Tensor) -> Tensor:
    """Torch's kernels assume aligned memory, which a tensor in a mapped file may not have.

    The copy also stays valid if the file is rewritten.
    """
    return mapped.view(torch.uint8).clone().view(mapped.dtype)
