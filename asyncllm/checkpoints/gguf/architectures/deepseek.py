"""`deepseek2` is DeepSeek-V3 and GLM-4 MoE Lite, which compute the same. DeepSeek-V2's router is refused."""

from itertools import product

from asyncllm.checkpoints.gguf.architectures.architecture import Architecture, Config, Reading, Stored
from asyncllm.checkpoints.gguf.architectures.routers import deepseek_experts
from asyncllm.types.errors import StartupError

_V3 = {"block_count": 61, "embedding_length": 7168, "expert_count": 256}


def _read(reading: Reading) -> Config:
    keys, experts = reading.keys, deepseek_experts(reading)
    # A file may name no router, as the first ones of GLM-4.7-Flash don't. Only the sigmoid router has these biases.
    has_biases = any(reading.has(layer, "exp_probs_b.bias") for layer in range(reading.layers))
    if not (has_biases or keys.count("expert_gating_func")):
        raise StartupError(f"{reading.file.path} has DeepSeek-V2's softmax router, which is not supported")
    # Newer files give the sizes of the cached latent as the usual ones, and those of a head under other names.
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    keys.ignore("attention.value_length")
    head_size = keys.size(f"attention.key_length{suffix}")
    rotary_size = keys.size("rope.dimension_count", most=head_size - 1)
    scaling = reading.config["rope_scaling"]
    if strength := round(10 * keys.number("rope.scaling.yarn_log_multiplier", 0), 6):  # a tenth of it is stored
        scaling = scaling and scaling | {"mscale": strength, "mscale_all_dim": strength}
    # Files for ik_llama.cpp may have the two halves of attn_kv_b a second time.
    whole = (layer for layer in range(reading.layers) if reading.has(layer, "attn_kv_b.weight"))
    reading.spare_tensors.update(f"blk.{layer}.attn_{half}_b.weight" for layer, half in product(whole, "kv"))
    return experts | {
        "q_lora_rank": keys.count("attention.q_lora_rank") or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary_size,
        "qk_nope_head_dim": head_size - rotary_size,
        "v_head_dim": keys.size(f"attention.value_length{suffix}"),
        "rope_interleave": True,
        "rope_scaling": scaling,
    }


def _correct(stored: Stored) -> Stored:
    """Most files of DeepSeek-V3 and R1 were made before converters recorded the groups of experts."""
    is_v3 = _V3.items() <= stored.items()
    return {"expert_group_count": 8, "expert_group_used_count": 4, **stored} if is_v3 else stored


DEEPSEEK2 = Architecture("deepseek_v3", _read, _correct)
