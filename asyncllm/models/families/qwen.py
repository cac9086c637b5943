"""Qwen2 adds biases to Llama's queries, keys and values. Qwen3 drops them, and normalizes the queries and keys."""

from dataclasses import replace

from asyncllm.models.families.family import Family, Names

QWEN2 = Family(
    "qwen2",
    "Qwen2Model",
    options=("layer_types",),
    defaults={"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28},
    fixed={"qkv_bias": True},
    has_window=lambda config, layer: bool(config.get("use_sliding_window")) and layer >= config["max_window_layers"],
)
QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    bare_architecture="Qwen3Model",
    options=("attention_bias", "layer_types"),
    names=Names(query_key_norms=("self_attn.q_norm", "self_attn.k_norm")),
    defaults={**QWEN2.defaults, "head_dim": 128},
    fixed={},
)
