"""What the numbers of a quantized checkpoint mean. One formula covers every file format that we read:

    weight = block_scale * scale * (value(code) - zero) - block_minimum * minimum

Each weight has a code of 2 to 8 bits. The other terms are factors, which runs of neighbouring inputs share.
"""

from dataclasses import dataclass
from typing import NamedTuple

BLOCK = 256  # inputs that share a block scale
GROUP = 32  # inputs whose codes are packed together

# An `int` code stands for itself. `nl4` and `fp4` index the tables below, and `fp8` is an E4M3 float.
CODE_BITS = {"int2": 2, "int3": 3, "int4": 4, "int5": 5, "int6": 6, "int8": 8, "nl4": 4, "fp4": 4, "fp8": 8}
CODE_TABLES = {
    "nl4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "fp4": (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6),
}
# `e8m0` is the power of two `2 ** (byte - 127)`.
FACTOR_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "e4m3": 8, "e8m0": 8, "int8": 8, "uint8": 8, "uint4": 4}
SPANS = (16, 32, 64, 128, BLOCK)


class Factor(NamedTuple):
    type: str  # a key of FACTOR_BITS
    span: int  # how many inputs share one value. A value that more than a block shares is repeated for each block

    @property
    def bits(self) -> int:
        return FACTOR_BITS[self.type]

    @property
    def per_block(self) -> int:
        return BLOCK // self.span


@dataclass(frozen=True)
class Encoding:
    """A missing block scale or block minimum is 1, and a missing minimum is 0."""

    codes: str  # a key of CODE_BITS
    scale: Factor
    block_scale: str | None = None  # its type
    zero: int | Factor = 0
    minimum: Factor | None = None
    block_minimum: str | None = None

    def __post_init__(self) -> None:
        if any(factor.span not in SPANS for factor in self.factors.values()):
            raise ValueError(f"a factor must span {SPANS} inputs: {self}")
        if self.codes in ("int5", "nl4", "fp8") and any(factor.span < GROUP for factor in self.factors.values()):
            raise ValueError(f"no kernel takes factors for fewer than {GROUP} of these codes: {self}")
        if (self.zero or self.minimum) and not self.codes.startswith("int"):
            raise ValueError(f"only integer codes can have a zero or a minimum: {self}")
        if (self.minimum and isinstance(self.zero, Factor)) or (self.block_minimum and not self.minimum):
            raise ValueError(f"a minimum can't go with zero points, and a block minimum needs a minimum: {self}")

    @property
    def code_bits(self) -> int:
        return CODE_BITS[self.codes]

    @property
    def factors(self) -> dict[str, Factor]:
        """The factors that are stored, by their names in the formula."""
        factors = {
            "scale": self.scale,
            "block_scale": Factor(self.block_scale, BLOCK) if self.block_scale else None,
            "zero": self.zero,
            "minimum": self.minimum,
            "block_minimum": Factor(self.block_minimum, BLOCK) if self.block_minimum else None,
        }
        return {name: factor for name, factor in factors.items() if isinstance(factor, Factor)}

    def __str__(self) -> str:
        """This text is part of stored chunks' keys."""
        zero = [f"zero {self.zero}"] if isinstance(self.zero, int) and self.zero else []
        factors = [f"{name} {factor.type}/{factor.span}" for name, factor in self.factors.items()]
        return ", ".join([self.codes, *zero, *factors])
