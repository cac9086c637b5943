"""The CPU back end with its matrices quantized as they are filled. `src/int8.h` describes the format."""

import torch
from torch import Tensor

from asyncllm.ops.cpu.backend import LANES, CpuOps
from asyncllm.ops.cpu.library import Field, Kind
from asyncllm.ops.interface import Matrix

GROUP = 64
_GROUP_BYTES = LANES * (GROUP + 2)  # of one panel, with a 16-bit scale for each output


class Int8Ops(CpuOps):
    """KV, adapters, norms and biases stay as they are. Results differ from `CpuOps`', and are just as exact."""

    quantization = "int8 weights in groups of 64, int16 activations"
    _pack = Kind.PACK_INT8
    _embed = Kind.EMBED_INT8

    def new_matrix(self, outputs: int, inputs: int) -> Matrix:
        panels = self._arena.take(torch.int8, -(-outputs // LANES), -(-inputs // GROUP), _GROUP_BYTES)
        return Matrix(panels, outputs, inputs)

    def _linear(self, x: Tensor, *fields: Field) -> None:
        rows, inputs = x.shape
        with self._scratch() as scratch:
            integers = scratch.take(rows, -(-inputs // GROUP) * GROUP // 2)  # two to a float
            self._call(Kind.LINEAR_INT8, rows, x, *fields, integers, scratch.take(rows, 1))
