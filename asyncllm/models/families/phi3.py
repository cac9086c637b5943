"""Phi-3 and Phi-4 store their projections fused, and may apply RoPE to only a part of each head."""

from asyncllm.models.families.family import Family, Names

PHI3 = Family(
    "phi3",
    "Phi3Model",
    names=Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",)),
    options=("partial_rotary_factor",),
    defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    has_window=lambda config, layer: True,
)
