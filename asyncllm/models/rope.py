"""Rotary position embeddings (RoPE): reads their settings in every spelling, and makes the cos and sin table."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from asyncllm.models.fields import ROPE_FIELDS
from asyncllm.types.errors import StartupError

Rope = Mapping[str, Any]  # settings as `_normalize` returns them; empty for a model without RoPE
Frequencies = npt.NDArray[np.float64]

_TRAINED = "original_max_position_embeddings"  # the context length that the model was trained on
_SLAB_ROWS = 1024  # a table is made this many rows at a time, since a whole one in float64 may take gigabytes


def read_ropes(config: Mapping[str, Any], head_size: int, by_layer_type: bool = False) -> tuple[Rope, Rope]:
    """The settings for the layers without a sliding window, and for those with one."""
    scaling, parameters = (config.get(name) or {} for name in ("rope_scaling", "rope_parameters"))
    if not (isinstance(scaling, dict) and isinstance(parameters, dict)):
        raise StartupError("config.json: rope_scaling and rope_parameters must be objects")
    if not by_layer_type:
        rope = _normalize({"rope_theta": parameters.get("rope_theta")} | (scaling or parameters), config, head_size)
        return rope, rope
    full, sliding = (parameters.get(f"{kind}_attention") or {} for kind in ("full", "sliding"))
    if not (isinstance(full, dict) and isinstance(sliding, dict)) or (parameters and not (full or sliding)):
        raise StartupError("config.json: rope_parameters must hold objects for full_attention and sliding_attention")
    local = {"rope_theta": config.get("rope_local_base_freq")} | sliding
    return _normalize(full | scaling, config, head_size), _normalize(local, config, head_size)


def nest_by_layer_type(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Some versions of `transformers` saved one flat `rope_parameters` even for families that have two RoPEs.

    It holds what was once `rope_scaling` and `rope_theta`, so only the layers without a window are scaled.
    """
    flat = config.get("rope_parameters")
    if not flat or not isinstance(flat, dict) or flat.keys() & {"full_attention", "sliding_attention"}:
        return config
    theta = flat.get("rope_theta") or config.get("rope_theta")
    return {**config, "rope_theta": theta, "rope_parameters": {"full_attention": flat}}


def _normalize(nested: Rope, config: Mapping[str, Any], head_size: int) -> Rope:
    """Check one set of RoPE settings, and bring it into the form that the rest of this file uses.

    That form has `rope_type`, `rope_theta`, the `width` of a head that is rotated, and the type's own settings.
    """
    if refusal := ROPE_FIELDS.refusal("config.json's RoPE settings", nested):
        raise StartupError(refusal)
    rope = {name: value for name, value in nested.items() if value is not None}
    kind = rope.pop("rope_type", rope.pop("type", None))
    if kind is None and "factor" in rope:
        raise StartupError(f"config.json: the RoPE settings {rope!r} have a factor but name no kind")
    # Early Phi-3 checkpoints call LongRoPE "su" or "yarn".
    kind = "longrope" if kind in ("su", "yarn") and "long_factor" in rope else kind or "default"
    if kind not in list(_SCALINGS):
        raise StartupError(f"RoPE kind {kind!r} is not supported; these are: {', '.join(_SCALINGS)}")
    try:
        share = rope.pop("partial_rotary_factor", config.get("partial_rotary_factor", 1))
        rope = {
            "rope_theta": config.get("rope_theta", 10000),
            **rope,
            "rope_type": kind,
            "width": int(head_size * share),
        }
        if kind == "proportional":
            rope |= {"width": head_size, "turning_pairs": rope["width"] // 2}
        if rope["width"] % 2 or not 0 < rope["width"] <= head_size:
            raise ValueError(f"it would rotate {rope['width']} of a head's {head_size} elements")
        if kind in ("llama3", "yarn", "longrope"):
            positions = config["max_position_embeddings"]
            rope[_TRAINED] = config.get(_TRAINED, rope.get(_TRAINED, positions))
            rope.setdefault("factor", positions / rope[_TRAINED])
        for name, value in rope.items():
            if isinstance(value, float) and not math.isfinite(value):
                raise ValueError(f"{name} is {value}")
        for context in (1, 2**31):  # making one row of the table finds any setting that is missing or bad
            with np.errstate(divide="raise", invalid="raise"):
                rope_table(for_context(rope, context), positions=1)
    except KeyError as error:
        raise StartupError(f"config.json: {kind} RoPE needs {error}") from error
    except (TypeError, ValueError, ArithmeticError) as error:
        raise StartupError(f"config.json: the {kind} RoPE settings are not valid: {error}") from error
    return {name: float(value) if type(value) is int else value for name, value in rope.items()}


def short_context(rope: Rope) -> int | None:
    """The longest context that uses LongRoPE's short factors, or None for any other type of RoPE."""
    return int(rope[_TRAINED]) if rope.get("rope_type") == "longrope" else None


def for_context(rope: Rope, context: int) -> Rope:
    """Choose between LongRoPE's factors for short texts and for long ones.

    Switching as a text grows would invalidate its KV, so the engine's context length decides once for all texts.
    """
    if rope.get("rope_type") != "longrope":
        return rope
    chosen = rope["long_factor" if context > rope[_TRAINED] else "short_factor"]
    return {**rope, "long_factor": None, "short_factor": None, "factors": chosen}


def rope_table(rope: Rope, positions: int) -> npt.NDArray[np.float32]:
    """Row p holds position p's cosines, then its sines. A model without RoPE has empty rows."""
    if not rope:
        return np.empty((positions, 0), np.float32)
    plain = float(rope["rope_theta"]) ** -(np.arange(0, rope["width"], 2) / rope["width"])
    frequencies, gain = _SCALINGS[rope["rope_type"]](rope, plain)
    # The angles are float32, as they were in training. Their cosines and sines are computed in float64, so that they
    # round to the same float32 bits on any machine.
    table = np.empty((positions, 2 * len(frequencies)), np.float32)
    for first in range(0, positions, _SLAB_ROWS):
        rows = np.arange(first, min(first + _SLAB_ROWS, positions), dtype=np.float32)
        angles = np.outer(rows, frequencies.astype(np.float32)).astype(np.float64)
        table[first : first + _SLAB_ROWS] = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * gain
    return table


def _interpolate(rope: Rope, plain: Frequencies, interpolated_share: Frequencies) -> Frequencies:
    """Blend each frequency between its plain value, at a share of 0, and that divided by `factor`, at 1."""
    share: Frequencies = interpolated_share.clip(0, 1)
    return plain * (1 - share) + plain / float(rope["factor"]) * share


def _llama3(rope: Rope, plain: Frequencies) -> tuple[Frequencies, float]:
    turns = plain * rope[_TRAINED] / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return _interpolate(rope, plain, (high - turns) / max(high - low, 1e-9)), 1


def _yarn(rope: Rope, plain: Frequencies) -> tuple[Frequencies, float]:
    def pair_index(turns: float) -> float:
        """Which pair of a head's elements rotates `turns` times over the trained length."""
        return len(plain) * math.log(rope[_TRAINED] / (turns * math.tau), rope["rope_theta"])

    first, last = pair_index(rope.get("beta_fast", 32)), pair_index(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    frequencies = _interpolate(rope, plain, (np.arange(len(plain), dtype=np.float64) - first) / (last - first or 1e-3))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = yarn_gain(rope, rope["mscale"]) / yarn_gain(rope, rope["mscale_all_dim"])
        return frequencies, rope.get("attention_factor", gain)
    return frequencies, rope.get("attention_factor", yarn_gain(rope, 1))


def yarn_gain(rope: Rope, strength: float) -> float:
    """What YaRN multiplies a query and a key by, since attention spreads thinner over a longer context."""
    return 1 + 0.1 * strength * math.log(max(rope["factor"], 1))


def _longrope(rope: Rope, plain: Frequencies) -> tuple[Frequencies, float]:
    gain = math.sqrt(1 + math.log(max(rope["factor"], 1), rope[_TRAINED]))
    return plain / np.array(rope["factors"], np.float64).reshape(plain.shape), rope.get("attention_factor", gain)


def _proportional(rope: Rope, plain: Frequencies) -> tuple[Frequencies, float]:
    """The frequencies are those of the whole head, but only the first pairs turn."""
    return np.where(np.arange(len(plain)) < rope["turning_pairs"], plain, 0) / float(rope.get("factor", 1)), 1


# For each type of RoPE, a function that gives the scaled frequencies, and a factor to multiply the whole table by.
_SCALINGS: dict[str, Callable[[Rope, Frequencies], tuple[Frequencies, float]]] = {
    "default": lambda rope, plain: (plain, 1),
    "linear": lambda rope, plain: (plain / float(rope["factor"]), 1),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
