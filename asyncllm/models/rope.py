"""Rotary position embeddings: each spelling of their config, and the table of cosines and sines."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from asyncllm.errors import StartupError

Rope = Mapping[str, Any]
Frequencies = npt.NDArray[np.float64]


def read_rope(config: Mapping[str, Any]) -> Rope:
    """One form for all spellings: `rope_type`, `rope_theta` and the kind's own settings."""
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(nested, dict):
        raise StartupError(f"config.json: the RoPE settings must be an object, not {nested!r}")
    if "factor" in nested and not (nested.get("type") or nested.get("rope_type")):
        raise StartupError(f"config.json: the RoPE settings {nested!r} have a factor but name no kind")
    rope = {
        "rope_type": nested.get("type", "default"),
        "rope_theta": config.get("rope_theta") or (config.get("rope_parameters") or {}).get("rope_theta", 10000),
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
    } | {name: value for name, value in nested.items() if value is not None and name != "type"}
    if rope["rope_type"] not in list(_SCALINGS):
        raise StartupError(f"RoPE kind {rope['rope_type']!r} is not supported; these are: {', '.join(_SCALINGS)}")
    if rope["rope_type"] in ("llama3", "yarn"):
        rope.setdefault("original_max_position_embeddings", config.get("max_position_embeddings"))
    if rope.pop("partial_rotary_factor") != 1:
        raise StartupError("partial_rotary_factor is not supported: RoPE must cover the whole head")
    try:
        rope_table(rope, head_size=2, positions=1)
    except KeyError as error:
        raise StartupError(f"config.json: {rope['rope_type']} RoPE needs {error}") from error
    except (TypeError, ValueError, ArithmeticError) as error:
        raise StartupError(f"config.json: the RoPE settings {nested!r} are not valid: {error}") from error
    return {name: float(value) if type(value) is int else value for name, value in rope.items()}


def rope_table(rope: Rope, head_size: int, positions: int) -> npt.NDArray[np.float32]:
    """Row p holds position p's cosines, then its sines."""
    plain = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    frequencies, gain = _SCALINGS[rope["rope_type"]](rope, plain)
    # Models are trained on float32 angles. Their float64 cosines round to the same bits on any machine.
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32)).astype(np.float64)
    return np.asarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * gain, np.float32)


def _blend(rope: Rope, plain: Frequencies, slowed_share: Frequencies) -> Frequencies:
    share: Frequencies = slowed_share.clip(0, 1)
    return plain * (1 - share) + plain / float(rope["factor"]) * share


def _llama3(rope: Rope, plain: Frequencies) -> tuple[Frequencies, float]:
    turns = plain * rope["original_max_position_embeddings"] / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return _blend(rope, plain, (high - turns) / max(high - low, 1e-9)), 1


def _yarn(rope: Rope, plain: Frequencies) -> tuple[Frequencies, float]:
    def pair_that_makes(turns: float) -> float:
        return len(plain) * math.log(rope["original_max_position_embeddings"] / (turns * math.tau), rope["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(rope["factor"], 1))

    first, last = pair_that_makes(rope.get("beta_fast", 32)), pair_that_makes(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    frequencies = _blend(rope, plain, (np.arange(len(plain), dtype=np.float64) - first) / (last - first or 1e-3))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return frequencies, rope.get("attention_factor", gain(rope["mscale"]) / gain(rope["mscale_all_dim"]))
    return frequencies, rope.get("attention_factor", gain(1))


# Each gives the frequencies, and a gain on the table.
_SCALINGS: dict[str, Callable[[Rope, Frequencies], tuple[Frequencies, float]]] = {
    "default": lambda rope, plain: (plain, 1),
    "linear": lambda rope, plain: (plain / float(rope["factor"]), 1),
    "llama3": _llama3,
    "yarn": _yarn,
}
