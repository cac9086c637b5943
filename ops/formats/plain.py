"""Weights as 16-bit or 32-bit floats. Each back end uses the one of these two layouts that its kernels read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from asyncllm.ops.formats.base import PANEL, WeightFormat

PLAIN = "plain"


@dataclass
class PlainRows(WeightFormat):
    """`[outputs, inputs]`, as in a checkpoint."""

    name = PLAIN
    kv_identity = ""
    dtype: torch.dtype

    def shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        return outputs, inputs

    def decode(self, packed: Tensor, outputs: int, inputs: int) -> Tensor:
        return packed


@dataclass
class PlainPanels(WeightFormat):
    """`[panels, inputs, 16]`, so that one vector load has an input's weight for each of 16 outputs."""

    name = PLAIN
    kv_identity = ""
    dtype: torch.dtype

    def shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        return -(-outputs // PANEL), inputs, PANEL

    def decode(self, packed: Tensor, outputs: int, inputs: int) -> Tensor:
        return packed.transpose(1, 2).flatten(0, 1)[:outputs]
