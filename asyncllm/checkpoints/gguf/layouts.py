"""Where each bit lies in the blocks of GGUF's tensor types, so that a back end can take a file's bytes as they are.

A position is `8 * byte + bit` within one of the file's blocks. `ops/formats/encoding.py` says what the fields mean.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from asyncllm.checkpoints.gguf.tensor_types import TYPES_BY_NAME
from asyncllm.ops.formats.encoding import BLOCK, Encoding, Factor
from asyncllm.ops.formats.stored import NO_BIT, BitPositions, BlockLayout, QuantizedRows, bit_runs


def fields(byte: int, count: int, bits: int, stripe: int = 1) -> BitPositions:
    """`count` values from `byte` on. They fill the lowest bits of `stripe` bytes, then the next bits of those bytes."""
    if bits >= 8:
        return bit_runs(8 * byte + bits * np.arange(count), bits)
    run, index = np.divmod(np.arange(count), stripe * 8 // bits)
    return bit_runs(8 * (byte + run * stripe + index % stripe) + index // stripe * bits, bits)


def half(byte: int) -> BitPositions:
    return fields(byte, 1, 16)


def _joined(*parts: BitPositions) -> BitPositions:
    """Values whose bits lie in several places, the lowest first."""
    return np.concatenate(parts, axis=1)


def _zeros(count: int, bits: int) -> BitPositions:
    return np.full((count, bits), NO_BIT)


def _six_bits(byte: int, nibble: int) -> BitPositions:
    """Q4_K's and Q5_K's scales, or their minimums.

    Four lie in the low six bits of the four bytes from `byte`. The other four have a nibble each in bytes 12 to 15,
    and their two high bits in what the first four leave.
    """
    starts = 8 * np.arange(4)
    later = _joined(bit_runs(8 * 12 + starts + 4 * nibble, 4), bit_runs(8 * byte + starts + 6, 2))
    return _joined(np.concatenate([bit_runs(8 * byte + starts, 6), later]), _zeros(8, 2))


def _less_32(low: BitPositions, high: BitPositions) -> BitPositions:
    """A 6-bit number less 32 is that number with its top bit flipped, and repeated to make the sign of an int8."""
    return _joined(low, high, high[:, 1:], high[:, 1:])


def _layout(name: str, encoding: Encoding, inverted: Mapping[str, int] = {}, **positions: BitPositions) -> BlockLayout:
    """Repeats the positions of one of the file's blocks, until they cover one of ours."""
    kind = TYPES_BY_NAME[name]
    starts = 8 * kind.block_bytes * np.arange(BLOCK // kind.block_weights)
    repeated = {
        field: np.concatenate([np.where(bits == NO_BIT, NO_BIT, bits + start) for start in starts])
        for field, bits in positions.items()
    }
    return BlockLayout(name, encoding, len(starts) * kind.block_bytes, repeated, inverted)


_HALF = Factor("float16", 32)
_BYTE = Factor("uint8", 32)
_NIBBLE = Factor("uint4", 16)
_SIGNED = Factor("int8", 16)
_ADDED = {"minimum": 0x8000}  # these types add what our formula subtracts, so its sign is flipped
_LESS_32 = {"scale": 0xE0}
_K_FACTORS = {"block_scale": half(0), "block_minimum": half(2), "scale": _six_bits(4, 0), "minimum": _six_bits(8, 1)}

# fmt: off
LAYOUTS = {layout.name: layout for layout in (
    _layout("Q4_0", Encoding("int4", _HALF, zero=8), scale=half(0), codes=fields(2, 32, 4, 16)),
    _layout("Q4_1", Encoding("int4", _HALF, minimum=_HALF), _ADDED,
            scale=half(0), minimum=half(2), codes=fields(4, 32, 4, 16)),
    _layout("Q5_0", Encoding("int5", _HALF, zero=16),
            scale=half(0), codes=_joined(fields(6, 32, 4, 16), fields(2, 32, 1))),
    _layout("Q5_1", Encoding("int5", _HALF, minimum=_HALF), _ADDED,
            scale=half(0), minimum=half(2), codes=_joined(fields(8, 32, 4, 16), fields(4, 32, 1))),
    _layout("Q8_0", Encoding("int8", _HALF, zero=128), {"codes": 0x80}, scale=half(0), codes=fields(2, 32, 8)),
    _layout("Q2_K", Encoding("int2", _NIBBLE, "float16", minimum=_NIBBLE, block_minimum="float16"),
            scale=fields(0, 16, 8)[:, :4], minimum=fields(0, 16, 8)[:, 4:], codes=fields(16, 256, 2, 32),
            block_scale=half(80), block_minimum=half(82)),
    _layout("Q3_K", Encoding("int3", _SIGNED, "float16", zero=4), _LESS_32,
            codes=_joined(fields(32, 256, 2, 32), fields(0, 256, 1, 32)),
            scale=_less_32(fields(96, 16, 4, 8), fields(104, 16, 2, 4)), block_scale=half(108)),
    _layout("Q4_K", Encoding("int4", _BYTE, "float16", minimum=_BYTE, block_minimum="float16"), {},
            codes=fields(16, 256, 4, 32), **_K_FACTORS),
    _layout("Q5_K", Encoding("int5", _BYTE, "float16", minimum=_BYTE, block_minimum="float16"), {},
            codes=_joined(fields(48, 256, 4, 32), fields(16, 256, 1, 32)), **_K_FACTORS),
    _layout("Q6_K", Encoding("int6", _SIGNED, "float16", zero=32),
            codes=_joined(fields(0, 256, 4, 64), fields(128, 256, 2, 32)),
            scale=fields(192, 16, 8), block_scale=half(208)),
    _layout("IQ4_NL", Encoding("nl4", _HALF), scale=half(0), codes=fields(2, 32, 4, 16)),
    _layout("IQ4_XS", Encoding("nl4", Factor("int8", 32), "float16"), _LESS_32,
            block_scale=half(0), scale=_less_32(fields(4, 8, 4), fields(2, 8, 2)), codes=fields(8, 256, 4, 16)),
    _layout("MXFP4", Encoding("fp4", Factor("e8m0", 32)), scale=fields(0, 1, 8), codes=fields(1, 32, 4, 16)),
    _layout("NVFP4", Encoding("fp4", Factor("e4m3", 16)),
            scale=_joined(fields(0, 4, 8)[:, :7], _zeros(4, 1)), codes=fields(4, 64, 4, 8)),
    _layout("TQ2_0", Encoding("int2", Factor("float16", 256), zero=1), codes=fields(0, 256, 2, 32), scale=half(64)),
    _layout("Q2_0", Encoding("int2", Factor("float16", 64), zero=1), scale=half(0), codes=fields(2, 64, 2)),
    _layout("Q1_0", Encoding("int2", Factor("float16", 128), zero=1),
            scale=half(0), codes=_joined(_zeros(128, 1), fields(2, 128, 1))),
)}
# fmt: on

# NVFP4 also has one scale for the whole tensor, which is in no block of the file. Here each block is followed by it.
_NVFP4 = LAYOUTS["NVFP4"]
SCALED_NVFP4 = BlockLayout(
    "NVFP4 and a scale",
    replace(_NVFP4.encoding, block_scale="float32"),
    _NVFP4.nbytes + 4,
    {**_NVFP4.positions, "block_scale": fields(_NVFP4.nbytes, 1, 32)},
)


def with_global_scale(rows: Tensor, global_scale: float) -> QuantizedRows:
    blocks = pad(rows, (0, -rows.shape[1] % _NVFP4.nbytes)).view(len(rows), -1, _NVFP4.nbytes)
    scale = torch.tensor([global_scale], dtype=torch.float32).view(torch.uint8).expand(*blocks.shape[:2], -1)
    return QuantizedRows(SCALED_NVFP4, torch.cat([blocks, scale], dim=2).flatten(1))


@cache
def nvfp4_layout(global_scale: float) -> BlockLayout:
    """Takes the file's blocks as they are, and makes the scale by flipping bits that are 0."""
    return replace(
        _NVFP4,
        name=f"NVFP4 times {global_scale!r}",
        encoding=SCALED_NVFP4.encoding,
        positions={**_NVFP4.positions, "block_scale": _zeros(1, 32)},
        inverted={"block_scale": int(np.float32(global_scale).view(np.uint32))},
    )
