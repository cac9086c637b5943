"""The methods `fp8` and `fbgemm_fp8`: E4M3 weights, with a scale for the tensor, each row or each block."""

import msgspec

from asyncllm.checkpoints.schemes import scaled
from asyncllm.checkpoints.schemes.scheme import ALL, Scheme, Settings, Size, Variant, parse, require_one_of
from asyncllm.checkpoints.schemes.tensors import ModuleTensors
from asyncllm.ops.formats.stored import QuantizedWeight


class _Config(msgspec.Struct):
    fmt: str = "e4m3"
    weight_block_size: tuple[Size, Size] | None = None


def read_scheme(settings: Settings) -> Scheme:
    config = parse(settings, _Config)
    require_one_of("fmt", config.fmt, ("e4m3",))
    blocks = [Variant("fp8", *config.weight_block_size)] if config.weight_block_size else []
    return Scheme("FP8", (*blocks, Variant("fp8", rows=ALL), Variant("fp8")), _read_module)


def _read_module(module: ModuleTensors, variants: tuple[Variant, ...]) -> QuantizedWeight | None:
    if not scaled.has_codes(module):
        return None
    scales = "weight_scale_inv" if "weight_scale_inv" in module else "weight_scale"  # both multiply
    return scaled.finish(module, scaled.assemble(module, variants, "weight", scales), "weight")
