"""Reads `override_generation_config`: sampling defaults that take the place of the model's own."""

from collections.abc import Mapping
from typing import Any

from asyncllm.config.setting import json_object
from asyncllm.types.errors import StartupError, VLLMValidationError
from asyncllm.types.sampling_params import SamplingParams

_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "do_sample", "max_new_tokens", "skip_special_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def read_overrides(setting: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """The overrides under the names of `SamplingParams`' fields. None stands for "not the model's default"."""
    given = json_object(setting)
    if unknown := [key for key in given if key not in _KEYS]:
        raise StartupError(f"override_generation_config can't set {unknown[0]!r}, only {', '.join(_KEYS)}")
    overrides = {"max_tokens" if key == "max_new_tokens" else key: value for key, value in given.items()}
    if overrides.pop("do_sample", None) is False:
        overrides["temperature"] = 0.0
    try:
        SamplingParams(**{name: value for name, value in overrides.items() if value is not None})
    except VLLMValidationError as error:
        raise StartupError(f"override_generation_config: {error}") from None
    return overrides
