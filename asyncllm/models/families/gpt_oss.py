"""gpt-oss has attention sinks, a short window on every other layer, biases everywhere, and a clamped activation.

Its router takes a softmax over the chosen logits, which equals a softmax over all of them that is then normalized.
"""

from asyncllm.models.families.family import Family, Names
from asyncllm.models.families.mixture import MIXTURE_FIELDS, ExpertNames, Mixture

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}

GPT_OSS = Family(
    "gpt_oss",
    "GptOssModel",
    names=Names(sinks="self_attn.sinks"),
    options=("attention_bias", "layer_types"),
    fields=MIXTURE_FIELDS,
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5}
    | {"attention_bias": True, "sliding_window": 128, "rope_theta": 150000, "rope_parameters": _YARN}
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7}
    | {"torch_dtype": "bfloat16"},  # the published configs name no type, and this is the one that their floats have
    aliases={"moe_intermediate_size": "intermediate_size"},
    has_window=lambda config, layer: layer % 2 == 0,
    overflows_float16=True,
    mixture=Mixture(
        spellings=(ExpertNames(router="mlp.router"),),
        count_names=("num_experts", "num_local_experts"),
        implied={"norm_topk_prob": True},
        biases=True,
        gpt_oss_layout=True,
    ),
)
