"""How a family of models is described. Every default here is Llama's, so a family states only its differences."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncllm.models.attention_config import AttentionConfig
from asyncllm.models.families.mixture import Mixture
from asyncllm.models.recurrent_config import RecurrentConfig
from asyncllm.models.settings import CheckedSettings
from asyncllm.types.field_table import FieldTable

Settings = Mapping[str, Any]  # the contents of a config.json

# `transformers` reads these settings only for some families, and ignores them in the config.json of any other.
OPTIONS = (
    *("attention_bias", "mlp_bias", "qkv_bias", "layer_types", "partial_rotary_factor", "rope_local_base_freq"),
    *("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"),
    *("embedding_multiplier", "residual_multiplier", "logits_scaling"),
    *("use_double_wide_mlp", "hidden_size_per_layer_input"),
)


class Names(NamedTuple):
    """What a checkpoint calls each module, or None if the family has no such module.

    From `attention_norm` on, the names are relative to a layer.
    """

    embedding: str = "embed_tokens"
    positions: str | None = None  # learned position embeddings, for a family without RoPE
    layers: str = "layers"
    final_norm: str = "norm"
    attention_norm: str | None = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # one name if they are fused
    query_key_norms: tuple[str, str] | None = None
    sinks: str | None = None  # a tensor, not a module
    attention_gate: str = "self_attn.g_proj"  # only read if `AttentionConfig.gate` is set
    attention_out: str = "self_attn.o_proj"
    attention_out_norm: str | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # one name if they are fused, or if there is no gate
    down: str = "mlp.down_proj"
    mlp_out_norm: str | None = None
    layer_scale: str | None = None  # a tensor of one number, which multiplies the residual stream after the layer


class EncoderNames(NamedTuple):
    """The modules that only an encoder has. Its norms come after each part, and replace the residual stream."""

    prefix: str  # of its tensors, in a checkpoint that has a head
    classifier: tuple[str, str]  # the two matrices of a classifier's head, with tanh between them
    token_types: str = "embeddings.token_type_embeddings"
    embedding_norm: str = "embeddings.LayerNorm"
    attention_norm: str = "attention.output.LayerNorm"
    mlp_norm: str = "output.LayerNorm"


@dataclass(frozen=True)
class Family:
    model_type: str
    bare_architecture: str  # the class of the decoder without a head, which is how embedding models are saved
    names: Names = field(default_factory=Names)
    options: tuple[str, ...] = ()  # which of OPTIONS `transformers` reads for this family
    # How it classes the fields that CONFIG_FIELDS lacks, or classes otherwise.
    fields: FieldTable = field(default_factory=FieldTable)
    defaults: Settings = field(default_factory=dict)  # used where config.json leaves a setting out
    fixed: Settings = field(default_factory=dict)  # used whatever config.json says
    aliases: Mapping[str, str] = field(default_factory=dict)  # from Llama's name for a setting to this family's
    # Rewrites the settings, with all of the above applied, where they have another spelling or imply one another.
    respell: Callable[[Settings], Settings] = lambda config: config
    # Whether a layer has a sliding window, when `layer_types` doesn't say. It is None if no layer ever has one.
    has_window: Callable[[Settings, int], bool] | None = None
    ropes_by_layer_type: bool = False  # layers with a window and those without have RoPE settings of their own
    # A layer's attention, given its index and what the shared settings make of it. None if those say it all.
    attention: Callable[[CheckedSettings, int, AttentionConfig], AttentionConfig] | None = None
    encoder: EncoderNames | None = None  # None for a decoder
    positions_follow_padding: bool = False  # the first position's row is the one after the padding token's id
    latent_attention: bool = False
    recurrent: Callable[[CheckedSettings], RecurrentConfig] | None = None  # None if every layer has attention
    mixture: Mixture | None = None  # None if it never has experts
    layer_norm: bool = False  # LayerNorm in place of RMSNorm
    norm_offset: float = 0  # added to the norms' stored weights
    scales_embedding: bool = False  # embeddings are multiplied by the square root of the hidden size
    biases_attention_out: bool = True  # `attention_bias` covers the output projection, as well as Q, K and V
    gated: bool = True  # the MLP has a gate projection
    transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]
    overflows_float16: bool = False  # its residual stream grows past float16's range
    image_modules: tuple[str, ...] = ()  # how the names start of a multimodal model's parts that text never reaches
    other_types: tuple[str, ...] = ()  # other values of `model_type` for which `transformers` computes the same


class Multimodal(NamedTuple):
    """A model whose text model, which is all that we run, may be of several families."""

    model_type: str
    text_families: tuple[Family, ...]  # `text_config` names one by its type, or else it is the first
