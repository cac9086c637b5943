"""Gemma 2, 3 and 4."""

from fractions import Fraction
from itertools import product

from asyncllm.checkpoints.gguf.architectures.architecture import (
    KV_HEADS,
    MLP_SIZE,
    Architecture,
    Config,
    Reading,
    Stored,
    respelt,
)
from asyncllm.checkpoints.gguf.architectures.routers import softmax_experts
from asyncllm.checkpoints.gguf.rope import ROPE_FACTORS
from asyncllm.types.errors import StartupError

_GEMMA2_27B_LAYERS, _GEMMA3_27B_LAYERS = 46, 62
_GEMMA3_1B_LAYERS, _GEMMA3_LARGER_LAYERS = 26, (34, 48, 62)
# llama.cpp's converter writes neither of these. Ollama's writes at least one.
_OLLAMA_KEYS = ("mm.tokens_per_image", "rope.local.freq_base")
_OLLAMA_SPELLINGS = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}
_STILL = 1e20  # a frequency that is divided by more than this is meant to be zero


def _read_gemma2(reading: Reading) -> Config:
    keys = reading.keys
    return {
        "query_pre_attn_scalar": _query_scalar(reading, _GEMMA2_27B_LAYERS),
        "sliding_window": keys.size("attention.sliding_window", 4096, least=0) or None,
        "layer_types": reading.layer_types(2),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50),
    }


def _read_gemma3(reading: Reading) -> Config:
    return {
        "query_pre_attn_scalar": _query_scalar(reading, _GEMMA3_27B_LAYERS),
        "sliding_window": reading.window(),
        "layer_types": reading.layer_types(6),
        "final_logit_softcapping": reading.keys.number("final_logit_softcapping", 0),
        "rope_local_base_freq": reading.keys.number("rope.freq_base_swa", 10000),
    }


def _query_scalar(reading: Reading, layers_of_27b: int) -> int:
    """The file does not hold the attention scale. Only the 27B models have an unusual one."""
    config = reading.config
    is_27b = reading.layers == layers_of_27b
    return int(config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"])


def _correct_gemma3(stored: Stored) -> Stored:
    """Ollama's files leave out what Ollama itself has built in."""
    if not any(key in stored for key in _OLLAMA_KEYS):
        return stored
    settings = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    if stored.get("block_count") in _GEMMA3_LARGER_LAYERS:
        settings["rope.scaling.factor"] = 8.0
    settings |= respelt(stored, _OLLAMA_SPELLINGS)
    if stored.get("block_count") == _GEMMA3_1B_LAYERS:  # its file has Gemma 2's soft cap, which Ollama ignores
        settings.pop("final_logit_softcapping", None)
    return settings


def _read_gemma4(reading: Reading) -> Config:
    """The sizes of the first layer of each kind stand for all of that kind, as the tensors' shapes must then show."""
    keys, layers, kinds = reading.keys, reading.layers, reading.layer_types(6)
    first_full, first_sliding = (
        kinds.index(kind) if kind in kinds else 0 for kind in ("full_attention", "sliding_attention")
    )
    kv_heads, mlp_sizes = keys.sizes(KV_HEADS, layers), keys.sizes(MLP_SIZE, layers)
    head_size = keys.size("attention.key_length_swa")
    keys.allow("attention.value_length_swa", head_size)
    keys.allow("rope.dimension_count_swa", head_size)
    shared = keys.size("attention.shared_kv_layers", 0, least=0, most=layers - 1)
    # The first checkpoints have these tensors even in layers that read another's KV.
    unread = product(range(layers - shared, layers), ("k", "v", "k_norm"), ("weight", "scale", "input_scale"))
    reading.spare_tensors.update(f"blk.{layer}.attn_{name}.{end}" for layer, name, end in unread)
    config = {
        "sliding_window": keys.size("attention.sliding_window"),
        "layer_types": kinds,
        "head_dim": head_size,
        "global_head_dim": reading.config["head_dim"],
        "num_key_value_heads": kv_heads[first_sliding],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": not any(reading.has(first_full, f"attn_{name}.weight") for name in ("v", "qkv")),
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": reading.config["vocab_size"],
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0),
        "enable_moe_block": bool(keys.count("expert_count")),
    }
    if config["enable_moe_block"]:
        experts = softmax_experts(reading)
        config |= {"num_experts": experts.total, "top_k_experts": experts.used, "moe_intermediate_size": experts.size}
    else:
        keys.ignore("expert_used_count", "expert_feed_forward_length")
    proportional = {"rope_type": "proportional", "partial_rotary_factor": _turning_share(reading)}
    unscaled = reading._replace(config={**reading.config, "rope_scaling": {}})
    return config | unscaled.ropes_by_layer_type(proportional, {})


def _turning_share(reading: Reading) -> Fraction:
    """The converter spells Gemma 4's RoPE as factors: ones for the pairs that turn, and huge ones for the rest."""
    factors = reading.file.vector(ROPE_FACTORS) if ROPE_FACTORS in reading.file.tensors else []
    turning = factors.count(1)
    if 2 * len(factors) != reading.config["head_dim"] or any(factor < _STILL for factor in factors[turning:]):
        raise StartupError(f"{reading.file.path}: tensor {ROPE_FACTORS} is missing, or is not Gemma 4's")
    return Fraction(turning, len(factors))


GEMMA2 = Architecture("gemma2", _read_gemma2)
GEMMA3 = Architecture("gemma3_text", _read_gemma3, _correct_gemma3)
GEMMA4 = Architecture("gemma4_text", _read_gemma4, varying=(KV_HEADS, MLP_SIZE))
