"""LFM2 has short convolutions in most of its layers, and attention with a QK norm in the others.

LFM2-MoE has experts behind its first few layers, with a sigmoid router.
"""

import math
from dataclasses import replace

from asyncllm.models.families.family import Family, Names, Settings
from asyncllm.models.families.mixture import MIXTURE_FIELDS, SIGMOID, ExpertNames, Mixture
from asyncllm.models.recurrent_config import ATTENTION, ShortConvConfig
from asyncllm.models.settings import CheckedSettings
from asyncllm.types.errors import StartupError
from asyncllm.types.field_table import FieldTable


def _mlp_width(settings: CheckedSettings) -> int:
    width = settings.size("block_ff_dim" if "block_ff_dim" in settings.values else "intermediate_size")
    if not settings.values.get("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if (multiplier := settings.optional_number("block_ffn_dim_multiplier")) is None:
        return width
    if not math.isfinite(multiplier * width):
        raise StartupError(f"config.json: block_ffn_dim_multiplier = {multiplier} is too large")
    step = settings.size("block_multiple_of")
    return -(-int(multiplier * width) // step) * step


def _layer_types(settings: CheckedSettings) -> list[str]:
    """The first models list the layers that have attention instead."""
    layers = range(settings.size("num_hidden_layers"))
    if not isinstance(listed := settings.values.get("full_attn_idxs", [*layers]), list):
        raise StartupError(f"config.json: full_attn_idxs must be a list of layers, not {listed!r:.80}")
    return [ATTENTION if layer in listed else "conv" for layer in layers]


def _in_usual_terms(config: Settings) -> Settings:
    settings = CheckedSettings(config, {})
    kinds = config["layer_types"] if "layer_types" in config else _layer_types(settings)
    return {**config, "layer_types": kinds, "intermediate_size": _mlp_width(settings)}


_DEFAULTS = {"vocab_size": 65536, "max_position_embeddings": 128000, "num_key_value_heads": 8, "norm_eps": 1e-5}
_DEFAULTS |= {"rope_theta": 1e6, "tie_word_embeddings": True, "conv_L_cache": 3}
_FIELDS = FieldTable(
    honoured={"norm_eps", "tie_embedding", "conv_L_cache", "conv_bias"},
    # `transformers` ignores these, and always computes what the listed values say.
    refused={"hidden_act": ("silu", "swish"), "block_use_swiglu": (True,), "use_pos_enc": (True,)},
)
_WIDTH_FIELDS = {"block_ff_dim", "block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of"}
_IN_MEMORY = ExpertNames(
    router="feed_forward.gate", choice_bias="feed_forward.expert_bias", experts="feed_forward.experts"
)

LFM2 = Family(
    "lfm2",
    "Lfm2Model",
    names=Names(
        final_norm="embedding_norm",
        attention_norm="operator_norm",
        query_key_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
        attention_out="self_attn.out_proj",
        mlp_norm="ffn_norm",
        up=("feed_forward.w1", "feed_forward.w3"),
        down="feed_forward.w2",
    ),
    options=("layer_types",),
    fields=_FIELDS | FieldTable(honoured={"full_attn_idxs", *_WIDTH_FIELDS}),
    defaults=_DEFAULTS
    | {"intermediate_size": 12288, "block_auto_adjust_ff_dim": True}
    | {"block_ffn_dim_multiplier": 1, "block_multiple_of": 256},
    aliases={"rms_norm_eps": "norm_eps", "tie_word_embeddings": "tie_embedding"},
    respell=_in_usual_terms,
    recurrent=ShortConvConfig.read,
)
LFM2_MOE = replace(
    LFM2,
    model_type="lfm2_moe",
    bare_architecture="Lfm2MoeModel",
    fields=_FIELDS | MIXTURE_FIELDS | FieldTable(honoured={"num_dense_layers", "use_expert_bias"}),
    defaults=_DEFAULTS
    | {"intermediate_size": 7168, "num_dense_layers": 2, "num_experts": 32, "num_experts_per_tok": 4}
    | {"moe_intermediate_size": 1792, "use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1},
    aliases={**LFM2.aliases, "first_k_dense_replace": "num_dense_layers"},
    respell=lambda config: config,
    mixture=Mixture(
        spellings=(_IN_MEMORY, _IN_MEMORY._replace(up=("w1", "w3"), down="w2")),
        count_names=("num_experts",),
        implied=SIGMOID,
        epsilon=1e-6,
    ),
)
