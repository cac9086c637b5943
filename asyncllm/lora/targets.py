"""The modules of a model that an adapter may change."""

from typing import NamedTuple

import torch
from torch import Tensor

from asyncllm.checkpoints.source import WeightSource
from asyncllm.models.decoder import HEADS, PREFIXES

HEAD = HEADS[0]

LoraPair = tuple[Tensor, Tensor]  # A is [rank, inputs]. B is [outputs, rank], and is already multiplied by the scale.


class AdapterWeights(NamedTuple):
    """Both are keyed by each module's `short_name`."""

    pairs: dict[str, LoraPair]
    tables: dict[str, Tensor]  # an embedding or a head that replaces the model's, as [vocabulary, hidden size]


class Target(NamedTuple):
    inputs: int
    outputs: int
    stored_as: str  # the module that has its weight in the checkpoint; for a tied head, that is the embedding
    is_embedding: bool = False
    scale: float = 1  # what the model multiplies this module's output by, as Gemma does its embedding


class Targets(NamedTuple):
    """What reading an adapter needs to know about the model. It has no tensors, so it doesn't keep a model alive."""

    modules: dict[str, Target]  # keyed by `short_name`
    max_rank: int
    dtype: torch.dtype
    source: WeightSource
    embedding: str  # the embedding's short name
    image_modules: tuple[str, ...]  # how the short names of the modules that text never passes through start
    takes_tables: bool

    @property
    def table_shape(self) -> tuple[int, int]:
        return self.modules[HEAD].outputs, self.modules[HEAD].inputs


def short_name(module: str) -> str:
    """A module's name without a prefix such as "model.", which depends on the class that saved the weights."""
    if module in HEADS:
        return HEAD
    return module.removeprefix(max((prefix for prefix in PREFIXES if module.startswith(prefix)), key=len))
