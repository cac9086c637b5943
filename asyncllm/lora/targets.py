"""The modules of a model that an adapter may change."""

from typing import NamedTuple

import torch
from torch import Tensor

from asyncllm.checkpoints.source import WeightSource
from asyncllm.models.decoder import HEADS, PREFIXES

HEAD = HEADS[0]
GATE, UP, DOWN = "gate_proj", "up_proj", "down_proj"  # an expert's projections
# `transformers` renames these parts of a checkpoint's names as it loads it, and an adapter may have either form.
_RENAMED = {"block_sparse_moe": "mlp", "shared_expert": "shared_experts", "w1": GATE, "w3": UP, "w2": DOWN}

LoraPair = tuple[Tensor, Tensor]  # A is [rank, inputs]. B is [outputs, rank], and is already multiplied by the scale.


class AdapterWeights(NamedTuple):
    """Both are keyed by each module's `short_name`."""

    # A projection of a layer's experts is one module, such as "layers.1.mlp.experts.up_proj". Its A and B have one more
    # dimension in front, with an entry for each expert.
    pairs: dict[str, LoraPair]
    tables: dict[str, Tensor]  # an embedding or a head that replaces the model's, as [vocabulary, hidden size]


class Target(NamedTuple):
    inputs: int
    outputs: int
    stored_as: str  # the module that has its weight in the checkpoint; for a tied head, that is the embedding
    is_embedding: bool = False
    scale: float = 1  # what the model multiplies this module's output by, as Gemma does its embedding


class ExpertsTarget(NamedTuple):
    """A layer's routed experts."""

    experts: int
    projections: dict[str, Target]  # GATE, UP and DOWN of any one of them
    # `transformers` stacks them as [experts, inputs, outputs], and the gate's outputs alternate with the others.
    gpt_oss_layout: bool


class Targets(NamedTuple):
    """What reading an adapter needs to know about the model. It has no tensors, so it doesn't keep a model alive."""

    modules: dict[str, Target]  # keyed by `short_name`
    experts: dict[str, ExpertsTarget]  # likewise
    without_slots: set[str]  # those of both that `lora_target_modules` leaves out
    max_rank: int
    dtype: torch.dtype
    source: WeightSource
    embedding: str  # the embedding's short name
    unused_modules: tuple[str, ...]  # how the short names of the modules that text never passes through start
    transposed: bool  # the layers' matrices are stored as [inputs, outputs]
    on_cpu: bool

    @property
    def table_shape(self) -> tuple[int, int]:
        return self.modules[HEAD].outputs, self.modules[HEAD].inputs


def short_name(module: str) -> str:
    """A module's name without a prefix such as "model.", which depends on the class that saved the weights."""
    if module in HEADS:
        return HEAD
    name = module.removeprefix(max((prefix for prefix in PREFIXES if module.startswith(prefix)), key=len))
    return ".".join(_RENAMED.get(part, part) for part in name.split("."))
