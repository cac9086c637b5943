"""Which parts each layer of a model has, and what they add up to. All of it is known before a weight is read."""

from collections import Counter
from typing import NamedTuple

import torch

from asyncllm.kvcache.groups.layers import Cache, LayerCache
from asyncllm.kvcache.groups.layout import PoolLayout
from asyncllm.models.config import ModelConfig
from asyncllm.models.cost import ModelCost
from asyncllm.models.layers.attention import AttentionSpec
from asyncllm.models.layers.delta_net import DeltaNetSpec
from asyncllm.models.layers.ending import EndingSpec
from asyncllm.models.layers.experts import ExpertsSpec
from asyncllm.models.layers.experts_beside_mlp import ExpertsBesideMlpSpec
from asyncllm.models.layers.latent_attention import LatentAttentionSpec
from asyncllm.models.layers.layer_embeddings import LayerEmbeddingsSpec
from asyncllm.models.layers.mlp import MlpSpec
from asyncllm.models.layers.parts import FeedForwardSpec, MixerSpec
from asyncllm.models.layers.short_conv import ShortConvSpec
from asyncllm.models.recurrent_config import DeltaNetConfig
from asyncllm.models.shares import SplitDimension
from asyncllm.types.errors import StartupError


class LayerSpec(NamedTuple):
    mixer: MixerSpec
    feed_forward: FeedForwardSpec
    ending: FeedForwardSpec


class ModelSpec:
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.layers = [
            LayerSpec(_mixer(config, index), _feed_forward(config, index), EndingSpec(config, index))
            for index in range(config.layers)
        ]
        self.layer_embeddings = LayerEmbeddingsSpec(config) if config.layer_embedding_size else None
        self._parts = [part for layer in self.layers for part in (layer.mixer, layer.feed_forward, layer.ending)]
        self._head_elements = config.vocab_size * config.hidden_size

    @property
    def matrix_elements(self) -> int:
        """How many weights the layers, the embedding and the head hold. A tied embedding and head count once."""
        in_layers = sum(matrix.elements for part in self._parts for matrix in part.matrices)
        return in_layers + self.table_elements

    @property
    def table_elements(self) -> int:
        """The share of `matrix_elements` that the embeddings and the head hold."""
        per_layer = sum(matrix.elements for matrix in self.layer_embeddings.matrices) if self.layer_embeddings else 0
        return (1 if self.config.tied_embeddings else 2) * self._head_elements + per_layer

    @property
    def cost(self) -> ModelCost:
        costs, per_key = [part.cost for part in self._parts], Counter[int]()
        for cost in costs:
            if cost.per_key:
                per_key[cost.window or self.config.max_positions] += cost.per_key
        experts = self.config.experts
        return ModelCost(
            sum(cost.per_token for cost in costs),
            self._head_elements,
            tuple(per_key.items()),
            expert_weights=sum(cost.expert_weights for cost in costs),
            chosen_share=experts.top_k / experts.count if experts else 1,
        )

    @property
    def caches(self) -> list[Cache]:
        return [layer.mixer.cache for layer in self.layers]

    @property
    def rank_counts(self) -> list[int]:
        """The numbers of ranks that can share the model out."""
        dimensions = self._split_dimensions
        return [1, *(size for size in range(2, self.config.heads + 1) if all(one.allows(size) for one in dimensions))]

    def check_rank_count(self, size: int) -> None:
        if size > 1 and size not in (sizes := self.rank_counts):
            cause = next(one for one in self._split_dimensions if not one.allows(size))
            raise StartupError(
                f"tensor_parallel_size is {size}, which does not divide the model's {cause}: "
                f"use {' or '.join(map(str, sizes))}"
            )

    @property
    def _split_dimensions(self) -> list[SplitDimension]:
        of_parts = dict.fromkeys(one for part in self._parts for one in part.split_dimensions)
        return [*of_parts, SplitDimension.width("hidden size", self.config.hidden_size)]

    def kv_layout(
        self, block_size: int, dtype: torch.dtype, draft: "ModelSpec | None" = None, ranks: int = 1
    ) -> PoolLayout:
        draft_caches = draft.caches if draft else []
        # A draft model may be up to a block behind its target, so its windows must reach that much further back.
        for layer, cache in enumerate(draft_caches):
            if isinstance(cache, LayerCache) and cache.window:
                draft_caches[layer] = cache._replace(window=cache.window + block_size)
        return PoolLayout(self.caches, block_size, dtype, draft_caches, ranks)


def _mixer(config: ModelConfig, layer: int) -> MixerSpec:
    if (own := config.recurrent) and own.layers[layer]:
        return (
            DeltaNetSpec(config, own, layer) if isinstance(own, DeltaNetConfig) else ShortConvSpec(config, own, layer)
        )
    return LatentAttentionSpec(config, config.latent, layer) if config.latent else AttentionSpec(config, layer)


def _feed_forward(config: ModelConfig, layer: int) -> FeedForwardSpec:
    experts, mixture = config.experts, config.family.mixture
    if not (experts and mixture and experts.layers[layer]):
        return MlpSpec(config, layer)
    routed = ExpertsSpec(config, experts, mixture)
    return ExpertsBesideMlpSpec(MlpSpec(config, layer), routed) if mixture.beside_mlp else routed
