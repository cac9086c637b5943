"""RMSNorm and LayerNorm, which are one op."""

from typing import NamedTuple

from torch import Tensor

from asyncllm.models.config import ModelConfig
from asyncllm.models.loader import Loader


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None  # only a LayerNorm has one
    eps: float


def load_norm(config: ModelConfig, loader: Loader, module: str, size: int | None = None) -> Norm:
    size = size or config.hidden_size
    weight = loader.vector(f"{module}.weight", size) + config.family.norm_offset
    return Norm(weight, loader.vector(f"{module}.bias", size) if config.family.layer_norm else None, config.norm_eps)


def load_optional_norm(config: ModelConfig, loader: Loader, prefix: str, name: str | None) -> Norm | None:
    return load_norm(config, loader, prefix + name) if name else None
