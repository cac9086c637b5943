"""`--quantization int8`: weights are rounded as they load, in groups of 32 inputs with a scale each.

A group is multiplied by a Hadamard matrix before it is rounded, which spreads an outlier over all its values. KV,
adapters, norms and biases are not quantized. `cpu/src/int8_format.h` explains how the scales are chosen.
"""

from functools import reduce

import torch
from torch import Tensor

from asyncllm.ops.formats.base import PANEL, WeightFormat

GROUP = 32


class Int8(WeightFormat):
    """`[panels, groups, bytes]`. The bytes are a `WeightGroup`: 16 outputs' values, then their bfloat16 scales."""

    name = "int8"
    dtype = torch.uint8
    kv_identity = "int8, in turned groups of 32"
    speedup = 2.2

    def shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        return -(-outputs // PANEL), -(-inputs // GROUP), PANEL * (GROUP + 2)

    def decode(self, packed: Tensor, outputs: int, inputs: int) -> Tensor:
        codes, scales = packed.tensor_split([PANEL * GROUP], -1)
        # The outputs take turns with four bytes each, and values i and i + 16 of a group are neighbours.
        by_output = codes.unflatten(-1, (-1, PANEL, 4)).transpose(2, 3).flatten(3)
        values = by_output.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(3).float() - 128
        groups: Tensor = values @ hadamard_matrix() * scales.view(torch.bfloat16).float()[..., None] / GROUP
        return groups.transpose(1, 2).flatten(2).flatten(0, 1)[:outputs, :inputs]

    def quantized_input_bytes(self, inputs: int) -> int:
        return -(-inputs // GROUP) * (GROUP + 8)  # an `InputGroup` for each group


def hadamard_matrix() -> Tensor:
    """Sylvester's matrix of size 32. Multiplying by it twice multiplies by 32."""
    return reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * (GROUP.bit_length() - 1))
