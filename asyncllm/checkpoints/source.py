"""What the loader asks of a checkpoint, whatever its files are. Tensors go by their names in `transformers`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from asyncllm.ops.formats.stored import QuantizedWeight

SLAB_ELEMENTS = 8 << 20  # a tensor is read in slabs of whole rows, each with about this many elements


class WeightSource(ABC):
    keeps_vectors = False  # norms and biases stay in float32, and are not rounded to the model's dtype

    @abstractmethod
    def __contains__(self, name: str) -> bool:
        """A quantized module has a `weight` too, whatever its file calls it."""

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        """Yield a float tensor's rows a slab at a time, so that loading needs little memory beyond the model's own."""

    def quantized(self, module: str, outputs: int, inputs: int) -> QuantizedWeight | None:
        """The module's weight if it is stored as codes, or None if `read` serves it."""
        return None

    def has_floats(self, module: str, outputs: int, inputs: int) -> bool:
        """Whether `read` gives the module's weight as it was before any rounding."""
        return self.quantized(module, outputs, inputs) is None

    @property
    def quantization(self) -> str | None:
        """A short name of how the checkpoint is quantized, for people to read."""
        return None

    @property
    def quantized_bytes(self) -> int | None:
        """About how much memory a quantized checkpoint's weights will take."""
        return None


def decoded(weight: QuantizedWeight, inputs: int) -> Iterator[Tensor]:
    """Its rows in float32, a slab at a time. This is slow."""
    from asyncllm.ops.reference.backend import ReferenceOps  # few starts need it

    ops = ReferenceOps(torch.float32)
    for rows in weight.read():
        matrix = ops.new_quantized(len(rows.data), inputs, weight.encoding, weight.input_order)
        ops.fill_quantized(matrix, 0, rows)
        yield matrix.decode()


def slabs(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """The first row and the end of each slab of a tensor."""
    rows = max(SLAB_ELEMENTS // torch.Size(shape[1:]).numel(), 1)
    return ((first, min(first + rows, shape[0])) for first in range(0, shape[0], rows))
