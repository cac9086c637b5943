"""Qwen3-MoE is Qwen3 with experts in place of the MLP, in all layers but those that its config leaves dense."""

from dataclasses import replace

from asyncllm.models.families.mixture import MIXTURE_FIELDS, Mixture
from asyncllm.models.families.qwen import QWEN3

QWEN3_MOE = replace(
    QWEN3,
    model_type="qwen3_moe",
    bare_architecture="Qwen3MoeModel",
    options=("attention_bias",),
    fields=MIXTURE_FIELDS,
    defaults={"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False}
    | {"decoder_sparse_step": 1, "mlp_only_layers": None},
    has_window=lambda config, layer: bool(config.get("use_sliding_window")),
    mixture=Mixture(),
)
