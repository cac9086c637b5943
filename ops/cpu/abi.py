"""Encodes native ops by field name. Their layouts are read from `src/abi.h`, which is their only declaration."""

import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

SOURCES = Path(__file__).parent / "src"
WORD_BYTES = 8  # every field has this size, so a struct is just its fields in order
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# A pointer is given as a tensor or None, an enum's member as its name, and a nested struct as a dict.
Word: TypeAlias = Tensor | int | float | str | None
Field: TypeAlias = "Word | dict[str, Field]"

_POINTED_DTYPES = {"float*": torch.float32, "int32_t*": torch.int32}


def _read_fields(body: str) -> Iterator[tuple[str, str]]:
    """Yields each field's name and type. From `const int32_t *a, *b;`, both get the type `int32_t*`."""
    for base, declarators in re.findall(r"(?:const )?(\w+)([^;]+);", body):
        for declarator in declarators.split(","):
            yield declarator.strip(" *"), base + "*" * ("*" in declarator)


_HEADER = re.sub(r"//.*", "", (SOURCES / "abi.h").read_text())
_STRUCTS = {name: dict(_read_fields(body)) for name, body in re.findall(r"struct (\w+) \{(.*?)\};", _HEADER, re.S)}
OP_STRUCTS = {kind: name for name, kind in re.findall(r"\bOP\((\w+), (\w+)\)", _HEADER)}
_ENUMS = {
    name: re.findall(r"\w+", body) for name, body in re.findall(r"enum class (\w+) : int64_t (.*?);", _HEADER, re.S)
}
_ENUMS["Kind"] = list(OP_STRUCTS)  # the header declares it through a macro


def _size(type_name: str) -> int:
    if type_name.endswith("*") or type_name in ("int64_t", "double", *_ENUMS):
        return WORD_BYTES
    return sum(map(_size, _STRUCTS[type_name].values()))


OP_BYTES = _size("OpHeader") + max(map(_size, OP_STRUCTS.values()))


class Op(NamedTuple):
    kind: str
    words: dict[str, Word]  # in their order in memory, by names such as `matrix.outputs`
    encoded: bytes


def encode_op(kind: str, dtype: torch.dtype, row_count: str, fields: Mapping[str, Field], row_factor: int = 1) -> Op:
    """`row_count` is "all", "logit" or "head". A missing or unknown field, or a wrong tensor type, is an error."""
    dtype_name = str(dtype).removeprefix("torch.")
    header: dict[str, Field] = {"kind": kind, "dtype": dtype_name, "row_count": row_count, "row_factor": row_factor}
    words = [*_flatten("OpHeader", header), *_flatten(OP_STRUCTS[kind], fields)]
    encoded = b"".join(_encode_word(*word) for word in words).ljust(OP_BYTES, b"\0")
    return Op(kind, {name: value for name, _, value in words}, encoded)


def _flatten(struct_name: str, fields: Mapping[str, Field], prefix: str = "") -> Iterator[tuple[str, str, Word]]:
    declared = _STRUCTS[struct_name]
    if fields.keys() != declared.keys():
        missing, unknown = sorted(declared.keys() - fields.keys()), sorted(fields.keys() - declared.keys())
        raise TypeError(f"{struct_name} is missing the fields {missing}, and has no fields {unknown}")
    for name, type_name in declared.items():
        if isinstance(value := fields[name], dict):
            yield from _flatten(type_name, value, f"{prefix}{name}.")
        else:
            yield prefix + name, type_name, value


def _encode_word(name: str, type_name: str, value: Word) -> bytes:
    if type_name == "double":
        return struct.pack("d", value)
    if type_name == "int64_t" and isinstance(value, int):
        return struct.pack("q", value)
    if value in _ENUMS.get(type_name, ()):
        return struct.pack("q", _ENUMS[type_name].index(value))
    if type_name.endswith("*") and value is None:
        return bytes(WORD_BYTES)
    if type_name.endswith("*") and isinstance(value, Tensor):
        if not (value.is_cpu and value.is_contiguous()):
            raise ValueError(f"the CPU kernels need contiguous host tensors, not {value.stride()} on {value.device}")
        if value.dtype == _POINTED_DTYPES.get(type_name, value.dtype):
            return struct.pack("Q", value.data_ptr())
    raise TypeError(f"{name} is declared as {type_name}, and can't hold {getattr(value, 'dtype', value)!r}")
