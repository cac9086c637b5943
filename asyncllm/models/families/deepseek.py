"""DeepSeek-V3 has latent attention, and experts behind its first few layers. GLM-4 MoE Lite has other defaults.

A checkpoint may hold one more layer than `num_hidden_layers`, for multi-token prediction. It only drafts tokens, so it
is not read.
"""

from dataclasses import replace

from asyncllm.models.families.family import Family
from asyncllm.models.families.mixture import MIXTURE_FIELDS, SIGMOID_GROUPS
from asyncllm.types.field_table import FieldTable

# fmt: off
DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepseekV3Model",
    latent_attention=True,
    mixture=SIGMOID_GROUPS,
    options=("attention_bias",),
    fields=MIXTURE_FIELDS | FieldTable(
        honoured={
            "q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "rope_interleave",
        },
        harmless={"qk_head_dim"},  # `transformers` saves this sum of two others
    ),
    defaults={
        "max_position_embeddings": 4096, "rope_interleave": True,
        "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
        "first_k_dense_replace": 3, "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
        "n_shared_experts": 1, "n_group": 8, "topk_group": 4, "norm_topk_prob": True, "routed_scaling_factor": 2.5,
    },
    fixed={"num_key_value_heads": 1},
    aliases={"head_dim": "qk_rope_head_dim"},  # the size of a head, as far as RoPE is concerned
    other_types=("kimi_k2",),
)
GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    model_type="glm4_moe_lite",
    bare_architecture="Glm4MoeLiteModel",
    defaults={
        **DEEPSEEK_V3.defaults,
        "max_position_embeddings": 202752, "rms_norm_eps": 1e-5,
        "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256,
        "mlp_layer_types": None, "first_k_dense_replace": 1, "n_routed_experts": 64, "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8,
    },
    other_types=(),
)
# fmt: on
