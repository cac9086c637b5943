"""Reads the RoPE settings that all architectures spell alike."""

from typing import Any

from asyncllm.checkpoints.gguf.file import GgufFile
from asyncllm.checkpoints.gguf.metadata import MAX_SIZE, Keys
from asyncllm.types.errors import StartupError

ROPE_FACTORS = "rope_freqs.weight"  # each frequency is divided by its entry
_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"


def read_rope(file: GgufFile, keys: Keys, positions: int) -> tuple[dict[str, Any], set[str]]:
    """The settings as in config.json, and the tensors that they were read from."""
    kinds, tensors = ("none", "linear", "yarn", "longrope"), set()
    kind = keys.take("rope.scaling.type", "linear", f"one of {', '.join(kinds)}", lambda value: value in kinds)
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0)) or 1
    trained = keys.count("rope.scaling.original_context_length") or positions
    scaling: dict[str, Any] = {}
    if kind == "yarn":
        if trained * factor > MAX_SIZE:
            raise StartupError(f"{file.path}: its YaRN settings claim {trained * factor:.0f} positions")
        scaling = {"rope_type": "yarn", "factor": factor}
        scaling["beta_fast"] = keys.number("rope.scaling.yarn_beta_fast", 32)
        scaling["beta_slow"] = keys.number("rope.scaling.yarn_beta_slow", 1)
    elif kind == "linear" and factor != 1:
        scaling = {"rope_type": "linear", "factor": factor}
    elif file.tensors.keys() >= {_SHORT, _LONG}:
        scaling, tensors = _longrope(file, keys, _SHORT, _LONG), {_SHORT, _LONG}
    elif kind == "longrope":
        raise StartupError(f"{file.path}: LongRoPE needs the tensors {_SHORT} and {_LONG}")
    elif ROPE_FACTORS in file.tensors:  # Llama 3's scaling, which is LongRoPE with the same factors for all lengths
        scaling, tensors, trained = _longrope(file, keys, ROPE_FACTORS, ROPE_FACTORS), {ROPE_FACTORS}, positions
    theta = rope_base(keys, "rope.freq_base", 10000)
    return {"rope_theta": theta, "rope_scaling": scaling, "original_max_position_embeddings": trained}, tensors


def rope_base(keys: Keys, key: str, default: float) -> Any:
    return keys.take(key, default, "above 1", lambda value: type(value) in (int, float) and 1 < value < 1e38)


def _longrope(file: GgufFile, keys: Keys, short: str, long: str) -> dict[str, Any]:
    factors = {"short_factor": file.vector(short), "long_factor": file.vector(long)}
    return {"rope_type": "longrope", "attention_factor": keys.number("rope.scaling.attn_factor", 1), **factors}
