"""What config.json and generation_config.json say about a model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from asyncllm.checkpoints.files import read_json
from asyncllm.models.attention_config import AttentionConfig
from asyncllm.models.classifier import ClassifierConfig
from asyncllm.models.encoder_config import EncoderConfig
from asyncllm.models.experts_config import ExpertsConfig, read_experts
from asyncllm.models.families.family import Family, Settings
from asyncllm.models.family_settings import ACTIVATION_NAMES, read_settings
from asyncllm.models.fields import GENERATION_FIELDS
from asyncllm.models.latent_config import LatentConfig
from asyncllm.models.pooling import PoolingConfig
from asyncllm.models.recurrent_config import RecurrentConfig
from asyncllm.models.rope import Rope, for_context, read_ropes, short_context
from asyncllm.models.settings import CheckedSettings
from asyncllm.types.errors import StartupError

# From a setting's name in generation_config.json to its name in SamplingParams.
_SAMPLING_DEFAULTS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}

# A bidirectional model takes each text in one step, so its context sizes its buffers.
BIDIRECTIONAL_CONTEXT = 8192

# The fields of ModelConfig that shape the KV. Their names are part of every stored chunk's key, so never rename one.
KV_KEY_FIELDS = (
    *("family", "hidden_size", "intermediate_size", "layers", "heads", "kv_heads", "head_size", "norm_eps"),
    *("activation", "attention_scale", "attention_cap", "windows", "rope", "window_rope"),
    *("qkv_bias", "attention_out_bias", "mlp_bias", "attention"),
    *("embedding_multiplier", "residual_multiplier", "doubles_mlp", "layer_embedding_size"),
    *("experts", "latent", "recurrent"),
)


@dataclass(frozen=True)
class ModelConfig:
    """A new field that changes the keys or values that a model computes must also go in KV_KEY_FIELDS."""

    family: Family
    vocab_size: int
    max_positions: int
    tied_embeddings: bool
    logit_cap: float  # the soft cap on the final logits, or 0
    logit_divisor: float | None
    dtype: str | None
    eos_token_ids: frozenset[int]
    generation_defaults: Mapping[str, Any]  # keyed by the names of SamplingParams' fields
    suppress_tokens: object  # as it is stored: ids that must never be sampled, or None
    generation_source: str  # where those are stored, for error messages
    generation_refusal: str | None  # an error message, if the model has a generation default that we can't apply
    pooling: PoolingConfig
    hidden_size: int
    intermediate_size: int
    layers: int
    attention: tuple[AttentionConfig, ...]  # each layer's; a recurrent layer's entry describes nothing
    latent: LatentConfig | None  # if set, every layer has latent attention in place of that
    recurrent: RecurrentConfig | None  # if set, the layers that it lists are recurrent in place of that
    # From here to `window_rope` are the shared settings, which `Family.attention` may change for a layer.
    heads: int
    kv_heads: int
    head_size: int
    attention_scale: float
    windows: tuple[int, ...]  # each layer's sliding window, or 0 if it has none
    rope: Rope
    window_rope: Rope  # for the layers that have a window
    attention_cap: float  # the soft cap on attention scores, or 0
    norm_eps: float
    activation: str
    qkv_bias: bool
    attention_out_bias: bool
    mlp_bias: bool
    embedding_multiplier: float | None
    residual_multiplier: float | None  # on what each part adds to the residual stream
    doubles_mlp: bool  # in the layers that have no KV of their own
    layer_embedding_size: int  # of each layer's own embedding of a token, or 0 if there are none
    experts: ExpertsConfig | None
    gpu_dtype: str | None = None  # takes the place of `dtype` on a GPU
    bidirectional: bool = False  # a token attends to later ones too, so the model can't generate and keeps no KV
    encoder: EncoderConfig | None = None
    classifier: ClassifierConfig | None = None

    @classmethod
    def read(cls, folder: Path, generation_folder: Path | None = None) -> Self:
        """The generation_config.json of `generation_folder` takes the place of the model's own."""
        if (folder / "adapter_config.json").exists():
            raise StartupError(
                f"{folder} holds a LoRA adapter (adapter_config.json): serve its base model, with --enable-lora "
                "--lora-modules NAME=PATH. If it is already merged into the weights, remove that file"
            )
        stored = read_json(folder / "config.json")
        path = (generation_folder or folder) / "generation_config.json"
        return cls.from_settings(stored, read_json(path) if path.exists() else None, PoolingConfig.read(folder))

    @classmethod
    def from_settings(cls, stored: Settings, generation: Settings | None, pooling: PoolingConfig) -> Self:
        """`stored` is what config.json holds, and `generation` what generation_config.json does, if there is one."""
        family, config = read_settings(stored)
        # Older checkpoints keep their generation settings in config.json.
        generation_file = "config.json" if generation is None else "generation_config.json"
        generation = config if generation is None else generation

        checked = CheckedSettings(config, family.aliases)
        size, number = checked.size, checked.number
        hidden, heads, layers = size("hidden_size"), size("num_attention_heads"), size("num_hidden_layers")
        kv_heads, head_size = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
        rope, window_rope = (
            ({}, {}) if family.names.positions else read_ropes(config, head_size, family.ropes_by_layer_type)
        )
        is_partial = any(one["width"] != head_size for one in (rope, window_rope) if one)
        if is_partial and "partial_rotary_factor" not in family.options:
            raise StartupError(f"config.json: partial_rotary_factor is not supported for {family.model_type} models")
        latent = LatentConfig.read(checked) if family.latent_attention else None
        scale = latent.attention_scale(rope) if latent else number("query_pre_attn_scalar", head_size) ** -0.5
        bidirectional = not config.get("is_causal", True)
        # In `transformers`, a causal window counts the token itself and a bidirectional one does not.
        windowed = _has_windows(family, config, layers)
        windows = tuple(size("sliding_window") + bidirectional if has else 0 for has in windowed)
        encoder = EncoderConfig.read(family, checked) if family.encoder else None
        positions = encoder.positions if encoder else _extended_positions(size("max_position_embeddings"), rope)
        dtype = config.get("dtype", config.get("torch_dtype"))
        norm: Literal["head"] | None = "head" if family.names.query_key_norms else None
        shared = [
            AttentionConfig(heads, kv_heads, head_size, scale, window, window_rope if window else rope, norm)
            for window in windows
        ]
        return cls(
            family=family,
            vocab_size=size("vocab_size"),
            max_positions=positions,
            tied_embeddings=bool(config.get("tie_word_embeddings") or stored.get("tie_word_embeddings")),
            logit_cap=number("final_logit_softcapping", 0),
            logit_divisor=checked.optional_number("logits_scaling"),
            dtype=dtype,
            eos_token_ids=frozenset().union(*(_eos_token_ids(one) for one in (stored, config, generation))),
            generation_defaults=_generation_defaults(generation),
            suppress_tokens=generation.get("suppress_tokens"),
            generation_source=generation_file,
            generation_refusal=GENERATION_FIELDS.refusal(generation_file, generation),
            pooling=pooling,
            hidden_size=hidden,
            intermediate_size=size("intermediate_size", None if family.gated else 4 * hidden),
            layers=layers,
            attention=tuple(_read_attention(family, checked, layer, usual) for layer, usual in enumerate(shared)),
            latent=latent,
            recurrent=family.recurrent(checked) if family.recurrent else None,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            norm_eps=number("rms_norm_eps", 1e-6),
            activation=ACTIVATION_NAMES[config.get("hidden_act", "silu")],
            attention_scale=scale,
            attention_cap=number("attn_logit_softcapping", 0),
            windows=windows,
            rope=rope,
            window_rope=window_rope,
            qkv_bias=bool(config.get("qkv_bias", config.get("attention_bias"))),
            attention_out_bias=bool(config.get("attention_bias")) and family.biases_attention_out,
            mlp_bias=bool(config.get("mlp_bias")),
            embedding_multiplier=checked.optional_number("embedding_multiplier"),
            residual_multiplier=checked.optional_number("residual_multiplier"),
            doubles_mlp=bool(config.get("use_double_wide_mlp")),
            layer_embedding_size=_layer_embedding_size(checked),
            experts=read_experts(family, config, layers),
            # An encoder's activations are small, and its vectors gain from float16's three more bits.
            gpu_dtype="float16" if encoder and dtype != "bfloat16" else None,
            bidirectional=bidirectional,
            encoder=encoder,
            classifier=ClassifierConfig.read(stored, config, pooling.score_activation),
        )

    def __post_init__(self) -> None:
        if self.bidirectional and (self.recurrent or any(layer.kv_layer is not None for layer in self.attention)):
            raise StartupError("config.json: is_causal = False is not supported with recurrent layers or shared KV")

    @property
    def default_context(self) -> int:
        """The context length to use when the user gives none.

        For LongRoPE it is the trained length, since a longer context would apply the long factors to short texts too.
        """
        longest = min(short_context(self.rope) or self.max_positions, self.max_positions)
        return (
            min(longest, self.pooling.max_length or longest, BIDIRECTIONAL_CONTEXT) if self.bidirectional else longest
        )

    @property
    def embedding_scale(self) -> float:
        return self.hidden_size**0.5 if self.family.scales_embedding else self.embedding_multiplier or 1

    @property
    def reorders_keys(self) -> bool:
        """Whether the elements of a cached key are in another order than the model's own."""
        return any(layer.rope_pairs == "neighbours" for layer in self.attention)

    @property
    def unused_modules(self) -> tuple[str, ...]:
        """How the names start of the modules that a checkpoint may have, but that text never passes through."""
        names = self.family.names
        sharing = [index for index, layer in enumerate(self.attention) if layer.kv_layer is not None]
        of_kv = (f"{names.layers}.{index}.{module}." for index in sharing for module in names.qkv[1:])
        return (*self.family.image_modules, *of_kv)

    @property
    def is_plain_llama(self) -> bool:
        """For any other model, a back end tests more of its kernels at start."""
        if self.experts or self.latent or self.recurrent or self.bidirectional:
            return False
        biased = self.qkv_bias or self.attention_out_bias or self.mlp_bias
        usual = self.rope.get("width") == self.head_size and not (self.family.attention or self.family.names.sinks)
        return self.activation == "silu" and usual and not (biased or self.attention_cap or any(self.windows))

    def describe_kv(self, context: int) -> bytes:
        """The settings that shape the KV, as the exact bytes that go into the key of every stored chunk.

        A setting that is zero, false or empty is left out. So a new field with such a default does not change the
        keys of the models that don't use it.
        """
        settings = {name: getattr(self, name) for name in KV_KEY_FIELDS}
        settings |= {name: for_context(settings[name], context) for name in ("rope", "window_rope")}
        settings["family"] = self.family.model_type
        settings["experts"] = self.experts and self.experts.describe()
        # Unless the family changes it, each layer's attention follows from the other settings.
        settings["attention"] = self.family.attention and [layer.describe() for layer in self.attention]
        return json.dumps({name: value for name, value in settings.items() if value}, sort_keys=True).encode()


def _read_attention(family: Family, settings: CheckedSettings, layer: int, usual: AttentionConfig) -> AttentionConfig:
    own = family.attention(settings, layer, usual) if family.attention else usual
    if own.heads % own.kv_heads:
        raise StartupError(
            f"config.json: {own.heads} attention heads can't share {own.kv_heads} key/value heads evenly"
        )
    return own


def _layer_embedding_size(settings: CheckedSettings) -> int:
    size = settings.count("hidden_size_per_layer_input")
    if size and (rows := settings.size("vocab_size_per_layer_input")) != settings.size("vocab_size"):
        raise StartupError(f"config.json: vocab_size_per_layer_input = {rows} must equal vocab_size")
    return size


def _generation_defaults(generation: Settings) -> dict[str, Any]:
    defaults = {ours: generation.get(theirs) for theirs, ours in _SAMPLING_DEFAULTS.items()}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return {name: value for name, value in defaults.items() if value is not None}


def _has_windows(family: Family, config: Settings, layers: int) -> list[bool]:
    """Whether each layer has a sliding window."""
    if family.has_window is None or "sliding_window" not in config:
        return [False] * layers
    if (kinds := config.get("layer_types")) is None:
        return [family.has_window(config, layer) for layer in range(layers)]
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or not all(kind in known for kind in kinds):
        raise StartupError(f"config.json: layer_types must be full_attention or sliding_attention, {layers} times")
    return [kind == "sliding_attention" for kind in kinds]


def _extended_positions(positions: int, rope: Rope) -> int:
    """Users turn YaRN on by adding its settings to a config, without raising max_position_embeddings to match."""
    if rope.get("rope_type") == "yarn":
        return max(positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return positions


def _eos_token_ids(settings: Settings) -> frozenset[int]:
    value = settings.get("eos_token_id")
    ids: list[Any] = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(token, int) for token in ids):
        raise StartupError(f"eos_token_id must be a token id or a list of them, not {value!r}")
    return frozenset(ids)
