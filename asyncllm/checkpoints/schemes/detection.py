"""Tells whether a checkpoint is quantized. One of floats then never imports the schemes, or their libraries."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asyncllm.checkpoints.files import read_json
from asyncllm.checkpoints.safetensors import Checkpoint
from asyncllm.types.errors import StartupError

# Older checkpoints have their settings only in these files, and newer ones may have some only there.
OWN_FILES = {"modelopt": "hf_quant_config.json", "gptq": "quantize_config.json", "awq": "quant_config.json"}


def is_quantized(folder: Path) -> bool:
    if settings_in_config(read_json(folder / "config.json")):
        return True
    return bool(methods_with_file(folder)) and not _has_only_floats(folder)


def methods_with_file(folder: Path) -> list[str]:
    return [method for method, name in OWN_FILES.items() if (folder / name).exists()]


def _has_only_floats(folder: Path) -> bool:
    """A model that was turned back into floats may still have its quantizer's file."""
    try:
        return not any(name.endswith((".qweight", ".weight_scale")) for name in Checkpoint(folder).names)
    except StartupError:  # the weights have not been downloaded yet
        return False


def settings_in_config(config: Mapping[str, Any]) -> object:
    """A multimodal model may keep it with its text model's settings, and compressed-tensors once had its own name."""
    places = [one for one in (config, config.get("text_config")) if isinstance(one, dict)]
    found = (place.get(name) for name in ("quantization_config", "compression_config") for place in places)
    return next(filter(None, found), {})
