"""The encodings that real files have, and random matrices in them."""

from dataclasses import replace

import torch

from asyncllm.ops.formats.encoding import CODE_TABLES, Encoding, Factor
from asyncllm.ops.formats.stored import join_parts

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


def random_rows(encoding, seed, outputs, inputs, codes=None):
    """Rows of about unit length, unless the encoding has no float factor to size them by."""
    generator = torch.Generator().manual_seed(seed)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    def values(name, factor, size):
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
            factors[block] = values(block, encoding.factors[block], size / factors[own].float().abs().max())
    if "zero" in encoding.factors:
        factors["zero"] = values("zero", encoding.zero, 1)
    return join_parts(encoding, codes, 8, **factors)


def quantized_matrix(ops, encoding, seed, outputs, inputs, bias=False, shuffled=False):
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(inputs, generator=generator) if shuffled else None
    made = ops.new_quantized(outputs, inputs, encoding, order)
    ops.fill_quantized(made, 0, random_rows(encoding, seed, outputs, inputs))
    return replace(made, bias=torch.randn(outputs, generator=generator).to(ops.device)) if bias else made


def eight_bit_activations(ops, seed, rows, matrix):
    """Rounding them to 8 bits loses nothing, since every group of the matrix's columns meets the largest value."""
    x = torch.randint(-127, 128, (rows, matrix.inputs), generator=torch.Generator().manual_seed(seed))
    x[:, ::16] = 127
    x = (x / 64).to(ops.device, ops.activation_dtype)
    return x if matrix.input_order is None else x[:, matrix.input_order.argsort()]
