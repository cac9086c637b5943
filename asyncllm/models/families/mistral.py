"""Mistral is Llama with a sliding window on every layer."""

from asyncllm.models.families.family import Family

MISTRAL = Family(
    "mistral",
    "MistralModel",
    other_types=("ministral",),
    options=("layer_types",),
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    has_window=lambda config, layer: True,
)
