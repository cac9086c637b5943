"""The CPU back end with its matrices quantized as they are filled. `src/int8_format.h` describes the format."""

import torch
from torch import Tensor

from asyncllm.ops.cpu.backend import LANES, CpuOps
from asyncllm.ops.cpu.library import Field, Kind
from asyncllm.ops.operands import Matrix
from asyncllm.ops.profile import DeviceProfile

SPEEDUP = 2.2
GROUP = 32
_WEIGHT_GROUP_BYTES = LANES * (GROUP + 2)
_INPUT_GROUP_BYTES = GROUP + 8


class Int8Ops(CpuOps):
    """KV, adapters, norms and biases stay as they are. Results differ from `CpuOps`', and are just as exact."""

    quantization = "int8, in turned groups of 32"
    _pack = Kind.PACK_INT8
    _embed = Kind.EMBED_INT8

    def profile(self) -> DeviceProfile:
        plain = super().profile()
        return plain._replace(peak_flops=SPEEDUP * plain.peak_flops)

    def new_matrix(self, outputs: int, inputs: int) -> Matrix:
        panels = self._arena.take(torch.int8, -(-outputs // LANES), -(-inputs // GROUP), _WEIGHT_GROUP_BYTES)
        return Matrix(panels, outputs, inputs)

    def _linear(self, x: Tensor, *fields: Field) -> None:
        rows, inputs = x.shape
        with self._scratch() as scratch:
            groups = scratch.take(rows, -(-inputs // GROUP) * _INPUT_GROUP_BYTES // 4)  # as floats
            self._call(Kind.LINEAR_INT8, rows, x, *fields, groups, scratch.take(rows, 1))
