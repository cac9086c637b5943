"""Finds how a checkpoint is quantized. It needs no weights, so a checkpoint can be refused before they download."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from asyncllm.checkpoints.files import read_json, read_optional_json
from asyncllm.checkpoints.schemes import auto_round, awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from asyncllm.checkpoints.schemes.detection import OWN_FILES, methods_with_file, settings_in_config
from asyncllm.checkpoints.schemes.scheme import Scheme, Settings, UnsupportedSettingError, require_one_of
from asyncllm.types.errors import StartupError

METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "auto-round": auto_round.read_scheme,
    "awq": awq.read_scheme,
    "compressed-tensors": compressed_tensors.read_scheme,
    "fbgemm_fp8": fp8.read_scheme,
    "fp8": fp8.read_scheme,
    "gptq": gptq.read_scheme,
    "modelopt": modelopt.read_scheme,
    "mxfp4": mxfp4.read_scheme,
}


def find_scheme(folder: Path) -> Scheme:
    """For a checkpoint that `is_quantized`."""
    file, settings = "config.json: quantization_config", settings_in_config(read_json(folder / "config.json"))
    with_file = methods_with_file(folder)
    if not isinstance(settings, dict):
        raise StartupError(f"{file} must be a JSON object, not {settings!r:.80}")
    if not settings:
        settings = read_json(folder / (file := OWN_FILES[with_file[0]]))
    method = _named_method(settings) or next(iter(with_file), None)
    if method is None:
        raise StartupError(f"{file} has no quant_method: only {', '.join(METHODS)} are supported")
    own = read_optional_json(folder / OWN_FILES[method]) if method in OWN_FILES else {}
    return read_scheme(file, {**own, **settings, "quant_method": method})


def read_scheme(file: str, settings: Settings) -> Scheme:
    try:
        require_one_of("quant_method", method := str(settings.get("quant_method")).lower(), METHODS)
        return METHODS[method](settings)
    except (UnsupportedSettingError, msgspec.ValidationError) as error:
        raise StartupError(f"{file}: {error}") from error


def _named_method(settings: Settings) -> str | None:
    """ModelOpt's older configs name only an algorithm, and some have a server's name for it, such as `modelopt_fp4`."""
    name = str(settings.get("quant_method") or "").lower()
    return "modelopt" if name.startswith("modelopt_") or (not name and "quant_algo" in settings) else name or None
