"""Each family of models, as its differences from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

Settings = Mapping[str, Any]

# Only some families have these settings. In the config.json of another they mean nothing.
OPTIONS = (
    *("attention_bias", "mlp_bias", "qkv_bias", "layer_types", "partial_rotary_factor", "rope_local_base_freq"),
    *("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"),
)


class Names(NamedTuple):
    """What a checkpoint calls each module. Those of a layer are relative to it, and None where there is none."""

    embedding: str = "embed_tokens"
    positions: str | None = None  # learned, in place of RoPE
    layers: str = "layers"
    final_norm: str = "norm"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, fused
    query_key_norms: tuple[str, str] | None = None
    attention_out: str = "self_attn.o_proj"
    attention_out_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or one: fused, or without a gate
    down: str = "mlp.down_proj"
    mlp_out_norm: str | None = None


@dataclass(frozen=True)
class Family:
    model_type: str
    bare_architecture: str  # the decoder without a head, as embedding models are saved
    names: Names = field(default_factory=Names)
    options: tuple[str, ...] = ()  # those of OPTIONS that the family's code reads
    defaults: Settings = field(default_factory=dict)  # for what config.json leaves out
    fixed: Settings = field(default_factory=dict)  # what the family's code does, whatever config.json says
    aliases: Mapping[str, str] = field(default_factory=dict)  # Llama's name for a setting, and this family's
    slides: Callable[[Settings, int], bool] | None = None  # has this layer a window, if `layer_types` doesn't say?
    layer_norm: bool = False
    norm_offset: float = 0  # added to the norms' weights
    scales_embedding: bool = False  # by the root of its width
    gated: bool = True
    transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]
    overflows_float16: bool = False  # its residual stream grows past float16's range
    other_types: tuple[str, ...] = ()  # values of `model_type` under which `transformers` computes the same


_QUERY_KEY_NORMS = ("self_attn.q_norm", "self_attn.k_norm")

_QWEN2 = Family(
    "qwen2",
    "Qwen2Model",
    options=("layer_types",),
    defaults={"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28},
    fixed={"qkv_bias": True},
    slides=lambda config, layer: bool(config.get("use_sliding_window")) and layer >= config["max_window_layers"],
)
_GEMMA_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_GEMMA_OPTIONS = ("attention_bias", "layer_types", "query_pre_attn_scalar", "final_logit_softcapping")
_GEMMA2 = Family(
    "gemma2",
    "Gemma2Model",
    Names(
        attention_out_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_out_norm="post_feedforward_layernorm",
    ),
    (*_GEMMA_OPTIONS, "attn_logit_softcapping"),
    _GEMMA_DEFAULTS | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    aliases={"hidden_act": "hidden_activation"},
    slides=lambda config, layer: layer % 2 == 0,
    norm_offset=1,
    scales_embedding=True,
    overflows_float16=True,
)
_GEMMA3 = replace(
    _GEMMA2,
    model_type="gemma3_text",
    bare_architecture="Gemma3TextModel",
    options=(*_GEMMA_OPTIONS, "rope_local_base_freq"),
    names=_GEMMA2.names._replace(query_key_norms=_QUERY_KEY_NORMS),
    defaults=_GEMMA_DEFAULTS
    | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    slides=lambda config, layer: (layer + 1) % config.get("sliding_window_pattern", 6) != 0,
)

FAMILIES = {
    "LlamaForCausalLM": Family(
        "llama", "LlamaModel", options=("attention_bias", "mlp_bias"), defaults={"max_position_embeddings": 2048}
    ),
    "MistralForCausalLM": Family(
        "mistral",
        "MistralModel",
        other_types=("ministral",),
        options=("layer_types",),
        defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        slides=lambda config, layer: True,
    ),
    "Qwen2ForCausalLM": _QWEN2,
    "Qwen3ForCausalLM": replace(
        _QWEN2,
        model_type="qwen3",
        bare_architecture="Qwen3Model",
        options=("attention_bias", "layer_types"),
        names=Names(query_key_norms=_QUERY_KEY_NORMS),
        defaults={**_QWEN2.defaults, "head_dim": 128},
        fixed={},
    ),
    "Gemma2ForCausalLM": _GEMMA2,
    "Gemma3ForCausalLM": _GEMMA3,
    "Gemma3ForConditionalGeneration": _GEMMA3,  # its text model
    "Phi3ForCausalLM": Family(
        "phi3",
        "Phi3Model",
        Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",)),
        ("partial_rotary_factor",),
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        slides=lambda config, layer: True,
    ),
    "GPT2LMHeadModel": Family(
        "gpt2",
        "GPT2Model",
        Names(
            embedding="wte",
            positions="wpe",
            layers="h",
            final_norm="ln_f",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            up=("mlp.c_fc",),
            down="mlp.c_proj",
        ),
        defaults={"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
        fixed={"attention_bias": True, "mlp_bias": True},
        aliases={
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "max_position_embeddings": "n_positions",
            "rms_norm_eps": "layer_norm_epsilon",
            "hidden_act": "activation_function",
        },
        layer_norm=True,
        gated=False,
        transposed=True,
    ),
}
