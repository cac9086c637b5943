"""Laguna. Its files record neither which layers have a window nor the kind of gate."""

from asyncllm.checkpoints.gguf.architectures.architecture import Architecture, Config, Reading
from asyncllm.checkpoints.gguf.architectures.routers import sigmoid_experts

_HEADS = "attention.head_count"


def _read(reading: Reading) -> Config:
    keys, layers, experts, window = reading.keys, reading.layers, sigmoid_experts(reading), reading.window()
    keys.allow("expert_weights_norm", True)
    keys.allow("expert_shared_count", 1)
    heads, dense_layers = keys.sizes(_HEADS, layers), keys.count("leading_dense_block_count")
    gate = reading.file.tensors.get("blk.0.attn_gate.weight")
    full, sliding = (
        {"partial_rotary_factor": reading.rotary_share(f"rope.dimension_count{end}")} for end in ("", "_swa")
    )
    return reading.ropes_by_layer_type(full, sliding) | {
        "num_attention_heads_per_layer": heads,
        "gating": "per-element" if gate and gate.shape[0] != heads[0] else "per-head",
        "sliding_window": window,
        "layer_types": reading.layer_types(4, full_first=True) if window else ["full_attention"] * layers,
        "mlp_layer_types": ["dense" if layer < dense_layers else "sparse" for layer in range(layers)],
        "num_experts": experts.total,
        "num_experts_per_tok": experts.used,
        "moe_intermediate_size": experts.size,
        "shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
        "moe_routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
    }


LAGUNA = Architecture("laguna", _read, varying=(_HEADS,))
