"""Qwen3-Next, and Qwen3.5 with and without experts. The keys of Gated DeltaNet's sizes have Mamba's names."""

from asyncllm.checkpoints.gguf.architectures.architecture import KV_HEADS, Architecture, Config, Reading
from asyncllm.checkpoints.gguf.architectures.routers import softmax_experts
from asyncllm.types.errors import StartupError

# These share RoPE's pairs among an image's time, height and width. In text, all three are the token's position.
_IMAGE_ROPE = ("rope.dimension_sections", "rope.mrope_section", "rope.mrope_interleaved", "mrope_sections")
_TILED = "ssm.v_head_reordered"  # only Ollama writes this


def _read_shared(reading: Reading) -> Config:
    keys = reading.keys
    value_heads, width = keys.size("ssm.time_step_rank"), keys.size("ssm.inner_size")
    if width % value_heads:
        raise StartupError(f"{reading.file.path}: ssm.inner_size is {width}, which {value_heads} heads can't share")
    # Ollama keeps the layers for multi-token prediction under their first names.
    reading.spare_tensors.update(name for name in reading.file.tensors if name.startswith("mtp."))
    return {
        "layer_types": ["linear_attention" if recurs else "full_attention" for recurs in _recurrent_layers(reading)],
        "partial_rotary_factor": reading.rotary_share(default=0.25),
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": width // value_heads,
    }


def _recurrent_layers(reading: Reading) -> list[bool]:
    """Newer files list them, Ollama's give them no KV heads, and the rest have only the interval."""
    layers, has_kv = reading.layers, reading.layers_with_kv()
    interval = reading.keys.size("full_attention_interval", 4)
    implied = [bool((layer + 1) % interval) for layer in range(layers)] if all(has_kv) else [not one for one in has_kv]

    def is_list(value: object) -> bool:  # it goes on over the layers for multi-token prediction
        return isinstance(value, list) and len(value) >= layers and all(one in (False, True) for one in value)

    return list(reading.keys.take("attention.recurrent_layers", implied, "a flag for each layer", is_list)[:layers])


def _read_experts(reading: Reading) -> Config:
    experts = softmax_experts(reading)
    reading.keys.allow("norm_top_k_prob", True)  # Ollama's spelling
    return {
        "num_experts": experts.total,
        "num_experts_per_tok": experts.used,
        "moe_intermediate_size": experts.size,
        "shared_expert_intermediate_size": reading.keys.size("expert_shared_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _read_next(reading: Reading) -> Config:
    reading.keys.allow(_TILED, False)
    return _read_shared(reading) | _read_experts(reading)


def _read_qwen35(reading: Reading) -> Config:
    reading.keys.allow(_TILED, True)
    reading.keys.ignore(*_IMAGE_ROPE)
    return _read_shared(reading)


def _read_qwen35_moe(reading: Reading) -> Config:
    return _read_qwen35(reading) | _read_experts(reading)


QWEN3_NEXT = Architecture("qwen3_next", _read_next, varying=(KV_HEADS,), mlp_norm="post_attention_norm", has_mlp=False)
QWEN35_MOE = QWEN3_NEXT._replace(model_type="qwen3_5_moe_text", read=_read_qwen35_moe, tiles_value_heads=True)
QWEN35 = QWEN35_MOE._replace(model_type="qwen3_5_text", read=_read_qwen35, has_mlp=True)
