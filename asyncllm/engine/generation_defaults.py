"""Chooses the sampling defaults, from a generation_config.json and `override_generation_config`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from asyncllm.models.config import ModelConfig
from asyncllm.types.errors import StartupError, VLLMValidationError
from asyncllm.types.sampling_params import MAX_COUNT, SamplingParams


class GenerationDefaults(NamedTuple):
    params: dict[str, Any]  # keyed by the names of SamplingParams' fields
    max_new_tokens: int  # no request gets more, whatever it asks for
    suppressed_tokens: tuple[int, ...]  # no request samples these


def choose_defaults(config: ModelConfig, source: str, overrides: Mapping[str, Any]) -> GenerationDefaults:
    """`source` is the setting `generation_config`.

    The file is checked at start, or every request would be refused for a field that its caller never sent.
    """
    stored = {} if source == "vllm" else config.generation_defaults
    params = {name: value for name, value in {**stored, **overrides}.items() if value is not None}
    try:
        SamplingParams(**params)
    except VLLMValidationError as error:
        advice = "Pass --generation-config vllm to ignore it"
        raise StartupError(f"{config.generation_source}: {error}. {advice}") from error
    if source != "vllm" and config.generation_refusal:
        raise StartupError(f"{config.generation_refusal}. Pass --generation-config vllm to ignore the model's defaults")
    # As in vLLM, a length that the operator has set is a limit. The model's own is only a default.
    chosen = overrides if source == "auto" else params
    suppressed = () if source == "vllm" else _suppressed_tokens(config)
    return GenerationDefaults(params, chosen.get("max_tokens") or MAX_COUNT, suppressed)


def _suppressed_tokens(config: ModelConfig) -> tuple[int, ...]:
    """Multimodal models list the tokens that stand for images and sound. Ids past the vocabulary can't be sampled."""
    tokens = config.suppress_tokens or []
    if not (isinstance(tokens, list) and all(type(token) is int for token in tokens)):
        raise StartupError(f"{config.generation_source}: suppress_tokens must be token ids, got {tokens!r:.80}")
    return tuple(token for token in tokens if 0 <= token < config.vocab_size)
