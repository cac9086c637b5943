"""Describes a `Matrix` as the struct of that name in `src/abi.h`."""

from functools import cache

from asyncllm.ops.cpu.abi import Field
from asyncllm.ops.formats.encoding import BLOCK, Encoding, Factor
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.operands import Matrix

_UNREAD = Packed(Encoding("int8", Factor("float32", BLOCK)))  # fills the fields that only a packed matrix's ops read


def matrix_fields(matrix: Matrix) -> Field:
    return {
        "panels": matrix.data,
        "format": matrix.format.name,
        "outputs": matrix.outputs,
        "inputs": matrix.inputs,
        "encoding": _encoding_fields(matrix.format if isinstance(matrix.format, Packed) else _UNREAD),
        "input_order": matrix.input_order,
    }


@cache
def _encoding_fields(packed: Packed) -> Field:
    encoding = packed.encoding

    def factor(name: str) -> Field:
        if name not in encoding.factors:
            return {"type": "none", "first_bit": 0, "span": BLOCK}
        own = encoding.factors[name]
        return {"type": own.type, "first_bit": packed.factor_bits[name], "span": own.span}

    return {
        "codes": "integer" if encoding.codes.startswith("int") else encoding.codes,
        "code_bits": encoding.code_bits,
        "zero": encoding.zero if isinstance(encoding.zero, int) else 0,
        "factor_words": packed.factor_words,
        "group_inputs": packed.input_group,
        "zero_point": factor("zero"),
        **{name: factor(name) for name in ("scale", "block_scale", "minimum", "block_minimum")},
    }
