"""Gemma 4 has Gemma 3's four norms and windows, but its norms multiply by their plain weights, and scores are unscaled.

Its values are normed too. Layers without a window have larger heads, and may take their values from the keys'
projection. The last layers may read an earlier layer's KV. `layers/ending.py` has what follows each layer's MLP.
"""

from dataclasses import replace

from asyncllm.models.attention_config import AttentionConfig
from asyncllm.models.families.family import Family, Settings
from asyncllm.models.families.gemma import GEMMA3
from asyncllm.models.families.mixture import MIXTURE_FIELDS, ExpertNames, Mixture
from asyncllm.models.rope import read_ropes
from asyncllm.models.settings import CheckedSettings
from asyncllm.types.errors import StartupError
from asyncllm.types.field_table import FieldTable

_FULL, _SLIDING = "full_attention", "sliding_attention"
_MAY_DIFFER_BY_LAYER = {"head_dim", "num_key_value_heads"}


def _with_layer_types(config: Settings) -> Settings:
    """`transformers` gives the last layer no window, whatever the list says."""
    settings = CheckedSettings(config, {})
    layers, window = settings.size("num_hidden_layers"), settings.size("sliding_window")
    kinds = config.get("layer_types", [_SLIDING if (layer + 1) % 6 else _FULL for layer in range(layers)])
    kinds = [*kinds[:-1], _FULL] if isinstance(kinds, list) else kinds
    return {**config, "sliding_window": window, "layer_types": kinds}


def _head_shape(settings: CheckedSettings, layer: int) -> tuple[int, int]:
    """The layer's KV heads and head size. Published models say how full layers differ; newer saves list each layer."""
    values = settings.values
    if "per_layer_config" in values:
        own = _listed_for_layer(values["per_layer_config"], layer)
        settings = settings._replace(values={**values, **own})
    elif values["layer_types"][layer] == _FULL:
        has_own = values.get("attention_k_eq_v") and "num_global_key_value_heads" in values
        kv_heads = settings.size("num_global_key_value_heads" if has_own else "num_key_value_heads")
        return kv_heads, settings.size("global_head_dim", 512)
    return settings.size("num_key_value_heads"), settings.size("head_dim")


def _listed_for_layer(listed: object, layer: int) -> Settings:
    if not isinstance(listed, dict) or not all(key.isdecimal() and isinstance(listed[key], dict) for key in listed):
        raise StartupError(f"config.json: per_layer_config must map layers' numbers to objects, not {listed!r:.80}")
    own: Settings = {int(key): entry for key, entry in listed.items()}.get(layer, {})
    if others := sorted(own.keys() - _MAY_DIFFER_BY_LAYER):
        raise StartupError(f"config.json: per_layer_config may not set {others[0]!r:.80} for a layer")
    return own


def _kv_layer(settings: CheckedSettings, layer: int) -> int | None:
    """A sharing layer reads the KV of the last layer of its type that has its own."""
    kinds = settings.values["layer_types"]
    first_sharing = len(kinds) - settings.count("num_kv_shared_layers")
    if layer < first_sharing:
        return None
    owners = [earlier for earlier in range(first_sharing) if kinds[earlier] == kinds[layer]]
    if not owners or _head_shape(settings, owners[-1]) != _head_shape(settings, layer):
        raise StartupError(
            f"config.json: num_kv_shared_layers leaves layer {layer} no earlier layer like it to share with"
        )
    return owners[-1]


def _attention(settings: CheckedSettings, layer: int, usual: AttentionConfig) -> AttentionConfig:
    kv_heads, head_size = _head_shape(settings, layer)
    full_rope, window_rope = read_ropes(settings.values, head_size, by_layer_type=True)
    return usual._replace(
        kv_heads=kv_heads,
        head_size=head_size,
        scale=1.0,
        rope=window_rope if usual.window else full_rope,
        value_norm=True,
        keys_are_values=bool(settings.values.get("attention_k_eq_v")) and not usual.window,
        kv_layer=_kv_layer(settings, layer),
    )


_OPTIONS = ("attention_bias", "layer_types", "final_logit_softcapping", "use_double_wide_mlp")
_DEFAULTS = {
    "vocab_size": 262144,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
# fmt: off
_FIELDS = FieldTable(
    honoured={
        "global_head_dim", "num_global_key_value_heads", "per_layer_config", "attention_k_eq_v", "num_kv_shared_layers",
        "use_double_wide_mlp", "hidden_size_per_layer_input", "vocab_size_per_layer_input",
    },
    harmless={
        # Used only for images, video and sound, which requests may not contain
        "audio_config", "audio_token_id", "video_token_id", "boi_token_id", "eoi_token_id", "boa_token_id",
        "eoa_token_index",
    },
    refused={"use_bidirectional_attention": (False, "vision")},
)
# fmt: on
_MIXTURE = Mixture(
    spellings=(
        ExpertNames(
            norm="pre_feedforward_layernorm_2",
            router="router.proj",
            expert_scales="router.per_expert_scale",
            experts="experts",
        ),
    ),
    count_names=("num_experts",),
    implied={"norm_topk_prob": True, "enable_moe_block": False},
    beside_mlp=True,
)

GEMMA4: Family = replace(
    GEMMA3,
    model_type="gemma4_text",
    bare_architecture="Gemma4TextModel",
    names=GEMMA3.names._replace(layer_scale="layer_scalar"),
    options=(*_OPTIONS, "hidden_size_per_layer_input"),
    fields=_FIELDS | MIXTURE_FIELDS | FieldTable(honoured={"enable_moe_block", "top_k_experts"}),
    defaults=_DEFAULTS
    | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144, "enable_moe_block": False},
    aliases={**GEMMA3.aliases, "num_experts_per_tok": "top_k_experts"},
    mixture=_MIXTURE,
    respell=_with_layer_types,
    attention=_attention,
    norm_offset=0,
    image_modules=("vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.", "vision_embedder."),
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    model_type="gemma4_unified_text",
    bare_architecture="Gemma4UnifiedTextModel",
    options=_OPTIONS,
    fields=_FIELDS | FieldTable(refused={"enable_moe_block": (False,)}),
    mixture=None,
    defaults=_DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024},
)
