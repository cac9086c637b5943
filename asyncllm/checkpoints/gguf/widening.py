"""Widens the types whose codes are entries of a codebook, which no kernel has, to integer codes. Nothing is lost.

In all of them a weight is `d * (2 * s + 1) * entry`, where d is a block's float16 and s a few bits of a group. So the
`gguf` package gives the bare entries if it decodes a block with d set to 1 and every s to 0.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from asyncllm.checkpoints.gguf.layouts import fields, half
from asyncllm.checkpoints.gguf.tensor_types import TensorType
from asyncllm.ops.formats.encoding import BLOCK, CODE_BITS, Encoding, Factor
from asyncllm.ops.formats.stored import BitPositions, QuantizedRows, bit_runs, join_parts

_FLOAT16_ONE = 0x3C00


class Widening(NamedTuple):
    codes: str  # the narrowest kind that holds every entry, and that the kernels take with groups of this size
    unit: float  # every entry is a whole multiple of this
    d: BitPositions
    s: BitPositions

    @property
    def zero(self) -> int:
        return 1 << CODE_BITS[self.codes] - 1

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.codes, Factor("uint8", BLOCK // len(self.s)), "float32", self.zero)


_IQ1_M_WORDS = fields(48, 4, 16)  # each has four groups' s, and then a nibble of d
WIDENINGS = {
    "IQ1_S": Widening("int5", 1 / 8, half(0), fields(34, 8, 16)[:, 12:15]),
    "IQ1_M": Widening("int6", 1 / 8, _IQ1_M_WORDS[:, 12:].reshape(1, 16), _IQ1_M_WORDS[:, :12].reshape(16, 3)),
    "IQ2_XXS": Widening("int8", 1 / 8, half(0), fields(2, 8, 64)[:, 60:]),
    "IQ2_XS": Widening("int8", 1 / 8, half(0), fields(66, 16, 4)),
    "IQ2_S": Widening("int8", 1 / 8, half(0), fields(74, 16, 4)),
    "IQ3_XXS": Widening("int6", 1 / 2, half(0), fields(66, 8, 32)[:, 28:]),
    "IQ3_S": Widening("int5", 1, half(0), fields(106, 8, 4)),
    "TQ1_0": Widening("int2", 1, half(52), bit_runs([0], 0)),
}


def widen(kind: TensorType, rows: Tensor) -> QuantizedRows:
    widening, blocks = WIDENINGS[kind.name], rows.numpy().reshape(-1, kind.block_bytes)
    kept, ones = np.ones(8 * kind.block_bytes, bool), np.zeros(8 * kind.block_bytes, bool)
    kept[widening.s] = kept[widening.d] = False
    ones[widening.d] = _FLOAT16_ONE >> np.arange(16) & 1
    bare = blocks & np.packbits(kept, bitorder="little") | np.packbits(ones, bitorder="little")
    codes = _decode(kind, torch.from_numpy(bare)).div_(widening.unit).add_(widening.zero).to(torch.uint8)
    scale = torch.from_numpy(2 * _gather(blocks, widening.s) + 1).to(torch.uint8)
    block_scale = torch.from_numpy(_gather(blocks, widening.d).view(np.float16)).float() * widening.unit
    codes, scale, block_scale = (part.view(len(rows), -1) for part in (codes, scale, block_scale))
    return join_parts(widening.encoding, codes, 8, scale=scale, block_scale=block_scale)


def _decode(kind: TensorType, rows: Tensor) -> Tensor:
    import gguf  # it is slow to import, and most files never need it

    return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[kind.name]))


def _gather(blocks: npt.NDArray[np.uint8], positions: BitPositions) -> npt.NDArray[np.uint16]:
    bits = blocks[:, positions // 8] >> positions % 8 & 1
    return np.ascontiguousarray((bits << np.arange(positions.shape[1])).sum(-1), np.uint16)
