"""Granite is Llama with a multiplier each on the embedding, the attention scores, the branches and the logits."""

from asyncllm.models.families.family import Family

GRANITE = Family(
    "granite",
    "GraniteModel",
    options=("attention_bias", "mlp_bias", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
    defaults={"max_position_embeddings": 2048},
    attention=lambda settings, layer, usual: usual._replace(scale=settings.number("attention_multiplier", 1)),
)
