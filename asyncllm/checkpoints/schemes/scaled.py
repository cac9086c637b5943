"""A matrix of `[outputs, bytes]` with scales beside it, which is how several schemes store FP8, FP4 and int8."""

from collections.abc import Sequence

import torch
from torch import Tensor

from asyncllm.checkpoints.safetensors import FLOATS
from asyncllm.checkpoints.schemes.assembly import Assembly
from asyncllm.checkpoints.schemes.scheme import Variant
from asyncllm.checkpoints.schemes.tensors import ModuleTensors
from asyncllm.ops.formats.stored import QuantizedWeight

_DTYPES = {"fp8": "F8_E4M3", "fp4": "U8"}  # an integer code takes a signed byte, however few its bits


def has_codes(module: ModuleTensors) -> bool:
    return "weight" in module and module.dtype("weight") not in FLOATS


def assemble(module: ModuleTensors, variants: Sequence[Variant], codes: str, scales: str) -> Assembly:
    dtypes = {variant: _DTYPES.get(variant.codes, "I8") for variant in variants}
    module.expect(codes, sorted(set(dtypes.values())))
    dtype = module.dtype(codes)
    module.expect(codes, (dtype,), (module.outputs, -(-module.inputs // 2) if dtype == "U8" else module.inputs))
    stored = [variant for variant in variants if dtypes[variant] == dtype]
    # Bytes don't show how many bits their integers have, but the most that the config allows can hold any of them.
    most_bits = {(one.rows, one.inputs): one.bits for one in sorted(stored, key=lambda one: one.bits)}
    return Assembly(module, [one for one in stored if one.bits == most_bits[one.rows, one.inputs]], scales)


def read_global_scale(module: ModuleTensors, part: str) -> Tensor:
    module.expect(part, FLOATS, (), (1,))
    if not (scale := module.read(part).float().view(1, 1)).isfinite().all():
        raise module.refusal(part, "is not finite: the checkpoint is damaged")
    return scale


def finish(module: ModuleTensors, assembly: Assembly, codes: str) -> QuantizedWeight:
    kind, bits = assembly.variant.codes, assembly.variant.bits

    def read_codes(rows: slice) -> Tensor:
        stored = module.read(codes, rows).view(torch.uint8)
        if kind == "fp8" and (stored | 0x80).max() == 0xFF:
            raise module.refusal(codes, "has a weight that is NaN: the checkpoint is damaged")
        return unsigned(module, codes, stored, bits) if kind.startswith("int") else stored

    return assembly.finish(read_codes, 4 if kind == "fp4" else 8)


def unsigned(module: ModuleTensors, part: str, signed: Tensor, bits: int) -> Tensor:
    """Bytes that hold signed integers, moved up so that the least that `bits` can hold is 0."""
    values = signed.view(torch.uint8) + (1 << bits - 1)
    if int(values.max()) >> bits:
        raise module.refusal(part, f"has values that need more than the config's {bits} bits")
    return values
