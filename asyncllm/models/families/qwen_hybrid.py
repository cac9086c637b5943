"""Qwen3.5 and Qwen3-Next have three layers of Gated DeltaNet for each one of attention.

That attention is Qwen3's, with a sigmoid gate on its result and RoPE on a quarter of each head. Norms multiply by one
plus their weights. The models with experts have a shared one, which has a gate too. The modules under `mtp.` only draft
tokens, so they are not read.
"""

from dataclasses import replace
from functools import partial

from asyncllm.models.families.family import Family, Settings
from asyncllm.models.families.mixture import MIXTURE_FIELDS, ExpertNames, Mixture
from asyncllm.models.families.qwen import QWEN3
from asyncllm.models.recurrent_config import ATTENTION, DeltaNetConfig
from asyncllm.models.settings import CheckedSettings
from asyncllm.types.field_table import FieldTable


def _with_layer_types(config: Settings) -> Settings:
    if "layer_types" in config:
        return config
    layers, interval = map(CheckedSettings(config, {}).size, ("num_hidden_layers", "full_attention_interval"))
    kinds = ["linear_attention" if (layer + 1) % interval else ATTENTION for layer in range(layers)]
    return {**config, "layer_types": kinds}


# fmt: off
_DEFAULTS = {
    "max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16, "linear_key_head_dim": 128,
    "linear_num_value_heads": 32, "linear_value_head_dim": 128,
}
_WITH_EXPERTS = {
    **_DEFAULTS, "num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
}
_FIELDS = FieldTable(
    honoured={
        "full_attention_interval", "linear_conv_kernel_dim", "linear_num_key_heads", "linear_key_head_dim",
        "linear_num_value_heads", "linear_value_head_dim",
    },
    harmless={
        "video_token_id", "vision_start_token_id", "vision_end_token_id",  # requests may contain only text
        "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings",
        "mamba_ssm_dtype",  # our state is always float32
    },
    refused={
        "hidden_act": ("silu", "swish"),  # it also follows the convolution, whose kernel has only this one
        # `transformers` ignores these two and vLLM does not, so there is no telling what another value should compute.
        "output_gate_type": ("silu", "swish"),
        "attn_output_gate": (True,),
    },
)
# fmt: on
_MIXTURE = Mixture(
    spellings=(ExpertNames(shared="mlp.shared_expert", shared_gate="mlp.shared_expert_gate"),),
    count_names=("num_experts",),
)

QWEN3_5 = Family(
    "qwen3_5_text",
    "Qwen3_5TextModel",
    names=QWEN3.names,
    options=("attention_bias", "layer_types", "partial_rotary_factor"),
    fields=_FIELDS,
    defaults={**_DEFAULTS, "num_key_value_heads": 4},
    respell=_with_layer_types,
    attention=lambda settings, layer, usual: usual._replace(gate_in_queries=True),
    recurrent=partial(DeltaNetConfig.read, projections=("qkv", "z", "b", "a")),
    norm_offset=1,
    image_modules=("visual.",),
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    bare_architecture="Qwen3_5MoeTextModel",
    fields=_FIELDS | MIXTURE_FIELDS,
    defaults={**_WITH_EXPERTS, "num_experts": 256, "num_experts_per_tok": 8},
    aliases={"intermediate_size": "moe_intermediate_size"},  # no layer is dense, so its config has no other width
    mixture=replace(_MIXTURE, implied={"norm_topk_prob": True}),
)
QWEN3_NEXT = replace(
    QWEN3_5,
    model_type="qwen3_next",
    bare_architecture="Qwen3NextModel",
    fields=_FIELDS | MIXTURE_FIELDS,
    defaults={**_WITH_EXPERTS, "intermediate_size": 5632, "num_experts": 512, "num_experts_per_tok": 10}
    | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None},
    recurrent=partial(DeltaNetConfig.read, projections=("qkvz", "ba")),
    mixture=_MIXTURE,
    image_modules=(),
)
