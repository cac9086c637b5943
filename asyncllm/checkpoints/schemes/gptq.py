"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it: `qweight` is `[words of inputs, outputs]`."""

from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor

from asyncllm.checkpoints.schemes.assembly import Assembly
from asyncllm.checkpoints.schemes.bits import columns_as_rows, reorder, reordered_stride, unpack, word_count
from asyncllm.checkpoints.schemes.scheme import (
    ALL,
    Scheme,
    Settings,
    UnsupportedSettingError,
    Variant,
    parse,
    require_off,
    require_one_of,
)
from asyncllm.checkpoints.schemes.tensors import ModuleTensors
from asyncllm.ops.formats.stored import QuantizedWeight

_ONE_IN_EACH = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}  # by bits: a word whose values are all 1


class _Config(msgspec.Struct):
    bits: int
    group_size: int = ALL
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str = "gptq"  # GPTQModel's newer name for it
    dynamic: dict[str, dict[str, Any] | None] = {}  # from a pattern of modules to the settings that differ there


def read_scheme(settings: Settings) -> Scheme:
    config = parse(settings, _Config)
    require_one_of("checkpoint_format", layout := (config.checkpoint_format or config.format), ("gptq", "gptq_v2"))
    changes = [one or {} for pattern, one in config.dynamic.items() if not pattern.startswith("-:")]
    each = (read_variant({**settings, "dynamic": None, **one}, layout == "gptq") for one in [{}, *changes])
    variants = tuple(dict.fromkeys(each))
    return Scheme("GPTQ", variants, partial(read_module, v1=layout == "gptq", needs_groups=config.desc_act))


def read_variant(settings: Settings, v1: bool) -> Variant:
    require_off(settings, "is_marlin_format", "rotation", "adapter")
    config = parse(settings, _Config)
    require_one_of("bits", config.bits, (2, 3, 4, 8))
    if v1 and config.bits == 3 and not config.sym:
        raise UnsupportedSettingError("sym", False, "the programs that write 3 bits disagree about their zero points")
    return Variant(f"int{config.bits}", inputs=config.group_size, symmetric=config.sym)


def read_module(
    module: ModuleTensors, variants: tuple[Variant, ...], *, v1: bool, needs_groups: bool = False
) -> QuantizedWeight | None:
    """In the `v1` format, each zero point is stored less one."""
    if "qweight" not in module:
        return None
    shapes = {variant: (word_count(module.inputs, variant.bits), module.outputs) for variant in variants}
    module.expect("qweight", ("I32",), *shapes.values())
    fitting = [variant for variant in variants if shapes[variant] == module.shape("qweight")]
    assembly = Assembly(module, fitting, "scales", transposed=True)
    bits = assembly.variant.bits
    module.expect("qzeros", ("I32",), (assembly.grid[1], word_count(module.outputs, bits)))
    zeros = _read_zeros(module, bits, v1)
    # Older files may say `sym`, or nothing, and still have zero points, which GPTQ's own kernels always apply.
    # But if all are the same and off centre, the config has mixed up v1 and v2.
    if zeros.min() != zeros.max() and (bits in _ONE_IN_EACH or not v1):
        assembly.allows_zeros = True
    assembly.set_zeros("qzeros", zeros)
    if needs_groups or "g_idx" in module:
        assembly.set_groups("g_idx")
    order = assembly.input_order

    def read_codes(rows: slice) -> Tensor:
        words = module.read("qweight", slice(None), rows)
        return columns_as_rows(words if order is None else reorder(words, bits, order))

    return assembly.finish(read_codes, bits if order is None else reordered_stride(bits))


def _read_zeros(module: ModuleTensors, bits: int, v1: bool) -> Tensor:
    """GPTQModel takes the ones off a whole word at a time, so a zero point of 0 borrows from its neighbour."""
    words, outputs = module.read("qzeros").T, torch.arange(module.outputs)
    if v1 and bits in _ONE_IN_EACH:
        return unpack(words + _ONE_IN_EACH[bits], bits, outputs)
    return unpack(words, bits, outputs) + int(v1)
