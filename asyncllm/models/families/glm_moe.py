"""GLM-4.5 and its successors have DeepSeek's router, RoPE on half of each head, and maybe a QK norm.

The layer after the last one predicts further tokens, for speculation. It is never read.
"""

from asyncllm.models.attention_config import AttentionConfig
from asyncllm.models.families.family import Family, Names
from asyncllm.models.families.mixture import MIXTURE_FIELDS, SIGMOID_GROUPS
from asyncllm.models.settings import CheckedSettings
from asyncllm.types.field_table import FieldTable


def _attention(settings: CheckedSettings, layer: int, usual: AttentionConfig) -> AttentionConfig:
    return usual if settings.values.get("use_qk_norm") else usual._replace(query_key_norm=None)


GLM4_MOE = Family(
    "glm4_moe",
    "Glm4MoeModel",
    names=Names(query_key_norms=("self_attn.q_norm", "self_attn.k_norm")),
    options=("attention_bias", "partial_rotary_factor"),
    fields=MIXTURE_FIELDS | FieldTable(honoured={"use_qk_norm"}),
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
    | {"partial_rotary_factor": 0.5, "n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408}
    | {"n_shared_experts": 1, "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
    | {"first_k_dense_replace": 1},
    biases_attention_out=False,
    attention=_attention,
    mixture=SIGMOID_GROUPS,
)
