"""NVIDIA ModelOpt's export, in which each layer may have an algorithm of its own."""

from typing import Any

import msgspec

from asyncllm.checkpoints.schemes import scaled
from asyncllm.checkpoints.schemes.scheme import ALL, Scheme, Settings, Variant, parse, require_off, require_one_of
from asyncllm.checkpoints.schemes.tensors import ModuleTensors
from asyncllm.ops.formats.stored import QuantizedWeight

_BLOCKS = "FP8_PB_WO"
# Those that differ only in how they round activations have the same weights.
_ALGORITHMS = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), Variant("fp4", inputs=16)),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), Variant("fp4", inputs=32)),
    "FP8": Variant("fp8", rows=ALL),
    "FP8_PER_CHANNEL_PER_TOKEN": Variant("fp8"),
    _BLOCKS: Variant("fp8", 128, 128),
    "MXFP8": Variant("fp8", inputs=32),
    "W8A16": Variant("int8"),
}


class _Config(msgspec.Struct):
    quant_algo: str | None = None  # None if only the KV is rounded
    group_size: int = 0
    quantized_layers: dict[str, dict[str, Any]] = {}


def read_scheme(settings: Settings) -> Scheme:
    if isinstance(nested := settings.get("quantization"), dict):  # the spelling of hf_quant_config.json
        settings = {**nested, **settings}
    config = parse(settings, _Config)
    layers = config.quantized_layers.values() if config.quant_algo == "MIXED_PRECISION" else [settings]
    variants = [_read_variant(layer) for layer in layers if layer.get("quant_algo") is not None]
    return Scheme("ModelOpt", tuple(dict.fromkeys(variants)), _read_module)


def _read_variant(settings: Settings) -> Variant:
    config = parse(settings, _Config)
    require_one_of("quant_algo", algorithm := str(config.quant_algo).upper(), _ALGORITHMS)
    require_off(settings, "pre_quant_scale", "has_zero_point")
    if algorithm == _BLOCKS and config.group_size > 0:
        return Variant("fp8", config.group_size, config.group_size)
    return _ALGORITHMS[algorithm]


def _read_module(module: ModuleTensors, variants: tuple[Variant, ...]) -> QuantizedWeight | None:
    if not scaled.has_codes(module):
        return None
    assembly = scaled.assemble(module, variants, "weight", "weight_scale")
    if assembly.variant.label == "NVFP4":
        assembly.global_scale = scaled.read_global_scale(module, "weight_scale_2")
    return scaled.finish(module, assembly, "weight")
