"""Llama 2 and 3, and the models that are saved in their format, such as SmolLM2."""

from asyncllm.models.families.family import Family

LLAMA = Family(
    "llama", "LlamaModel", options=("attention_bias", "mlp_bias"), defaults={"max_position_embeddings": 2048}
)
