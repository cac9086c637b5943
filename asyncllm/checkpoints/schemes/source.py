"""Gives the loader a quantized checkpoint's modules, each as its own tensors have it."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from asyncllm.checkpoints.safetensors import Checkpoint
from asyncllm.checkpoints.schemes.scheme import Scheme
from asyncllm.checkpoints.schemes.tensors import ModuleTensors
from asyncllm.checkpoints.source import decoded
from asyncllm.ops.formats.stored import QuantizedWeight

_OTHER_NAMES_FOR_WEIGHT = ("qweight", "weight_packed", "blocks")


class QuantizedCheckpoint(Checkpoint):
    def __init__(self, folder: Path, scheme: Scheme) -> None:
        super().__init__(folder)
        self._scheme = scheme

    def __contains__(self, name: str) -> bool:
        module, _, part = name.rpartition(".")
        parts = self.parts_of(module) if part == "weight" else ()
        return super().__contains__(name) or any(other in parts for other in _OTHER_NAMES_FOR_WEIGHT)

    def read(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        """A quantized matrix is decoded, since an adapter's copy of the embedding must be compared with it."""
        if len(shape) != 2 or not (weight := self.quantized(name.removesuffix(".weight"), *shape)):
            return super().read(name, shape)
        return decoded(weight, shape[1])

    def quantized(self, module: str, outputs: int, inputs: int) -> QuantizedWeight | None:
        tensors = ModuleTensors(self, module, outputs, inputs)
        weight = self._scheme.read(tensors, self._scheme.variants) if self._scheme.variants else None
        tensors.refuse_unused()
        return weight

    @property
    def quantization(self) -> str:
        return self._scheme.name

    @property
    def quantized_bytes(self) -> int:
        return self.file_bytes
