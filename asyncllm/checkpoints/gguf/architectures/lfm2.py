"""LFM2, dense and with experts. A layer that has no KV heads is a short convolution."""

from asyncllm.checkpoints.gguf.architectures.architecture import KV_HEADS, Architecture, Config, Reading
from asyncllm.checkpoints.gguf.architectures.routers import sigmoid_experts


def _read_shared(reading: Reading) -> Config:
    return {
        "layer_types": ["full_attention" if has_kv else "conv" for has_kv in reading.layers_with_kv()],
        "conv_L_cache": reading.keys.size("shortconv.l_cache"),
        "norm_eps": reading.config["rms_norm_eps"],
    }


def _read_dense(reading: Reading) -> Config:
    """The MLP's size is taken from a tensor, since Ollama's files have the size from before LFM2's adjustment."""
    gate = reading.file.tensors.get("blk.0.ffn_gate.weight")
    size = gate.shape[0] if gate else reading.config["intermediate_size"]
    return _read_shared(reading) | {"intermediate_size": size, "block_auto_adjust_ff_dim": False}


def _read_moe(reading: Reading) -> Config:
    keys, experts = reading.keys, sigmoid_experts(reading)
    keys.allow("expert_weights_norm", True)
    return _read_shared(reading) | {
        "num_experts": experts.total,
        "num_experts_per_tok": experts.used,
        "moe_intermediate_size": experts.size,
        "num_dense_layers": keys.count("leading_dense_block_count"),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": True,
        "use_expert_bias": True,
    }


LFM2 = Architecture("lfm2", _read_dense, varying=(KV_HEADS,), final_norm="token_embd_norm")
LFM2_MOE = LFM2._replace(model_type="lfm2_moe", read=_read_moe)
