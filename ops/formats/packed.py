"""The one layout in which every back end keeps quantized weights. `encoding.py` says what its numbers mean.

A row is a run of 32-bit words, and a panel interleaves the words of 16 rows. So one vector load has the same word of 16
outputs. A row's words are a block for every 256 inputs: first its factors, then its groups of 32 codes. The last block
has room for all its factors, but only for the groups that the row needs.

A quad is the codes of four neighbouring inputs, one in each byte of a word. Codes are cut into a low plane of 2, 4 or 8
bits and a high plane of the rest. A plane of p bits takes p words of a group, and quad q lies in its word `q % p`, from
bit `q // p * p` of each byte. So a shift and a mask take a quad out.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from asyncllm.ops.formats.base import PANEL, WeightFormat
from asyncllm.ops.formats.encoding import BLOCK, CODE_TABLES, GROUP, Encoding
from asyncllm.ops.formats.stored import CODES, BitPositions, bit_runs

WORD_BITS = 32
PACKED = "packed"
_DECODED_AT_ONCE = 1 << 20  # weights
# Exponents with all bits set, which make a float infinite or NaN. E4M3 has only NaN, with its mantissa set too.
_NOT_FINITE = {"float32": 0x7F800000, "bfloat16": 0x7F80, "float16": 0x7C00, "e4m3": 0x7F, "e8m0": 0xFF}


@dataclass(unsafe_hash=True)
class Packed(WeightFormat):
    """int32 `[panels, words, 16]`."""

    name = PACKED
    dtype = torch.int32
    kv_identity = ""  # the loader digests the stored weights themselves, with their encoding
    encoding: Encoding

    def __post_init__(self) -> None:
        self.speedup = {"fp8": 1.0, "int8": 1.2, "nl4": 1.2}.get(self.encoding.codes, 2.0)

    @cached_property
    def factor_bits(self) -> dict[str, int]:
        """The bit of a block at which each factor starts. The largest come first, so each is aligned to its size."""
        starts, end = {}, 0
        for name, factor in sorted(self.encoding.factors.items(), key=lambda item: -item[1].per_block * item[1].bits):
            starts[name], end = end, end + factor.per_block * factor.bits
        return starts

    @cached_property
    def factor_words(self) -> int:
        return -(-sum(factor.per_block * factor.bits for factor in self.encoding.factors.values()) // WORD_BITS)

    @property
    def block_words(self) -> int:
        return self.factor_words + BLOCK // GROUP * self.encoding.code_bits

    @property
    def planes(self) -> tuple[int, ...]:
        low = 1 << self.encoding.code_bits.bit_length() - 1
        return tuple(bits for bits in (low, self.encoding.code_bits - low) if bits)

    @property
    def input_group(self) -> int:
        """How many inputs a kernel sums before it scales the sum. A sum of 32 6-bit codes could overflow."""
        finest = min(factor.span for factor in self.encoding.factors.values())
        return 16 if finest == 16 or self.encoding.codes in ("int2", "int3", "int6") else GROUP

    @cached_property
    def positions(self) -> dict[str, BitPositions]:
        """Where each bit lies in a block, as in `BlockLayout`."""
        column = np.arange(BLOCK)
        quad, word = column % GROUP // 4, self.factor_words + column // GROUP * self.encoding.code_bits
        planes = []
        for bits in self.planes:
            planes.append(bit_runs((word + quad % bits) * WORD_BITS + column % 4 * 8 + quad // bits * bits, bits))
            word = word + bits
        return {CODES: np.concatenate(planes, 1)} | {
            name: bit_runs(self.factor_bits[name] + np.arange(factor.per_block) * factor.bits, factor.bits)
            for name, factor in self.encoding.factors.items()
        }

    def shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        words = -(-inputs // BLOCK) * self.factor_words + -(-inputs // GROUP) * self.encoding.code_bits
        return -(-outputs // PANEL), words, PANEL

    def decode(self, packed: Tensor, outputs: int, inputs: int) -> Tensor:
        """It takes a few panels at a time, since the steps need five times the memory of their result."""
        weights = packed.new_empty(len(packed), PANEL, inputs, dtype=torch.float32)
        panels = max(_DECODED_AT_ONCE // (PANEL * inputs), 1)
        for source, target in zip(packed.split(panels), weights.split(panels), strict=True):
            target.flatten(0, 1).copy_(self._decode_rows(source.transpose(1, 2).flatten(0, 1))[:, :inputs])
        return weights.flatten(0, 1)[:outputs]

    def _decode_rows(self, rows: Tensor) -> Tensor:
        encoding = self.encoding
        blocks = pad(rows, (0, -rows.shape[1] % self.block_words)).unflatten(1, (-1, self.block_words))

        def bit_field(name: str, lowest: int, bits: int) -> Tensor:
            first = torch.from_numpy(self.positions[name][:, lowest]).to(rows.device, torch.int32)
            field: Tensor = blocks[..., first // WORD_BITS] >> first % WORD_BITS
            return field if bits == WORD_BITS else field & (1 << bits) - 1

        def term(name: str, default: int) -> Tensor | int:
            if (factor := encoding.factors.get(name)) is None:
                return default
            return _to_float(bit_field(name, 0, factor.bits), factor.type).repeat_interleave(factor.span, -1)

        low, *high = self.planes
        codes = bit_field(CODES, 0, low) | (bit_field(CODES, low, *high) << low if high else 0)
        values: Tensor = _code_values(codes, encoding.codes)
        values -= term("zero", encoding.zero if isinstance(encoding.zero, int) else 0)
        values *= term("block_scale", 1) * term("scale", 1)
        values -= term("block_minimum", 1) * term("minimum", 0)
        return values.flatten(1)

    def quantized_input_bytes(self, inputs: int) -> int:
        """Room for the CPU kernels' widest `InputBlock`s: floats or 16-bit values, and 12 bytes for every 16."""
        return -(-inputs // BLOCK) * (BLOCK * (4 if self.encoding.codes == "fp8" else 2) + BLOCK // 16 * 12)

    def has_finite_factors(self, packed: Tensor) -> bool:
        masks: dict[int, list[int]] = {}  # for each word of a block, the exponent bits of each float in it
        for name, factor in self.encoding.factors.items():
            for first in self.positions[name][:, 0].tolist() if factor.type in _NOT_FINITE else ():
                masks.setdefault(first // WORD_BITS, []).append(_NOT_FINITE[factor.type] << first % WORD_BITS)
        for word, own in masks.items():
            # In numpy, since torch's threads would fight those of the CPU kernels for the cores.
            words = packed[:, word :: self.block_words].cpu().numpy().copy().view(np.uint32)
            if any((words & mask).max() == mask for mask in own):
                return False
        return True


def _code_values(codes: Tensor, kind: str) -> Tensor:
    if kind in CODE_TABLES:
        return torch.tensor(CODE_TABLES[kind], dtype=torch.float32, device=codes.device)[codes]
    return _to_float(codes, "e4m3" if kind == "fp8" else "uint8")


def _to_float(bits: Tensor, factor_type: str) -> Tensor:
    """The numbers that int32 bit patterns stand for."""
    match factor_type:
        case "float32":
            return bits.view(torch.float32)
        case "bfloat16" | "float16":
            return bits.to(torch.int16).view(getattr(torch, factor_type)).float()
        case "e4m3":
            return bits.to(torch.uint8).view(torch.float8_e4m3fn).float()
        case "e8m0":
            return (bits << 23).clamp(min=1 << 22).view(torch.float32)  # the least is a subnormal float32
        case "int8":
            return bits.to(torch.int8).float()
    return bits.float()
