"""Reads the settings of experts and their router, for the two kinds that architectures have."""

from typing import NamedTuple

from asyncllm.checkpoints.gguf.architectures.architecture import Config, Reading

_UNSET, _SOFTMAX, _SIGMOID = range(3)  # values of `expert_gating_func`


class Experts(NamedTuple):
    total: int
    used: int  # by each token
    size: int  # the inner size of one


def softmax_experts(reading: Reading, default_size: int | None = None) -> Experts:
    """Files don't record that the chosen scores are divided by their sum. llama.cpp always does so, and so do we."""
    reading.keys.allow("expert_gating_func", _UNSET, _SOFTMAX)
    reading.keys.allow("expert_weights_norm", True)
    return _experts(reading, default_size)


def sigmoid_experts(reading: Reading) -> Experts:
    reading.keys.allow("expert_gating_func", _UNSET, _SIGMOID)
    return _experts(reading, None)


def deepseek_experts(reading: Reading) -> Config:
    keys, experts = reading.keys, sigmoid_experts(reading)
    return {
        "n_routed_experts": experts.total,
        "num_experts_per_tok": experts.used,
        "moe_intermediate_size": experts.size,
        "n_shared_experts": keys.count("expert_shared_count"),
        "first_k_dense_replace": keys.count("leading_dense_block_count"),
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
        "n_group": keys.count("expert_group_count") or 1,
        "topk_group": keys.count("expert_group_used_count") or 1,
    }


def _experts(reading: Reading, default_size: int | None) -> Experts:
    keys = reading.keys
    total = keys.size("expert_count")
    return Experts(
        total, keys.size("expert_used_count", most=total), keys.size("expert_feed_forward_length", default_size)
    )
