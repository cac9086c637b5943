"""The encodings that real files have, and random weights in them."""

import torch
from torch import Tensor

from asyncllm.ops.formats.encoding import CODE_TABLES, Encoding, Factor
from asyncllm.ops.formats.stored import QuantizedRows, join_parts

HALF = Factor("float16", 32)
ENCODINGS = {
    "q4_0": Encoding("int4", HALF, zero=8),
    "q4_1": Encoding("int4", HALF, minimum=HALF),
    "q5_0": Encoding("int5", HALF, zero=16),
    "q8_0": Encoding("int8", HALF, zero=128),
    "q2_k": Encoding("int2", Factor("uint4", 16), "float16", 0, Factor("uint4", 16), "float16"),
    "q3_k": Encoding("int3", Factor("int8", 16), "float16", zero=4),
    "q4_k": Encoding("int4", Factor("uint8", 32), "float16", 0, Factor("uint8", 32), "float16"),
    "q5_k": Encoding("int5", Factor("uint8", 32), "float16", 0, Factor("uint8", 32), "float16"),
    "q6_k": Encoding("int6", Factor("int8", 16), "float16", zero=32),
    "iq4_xs": Encoding("nl4", Factor("int8", 32), "float16"),
    "widened": Encoding("int8", Factor("float16", 16), "float16", zero=128),
    "mxfp4": Encoding("fp4", Factor("e8m0", 32)),
    "nvfp4": Encoding("fp4", Factor("e4m3", 16), "float32"),
    "fp8": Encoding("fp8", Factor("float32", 128)),
    "awq": Encoding("int4", Factor("float16", 128), zero=Factor("uint4", 128)),
    "gptq8": Encoding("int8", Factor("bfloat16", 64), zero=Factor("uint8", 64)),
    "w4_by_16": Encoding("int4", Factor("bfloat16", 16), zero=8),
}
# What `doctor` tries: the most used encodings, among which are integer, table and float codes.
COMMON_ENCODINGS = ("q4_0", "q4_k", "q6_k", "q8_0", "iq4_xs", "mxfp4", "nvfp4", "fp8", "awq")


def random_rows(encoding: Encoding, seed: int, outputs: int, inputs: int, codes: Tensor | None = None) -> QuantizedRows:
    """Rows of about unit length, unless the encoding has no float factor to size them by."""
    generator = torch.Generator().manual_seed(seed)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator)

    def values(name: str, factor: Factor, size: float) -> Tensor:
        shape = outputs, -(-inputs // factor.span)
        if name == "zero":
            return integers(0, 2 ** min(factor.bits, encoding.code_bits), *shape).byte()
        if factor.type in ("int8", "uint8", "uint4"):
            low, high = {"int8": (-128, 128), "uint8": (0, 64), "uint4": (0, 16)}[factor.type]
            return integers(low, high, *shape).to(torch.int8 if low else torch.uint8)
        sizes = (torch.rand(shape, generator=generator) + 0.25) * size
        if factor.type == "e8m0":
            return (sizes.log2().round() + 127).byte()
        if factor.type == "e4m3":
            return sizes.to(torch.float8_e4m3fn)
        return (sizes * (2 * integers(0, 2, *shape) - 1)).to(getattr(torch, factor.type))

    if codes is None:
        codes = integers(0, 2**encoding.code_bits, outputs, inputs).byte()
    if encoding.codes == "fp8":
        codes = codes - (codes & 0x7F == 0x7F).byte()  # not NaN
    code_size = max(CODE_TABLES.get(encoding.codes, [2**encoding.code_bits])) / 2
    factors = {}
    for own, block, size in (("scale", "block_scale", 1 / code_size), ("minimum", "block_minimum", 0.5)):
        size *= inputs**-0.5
        if own in encoding.factors:
            factor = encoding.factors[own]
            factors[own] = values(own, factor, 1 if block in encoding.factors else size)
        if block in encoding.factors:
            factors[block] = values(block, encoding.factors[block], size / float(factors[own].float().abs().max()))
    if "zero" in encoding.factors:
        factors["zero"] = values("zero", encoding.factors["zero"], 1)
    return join_parts(encoding, codes, 8, **factors)
