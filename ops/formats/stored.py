"""Quantized weights as a checkpoint's reader hands them to a back end: a file's bytes, and where each bit lies.

The back end moves the bits to its own layout (`repack.py`), so a new file format needs no new kernel.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import pad

from asyncllm.ops.formats.encoding import BLOCK, Encoding

CODES = "codes"
NO_BIT = -1  # the position of a bit that is not stored, and is 0
BitPositions = npt.NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """How 256 weights of one row are stored. Make each layout once, since the work to compile it is cached by object.

    `positions` has an array of `[values, bits]` for CODES and for each of the encoding's factors. It says where each
    bit of each value lies, lowest bit first, as `8 * byte + bit`. A stored bit may be named more than once.
    """

    name: str  # part of stored chunks' keys
    encoding: Encoding
    nbytes: int
    positions: Mapping[str, BitPositions]
    inverted: Mapping[str, int] = field(default_factory=dict)  # a mask of the bits to flip in each value


class QuantizedRows(NamedTuple):
    """Some whole rows of a matrix."""

    layout: BlockLayout
    data: Tensor  # uint8 [rows, bytes], at any alignment. A row is a run of blocks, and its last may be cut short


class QuantizedWeight(NamedTuple):
    """A matrix of `[outputs, inputs]` that has not been read yet."""

    encoding: Encoding
    read: Callable[[], Iterator[QuantizedRows]]  # yields its rows in order, a slab at a time
    input_order: Tensor | None = None  # int32 [inputs]: column i of the rows belongs to input `input_order[i]`


def join_parts(encoding: Encoding, codes: Tensor, code_stride: int, **factors: Tensor) -> QuantizedRows:
    """For files that keep codes and factors in separate tensors.

    `codes` is uint8 `[rows, bytes]`, with a code every `code_stride` bits, the first input lowest. Each factor is
    `[rows, ceil(inputs / span)]`, in a dtype of its type's size, and in a byte if that is smaller.
    """
    blocks = -(-codes.shape[1] * 8 // (code_stride * BLOCK))

    def by_block(part: Tensor, block_bytes: int) -> Tensor:
        part = part.contiguous().flatten().view(torch.uint8).view(len(codes), -1)
        return pad(part, (0, blocks * block_bytes - part.shape[1])).view(len(codes), blocks, block_bytes)

    parts = [by_block(codes, BLOCK * code_stride // 8)]
    for name, factor in encoding.factors.items():
        if 8 * factors[name].itemsize != max(factor.bits, 8):
            raise ValueError(f"{name} is {factors[name].dtype}, which can't hold {factor.type}")
        parts.append(by_block(factors[name], factor.per_block * factors[name].itemsize))
    return QuantizedRows(_joined_layout(encoding, code_stride), torch.cat(parts, 2).flatten(1))


def bit_runs(first_bits: npt.ArrayLike, bits: int) -> BitPositions:
    """The positions of values whose bits lie side by side."""
    return np.asarray(first_bits, np.int64).reshape(-1, 1) + np.arange(bits)


@cache
def _joined_layout(encoding: Encoding, code_stride: int) -> BlockLayout:
    positions, end = {CODES: bit_runs(np.arange(BLOCK) * code_stride, encoding.code_bits)}, BLOCK * code_stride
    for name, factor in encoding.factors.items():
        stride = max(factor.bits, 8)
        positions[name] = bit_runs(end + np.arange(factor.per_block) * stride, factor.bits)
        end += factor.per_block * stride
    return BlockLayout(f"a code every {code_stride} bits", encoding, end // 8, positions)
