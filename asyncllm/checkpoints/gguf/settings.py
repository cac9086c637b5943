"""Turns a GGUF file's metadata back into the config.json that its converter read, as far as the file records it."""

from fractions import Fraction
from typing import Any, NamedTuple

from asyncllm.checkpoints.gguf.file import GgufFile
from asyncllm.checkpoints.gguf.metadata import MAX_SIZE, Keys
from asyncllm.checkpoints.gguf.tensor_types import FLOAT_DTYPES
from asyncllm.types.errors import StartupError

# From `general.architecture` to `model_type`.
MODEL_TYPES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "phi3", "gpt2")} | {"gemma3": "gemma3_text"}
EMBEDDING, HEAD = "token_embd", "output"

_ROPE_FACTORS, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_POOLING_MODES = (None, "mean", "cls", "lasttoken")  # by `pooling_type`
# The file does not hold Gemma's attention scale. Only the 27B models have an unusual one, and they have these depths.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
# Keys that change nothing, whatever their value.
_HARMLESS = (
    *("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.original_context_length"),
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),  # a model has only one kind of norm
    "use_parallel_residual",  # Qwen1.5's files set it by mistake; only other architectures have such a residual
)
# Keys of features that we lack, and the value that turns each off.
_NEUTRAL = {
    **dict.fromkeys(("expert_count", "expert_used_count", "nextn_predict_layers", "attention.sliding_window"), 0),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attn_logit_softcapping"), 0),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"), 1),
    "attention.causal": True,
}


class GgufSettings(NamedTuple):
    architecture: str
    config: dict[str, Any]  # as in config.json
    pooling_mode: str | None  # as sentence-transformers names it
    tensors: set[str]  # those that were read as settings


def read_settings(file: GgufFile) -> GgufSettings:
    """Every key of the architecture is a part of the model's arithmetic, so one that we don't know is refused."""
    architecture = _architecture(file)
    keys = Keys(file, f"{architecture}.")
    if (embedding := file.tensors.get(f"{EMBEDDING}.weight")) is None:
        raise StartupError(f"tensor {EMBEDDING}.weight is missing from {file.path}")
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", hidden // heads)
    pooling_mode = _POOLING_MODES[keys.size("pooling_type", 0, least=0, most=len(_POOLING_MODES) - 1)]
    config: dict[str, Any] = {
        "model_type": MODEL_TYPES[architecture],
        "dtype": _dtype(file),
        "vocab_size": embedding.shape[0],
        # An embedding model may have had a head of its own that was left out, so it is not taken to be tied.
        "tie_word_embeddings": f"{HEAD}.weight" not in file.tensors and not pooling_mode,
        "hidden_size": hidden,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": keys.size("block_count", most=len(file.tensors)),
        "max_position_embeddings": keys.size("context_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "sliding_window": None,
    }
    tensors: set[str] = set()
    if architecture == "gpt2":
        config["layer_norm_epsilon"] = keys.number("attention.layer_norm_epsilon")
    else:
        config["rms_norm_eps"] = keys.number("attention.layer_norm_rms_epsilon")
        rope, tensors = _rope(file, keys, config["max_position_embeddings"])
        config |= rope
    if architecture == "phi3" and head_size:
        config["partial_rotary_factor"] = Fraction(keys.size("rope.dimension_count", head_size), head_size)
    if architecture in ("llama", "phi3") and (window := keys.size("attention.sliding_window", 0, least=0)):
        config |= {"sliding_window": window, "model_type": "phi3" if architecture == "phi3" else "mistral"}
    if architecture in _GEMMA_27B_LAYERS:
        config |= _gemma(architecture, keys, config)
    usual = dict.fromkeys(("attention.value_length", "attention.head_dim", "rope.dimension_count"), head_size)
    if refusal := keys.refusal(_NEUTRAL | usual | {"rope.freq_base_swa": config.get("rope_theta")}, _HARMLESS):
        raise StartupError(refusal)
    return GgufSettings(architecture, config, pooling_mode, tensors)


def _architecture(file: GgufFile) -> str:
    kind, architecture = file.metadata.get("general.type", "model"), file.metadata.get("general.architecture")
    if kind != "model":
        raise StartupError(f"{file.path} is not a model: its general.type is {kind!r:.80}")
    if architecture not in list(MODEL_TYPES):
        raise StartupError(
            f"{file.path}: architecture {architecture!r:.80} is not supported; these are: {', '.join(MODEL_TYPES)}"
        )
    return str(architecture)


def _dtype(file: GgufFile) -> str | None:
    """The narrowest type that holds every float matrix, or None if all are quantized."""
    dtypes = {FLOAT_DTYPES.get(tensor.type.name) for tensor in file.tensors.values() if len(tensor.shape) > 1} - {None}
    return "float32" if len(dtypes) > 1 else next(iter(dtypes), None)


def _rope(file: GgufFile, keys: Keys, positions: int) -> tuple[dict[str, Any], set[str]]:
    """The settings, and the tensors that they were read from."""
    kinds, tensors = ("none", "linear", "yarn", "longrope"), set()
    kind = keys.take("rope.scaling.type", "linear", f"one of {', '.join(kinds)}", lambda value: value in kinds)
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0)) or 1
    trained = keys.size("rope.scaling.original_context_length", 0, least=0) or positions
    scaling: dict[str, Any] = {}
    if kind == "yarn":
        if trained * factor > MAX_SIZE:
            raise StartupError(f"{file.path}: its YaRN settings claim {trained * factor:.0f} positions")
        scaling = {"rope_type": "yarn", "factor": factor}
        scaling["beta_fast"] = keys.number("rope.scaling.yarn_beta_fast", 32)
        scaling["beta_slow"] = keys.number("rope.scaling.yarn_beta_slow", 1)
    elif kind == "linear" and factor != 1:
        scaling = {"rope_type": "linear", "factor": factor}
    elif file.tensors.keys() >= {_SHORT, _LONG}:
        scaling, tensors = _longrope(file, keys, _SHORT, _LONG), {_SHORT, _LONG}
    elif kind == "longrope":
        raise StartupError(f"{file.path}: LongRoPE needs the tensors {_SHORT} and {_LONG}")
    elif _ROPE_FACTORS in file.tensors:  # Llama 3's scaling, which is LongRoPE with the same factors for all lengths
        scaling, tensors, trained = _longrope(file, keys, _ROPE_FACTORS, _ROPE_FACTORS), {_ROPE_FACTORS}, positions
    theta = keys.take(
        "rope.freq_base", 10000, "above 1", lambda value: type(value) in (int, float) and 1 < value < 1e38
    )
    return {"rope_theta": theta, "rope_scaling": scaling, "original_max_position_embeddings": trained}, tensors


def _longrope(file: GgufFile, keys: Keys, short: str, long: str) -> dict[str, Any]:
    factors = {"short_factor": file.vector(short), "long_factor": file.vector(long)}
    return {"rope_type": "longrope", "attention_factor": keys.number("rope.scaling.attn_factor", 1), **factors}


def _gemma(architecture: str, keys: Keys, config: dict[str, Any]) -> dict[str, Any]:
    layers, is_gemma2 = config["num_hidden_layers"], architecture == "gemma2"

    def is_pattern(value: object) -> bool:
        return len(value) == layers if isinstance(value, list) else type(value) is int and value > 0

    pattern = keys.take("attention.sliding_window_pattern", 2 if is_gemma2 else 6, "a period, or a list", is_pattern)
    windowed = pattern if isinstance(pattern, list) else [(layer + 1) % pattern for layer in range(layers)]
    is_27b, share = layers == _GEMMA_27B_LAYERS[architecture], config["hidden_size"] // config["num_attention_heads"]
    settings = {
        "query_pre_attn_scalar": share if is_27b else config["head_dim"],
        "sliding_window": keys.size("attention.sliding_window", 4096 if is_gemma2 else 0, least=0) or None,
        "layer_types": ["sliding_attention" if has else "full_attention" for has in windowed],
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30 if is_gemma2 else 0),
    }
    if is_gemma2:
        return settings | {"attn_logit_softcapping": keys.number("attn_logit_softcapping", 50)}
    return settings | {"rope_local_base_freq": keys.number("rope.freq_base_swa", 10000)}
