"""Mixtral is Mistral with experts in place of the MLP. Its checkpoints have their own names for them."""

from asyncllm.models.families.family import Family
from asyncllm.models.families.mixture import MIXTURE_FIELDS, ExpertNames, Mixture

_MOVED = ExpertNames(router="block_sparse_moe.gate", experts="block_sparse_moe.experts")

MIXTRAL = Family(
    "mixtral",
    "MixtralModel",
    fields=MIXTURE_FIELDS,
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    aliases={"moe_intermediate_size": "intermediate_size"},
    has_window=lambda config, layer: True,
    mixture=Mixture(
        spellings=(ExpertNames(), _MOVED._replace(up=("w1", "w3"), down="w2"), _MOVED),
        count_names=("num_experts", "num_local_experts"),
        implied={"norm_topk_prob": True},
    ),
)
