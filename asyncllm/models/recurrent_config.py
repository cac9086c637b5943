"""The settings of a hybrid model's recurrent layers, which keep one state for each sequence in place of KV.

All fields are in the key of stored objects, in this order. Their mixers, in `layers/`, say what they compute.
"""

from typing import NamedTuple, Self

from asyncllm.models.settings import CheckedSettings
from asyncllm.ops.kernels import MAX_KEY_SIZE, MAX_TAPS
from asyncllm.types.errors import StartupError

ATTENTION = "full_attention"  # in `layer_types`
SORTED_QKVZ = ("qkv", "z", "ba")  # Qwen3-Next's `projections` in GGUF, whose converter sorts "qkvz" into two modules


class ShortConvConfig(NamedTuple):
    layers: tuple[bool, ...]  # whether each layer is of this kind
    taps: int
    bias: bool  # on the convolution and on both projections

    @classmethod
    def read(cls, settings: CheckedSettings) -> Self:
        taps = _taps(settings, "conv_L_cache")
        return cls(_recurrent_layers(settings, "conv"), taps, bool(settings.values.get("conv_bias")))


class DeltaNetConfig(NamedTuple):
    layers: tuple[bool, ...]
    taps: int
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    # How the checkpoint splits the input projection into modules. Each is `in_proj_` and then these letters, which say
    # what it gives. The outputs of "qkvz" and of "ba" are grouped by key head.
    projections: tuple[str, ...]

    @classmethod
    def read(cls, settings: CheckedSettings, projections: tuple[str, ...]) -> Self:
        own = cls(
            layers=_recurrent_layers(settings, "linear_attention"),
            taps=_taps(settings, "linear_conv_kernel_dim"),
            key_heads=settings.size("linear_num_key_heads"),
            key_size=_size_up_to(settings, "linear_key_head_dim", MAX_KEY_SIZE),
            value_heads=settings.size("linear_num_value_heads"),
            value_size=settings.size("linear_value_head_dim"),
            projections=projections,
        )
        if own.value_heads % own.key_heads:
            raise StartupError(
                f"config.json: linear_num_value_heads ({own.value_heads}) must be a multiple of "
                f"linear_num_key_heads ({own.key_heads})"
            )
        return own

    @property
    def widths(self) -> dict[str, int]:
        """Of each part of a projected row, in the order that the ops need."""
        keys, values = self.key_heads * self.key_size, self.value_heads * self.value_size
        return {"q": keys, "k": keys, "v": values, "z": values, "b": self.value_heads, "a": self.value_heads}

    def width(self, parts: str) -> int:
        return sum(self.widths[part] for part in parts)


RecurrentConfig = ShortConvConfig | DeltaNetConfig


def _recurrent_layers(settings: CheckedSettings, kind: str) -> tuple[bool, ...]:
    kinds, layers = settings.values.get("layer_types"), settings.size("num_hidden_layers")
    if not isinstance(kinds, list) or len(kinds) != layers or any(one not in (ATTENTION, kind) for one in kinds):
        raise StartupError(f"config.json: layer_types must be {ATTENTION} or {kind}, {layers} times")
    if ATTENTION not in kinds:
        raise StartupError(
            f"config.json: all {layers} layers are {kind}, but only models with at least one {ATTENTION} layer "
            "are supported (layer_types)"
        )
    return tuple(one == kind for one in kinds)


def _taps(settings: CheckedSettings, name: str) -> int:
    if (taps := _size_up_to(settings, name, MAX_TAPS)) == 1:
        raise StartupError(f"config.json: {name} must be at least 2, since a convolution of one token has no state")
    return taps


def _size_up_to(settings: CheckedSettings, name: str, most: int) -> int:
    if (size := settings.size(name)) > most:
        raise StartupError(f"config.json: {name} is {size}, but the kernels support at most {most}")
    return size
