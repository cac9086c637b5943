"""Gemma 2 has four norms in each layer, soft caps, and a sliding window on every other layer.

Gemma 3 normalizes the queries and keys instead of capping their scores. Five of every six layers have a window, and
those layers have a RoPE base of their own.
"""

from dataclasses import replace

from asyncllm.models.families.family import Family, Names
from asyncllm.models.rope import nest_by_layer_type

_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_OPTIONS = ("attention_bias", "layer_types", "query_pre_attn_scalar", "final_logit_softcapping")

GEMMA2 = Family(
    "gemma2",
    "Gemma2Model",
    names=Names(
        attention_out_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_out_norm="post_feedforward_layernorm",
    ),
    options=(*_OPTIONS, "attn_logit_softcapping"),
    defaults=_DEFAULTS | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    aliases={"hidden_act": "hidden_activation"},
    has_window=lambda config, layer: layer % 2 == 0,
    norm_offset=1,
    scales_embedding=True,
    overflows_float16=True,
)
GEMMA3 = replace(
    GEMMA2,
    model_type="gemma3_text",
    bare_architecture="Gemma3TextModel",
    image_modules=("vision_tower.", "multi_modal_projector."),
    options=(*_OPTIONS, "rope_local_base_freq"),
    ropes_by_layer_type=True,
    respell=nest_by_layer_type,
    names=GEMMA2.names._replace(query_key_norms=("self_attn.q_norm", "self_attn.k_norm")),
    defaults=_DEFAULTS
    | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    has_window=lambda config, layer: (layer + 1) % config.get("sliding_window_pattern", 6) != 0,
)
