"""OLMo 2 has its norms after each branch instead of before, and a QK norm over all heads together.

OLMo 3 adds a sliding window to three layers of every four. Only the fourth has its RoPE scaled.
"""

from dataclasses import replace

from asyncllm.models.families.family import Family, Names
from asyncllm.models.rope import nest_by_layer_type

OLMO2 = Family(
    "olmo2",
    "Olmo2Model",
    names=Names(
        attention_norm=None,
        query_key_norms=("self_attn.q_norm", "self_attn.k_norm"),
        attention_out_norm="post_attention_layernorm",
        mlp_norm=None,
        mlp_out_norm="post_feedforward_layernorm",
    ),
    options=("attention_bias",),
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
    attention=lambda settings, layer, usual: usual._replace(query_key_norm="all heads"),
)
OLMO3 = replace(
    OLMO2,
    model_type="olmo3",
    bare_architecture="Olmo3Model",
    options=("attention_bias", "layer_types"),
    defaults={**OLMO2.defaults, "sliding_window": 4096, "rope_theta": 5e5},
    has_window=lambda config, layer: (layer + 1) % 4 != 0,
    ropes_by_layer_type=True,
    respell=nest_by_layer_type,
)
