"""GLM-4 has four norms in each layer, QKV biases and a fused MLP. RoPE turns half of a head, in neighbouring pairs."""

from asyncllm.models.families.family import Family, Names

GLM4 = Family(
    "glm4",
    "Glm4Model",
    names=Names(
        attention_out_norm="post_self_attn_layernorm", up=("mlp.gate_up_proj",), mlp_out_norm="post_mlp_layernorm"
    ),
    options=("attention_bias", "partial_rotary_factor"),
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 2, "head_dim": 128, "attention_bias": True}
    | {"rms_norm_eps": 1.5625e-7, "partial_rotary_factor": 0.5},
    biases_attention_out=False,
    overflows_float16=True,
    attention=lambda settings, layer, usual: usual._replace(rope_pairs="neighbours"),
)
