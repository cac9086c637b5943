"""compressed-tensors, which llm-compressor writes: integers in words or bytes, FP8, NVFP4 and the MX formats."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from asyncllm.checkpoints.schemes import scaled
from asyncllm.checkpoints.schemes.assembly import Assembly
from asyncllm.checkpoints.schemes.bits import columns_as_rows, reorder, reordered_stride, unpack, word_count
from asyncllm.checkpoints.schemes.scheme import (
    ALL,
    Scheme,
    Settings,
    Size,
    UnsupportedSettingError,
    Variant,
    parse,
    require_off,
    require_one_of,
)
from asyncllm.checkpoints.schemes.tensors import ModuleTensors
from asyncllm.ops.formats.stored import QuantizedWeight

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_FOLDED_INTO_WEIGHTS = ("weight_input", "weight_output")  # a transform at any other place must run in each step


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None


class _Group(msgspec.Struct):
    weights: dict[str, Any] | None = None
    format: str | None = None


class _Application(msgspec.Struct):
    location: str


class _Transform(msgspec.Struct):
    apply: list[_Application] = []


class _Transforms(msgspec.Struct):
    config_groups: dict[str, _Transform] = {}


class _Config(msgspec.Struct):
    format: str = "dense"
    config_groups: dict[str, _Group] = {}
    sparsity_config: dict[str, Any] = {}
    transform_config: _Transforms = msgspec.field(default_factory=_Transforms)


def read_scheme(settings: Settings) -> Scheme:
    config = parse(settings, _Config)
    require_one_of("sparsity_config.format", config.sparsity_config.get("format", "dense"), ("dense",))
    for transform in config.transform_config.config_groups.values():
        for application in transform.apply:
            require_one_of("transform_config.location", application.location, _FOLDED_INTO_WEIGHTS)
    variants = []
    for group in config.config_groups.values():
        if group.weights is not None:
            require_one_of("format", group.format or config.format, _FORMATS)
            variants.append(_read_variant(group.weights))
    return Scheme("compressed-tensors", tuple(variants), _read_module)


def _read_variant(settings: Settings) -> Variant:
    require_off(settings, "dynamic")
    weights = parse(settings, _Weights)
    require_one_of("type", kind := weights.type.lower(), ("int", "float"))
    if kind == "float" and not weights.symmetric:
        raise UnsupportedSettingError("symmetric", False, "only integers can have zero points")
    group = (1, weights.group_size) if weights.group_size else None
    tiles = {"tensor": (ALL, ALL), "channel": (1, ALL), "group": group, "tensor_group": group}
    tiles["block"] = weights.block_structure
    strategy = (weights.strategy or ("group" if group else "tensor")).lower()
    if (tile := tiles.get(strategy)) is None:
        raise UnsupportedSettingError("strategy", strategy, "its size is missing" if strategy in tiles else "")
    return Variant(f"{'int' if kind == 'int' else 'fp'}{weights.num_bits}", *tile, weights.symmetric)


def _read_module(module: ModuleTensors, variants: tuple[Variant, ...]) -> QuantizedWeight | None:
    codes = "weight_packed" if "weight_packed" in module else "weight"
    if codes == "weight" and not scaled.has_codes(module):
        return None
    if "weight_shape" in module:
        module.expect("weight_shape", ("I32", "I64"), (2,))
        if (shape := module.read("weight_shape").tolist()) != (needed := [module.outputs, module.inputs]):
            raise module.refusal("weight_shape", f"says {shape}; config.json needs {needed}")
    integers = [variant for variant in variants if variant.codes.startswith("int")]
    if integers and module.dtype(codes) == "I32":
        shapes = {variant: (module.outputs, word_count(module.inputs, variant.bits)) for variant in integers}
        module.expect(codes, ("I32",), *shapes.values())
        assembly = Assembly(module, [one for one in integers if shapes[one] == module.shape(codes)], "weight_scale")
        _read_zeros(module, assembly)
        return _finish_words(module, assembly, codes)
    assembly = scaled.assemble(module, variants, codes, "weight_scale")
    _read_zeros(module, assembly)
    if assembly.variant.label == "NVFP4":
        assembly.global_scale = 1 / scaled.read_global_scale(module, "weight_global_scale")
    return scaled.finish(module, assembly, codes)


def _read_zeros(module: ModuleTensors, assembly: Assembly) -> None:
    """Older files have them even where all are 0, and don't pack them."""
    part, (rows, columns), bits = "weight_zero_point", assembly.grid, assembly.variant.bits
    if part not in module and not assembly.needs_zeros:
        return
    if module.dtype(part) == "I32" and assembly.middle:
        module.expect(part, ("I32",), (word_count(rows, bits), columns))
        assembly.set_zeros(part, unpack(module.read(part), bits, torch.arange(rows)))
        return
    module.expect(part, ("I8",) if assembly.middle else ("F8_E4M3", "U8"), module.shape("weight_scale"))
    stored = module.read(part).view(torch.uint8).view(rows, columns)
    assembly.set_zeros(part, scaled.unsigned(module, part, stored, bits) if assembly.middle else stored)


def _finish_words(module: ModuleTensors, assembly: Assembly, codes: str) -> QuantizedWeight:
    if "weight_g_idx" in module:
        assembly.set_groups("weight_g_idx")
    bits, order = assembly.variant.bits, assembly.input_order

    def read_codes(rows: slice) -> Tensor:
        words = module.read(codes, rows)
        return words.view(torch.uint8) if order is None else columns_as_rows(reorder(words.T.contiguous(), bits, order))

    return assembly.finish(read_codes, bits if order is None else reordered_stride(bits))
