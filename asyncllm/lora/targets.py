"""The modules of a model that an adapter may change."""

from typing import NamedTuple

import torch
from torch import Tensor

from asyncllm.checkpoints.safetensors import WeightSource
from asyncllm.models.decoder import HEADS, PREFIXES

HEAD = HEADS[0]

LoraPair = tuple[Tensor, Tensor]  # `[rank, inputs]`, and `[outputs, rank]` with the scale folded in
AdapterWeights = dict[str, LoraPair]  # by the module's short name


class Target(NamedTuple):
    inputs: int
    outputs: int
    stored_as: str  # the module whose weight it has in the checkpoint
    is_embedding: bool = False
    scale: float = 1  # that the model puts on this module's output


class Targets(NamedTuple):
    """All that reading an adapter needs to know. It holds none of the model's memory."""

    modules: dict[str, Target]  # by short name
    max_rank: int
    dtype: torch.dtype
    source: WeightSource


def short_name(module: str) -> str:
    """Without what the class around the decoder puts before it."""
    if module in HEADS:
        return HEAD
    return module.removeprefix(max((prefix for prefix in PREFIXES if module.startswith(prefix)), key=len))
