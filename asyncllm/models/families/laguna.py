"""Laguna gates its attention's result, and its layers differ in their query heads. Its router has sigmoid scores."""

from asyncllm.models.attention_config import AttentionConfig
from asyncllm.models.families.family import Family, Names, Settings
from asyncllm.models.families.mixture import MIXTURE_FIELDS, SIGMOID, ExpertNames, Mixture
from asyncllm.models.settings import CheckedSettings
from asyncllm.types.errors import StartupError
from asyncllm.types.field_table import FieldTable

_HEADS = "num_attention_heads_per_layer"
_ROPES = {
    "full_attention": {"rope_theta": 500000, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_theta": 10000, "partial_rotary_factor": 1},
}
_FIELDS = FieldTable(
    honoured={"gating", _HEADS, "moe_routed_scaling_factor"},
    # `transformers` ignores these, but other code that runs Laguna does not.
    refused={
        "swa_attention_sink_enabled": (False,),
        "swa_rope_parameters": (),
        "moe_router_use_sigmoid": (True,),
        "moe_router_score_func": ("sigmoid",),
    },
)


def _without_copied_rope(config: Settings) -> Settings:
    """Laguna's own code saves the RoPE of the layers with a window a second time, as `swa_rope_parameters`."""
    ropes, copy = config["rope_parameters"], config.get("swa_rope_parameters")
    original = ropes.get("sliding_attention") if isinstance(ropes, dict) else None
    inherited = {"partial_rotary_factor": config.get("partial_rotary_factor")}  # that code adds it to the copy
    if isinstance(copy, dict) and isinstance(original, dict) and inherited | copy == inherited | original:
        return {name: value for name, value in config.items() if name != "swa_rope_parameters"}
    return config


def _attention(settings: CheckedSettings, layer: int, usual: AttentionConfig) -> AttentionConfig:
    kind = "sliding_attention" if usual.window else "full_attention"
    if not (settings.values["rope_parameters"] or {}).get(kind):
        raise StartupError(f"config.json: rope_parameters has no settings for {kind}, which layer {layer} has")
    heads = settings.for_layer(_HEADS, layer).size(_HEADS) if _HEADS in settings.values else usual.heads
    by_head = settings.choice("gating", (True, "per-head", False, "per-element")) in (True, "per-head")
    return usual._replace(heads=heads, gate="head" if by_head else "element")


LAGUNA = Family(
    "laguna",
    "LagunaModel",
    names=Names(query_key_norms=("self_attn.q_norm", "self_attn.k_norm")),
    options=("attention_bias", "layer_types", "partial_rotary_factor"),
    fields=MIXTURE_FIELDS | _FIELDS,
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 128, "sliding_window": 512}
    | {"rope_parameters": _ROPES, "gating": True, "mlp_layer_types": None}
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512, "moe_routed_scaling_factor": 1, "moe_router_logit_softcapping": 0},
    aliases={"routed_scaling_factor": "moe_routed_scaling_factor"},
    respell=_without_copied_rope,
    has_window=lambda config, layer: False,
    ropes_by_layer_type=True,
    attention=_attention,
    mixture=Mixture(
        spellings=tuple(
            ExpertNames(choice_bias=f"mlp.{owner}.e_score_correction_bias", shared=f"mlp.{shared}")
            for owner in ("gate", "experts")
            for shared in ("shared_experts", "shared_expert")
        ),
        count_names=("num_experts",),
        implied={**SIGMOID, "norm_topk_prob": True, "first_k_dense_replace": 1},
    ),
)
