"""What every weight format must describe."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

PANEL = 16  # the CPU kernels compute this many outputs at once, so their formats interleave as many rows


class WeightFormat(ABC):
    name: str
    dtype: torch.dtype  # of the tensor that holds the packed weights
    # This text is part of every stored chunk's key. It has no default, so that a format which rounds the weights can't
    # share KV with plain ones by oversight. Changing it would orphan the format's stored chunks.
    kv_identity: str
    speedup = 1.0  # how much faster than plain weights its products are expected to run on a CPU

    @abstractmethod
    def shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        """The shape of the tensor that holds a packed matrix, with any padding."""

    @abstractmethod
    def decode(self, packed: Tensor, outputs: int, inputs: int) -> Tensor:
        """The `[outputs, inputs]` weights that `packed` stands for. This defines the format; kernels must agree."""

    def nbytes(self, outputs: int, inputs: int) -> int:
        return math.prod(self.shape(outputs, inputs)) * self.dtype.itemsize

    def quantized_input_bytes(self, inputs: int) -> int:
        """The size of a row of activations, if this format's products quantize them too, and otherwise 0."""
        return 0
