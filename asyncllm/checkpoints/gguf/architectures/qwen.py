"""Qwen2 and Qwen3 have only the shared keys. Qwen3-MoE adds experts."""

from asyncllm.checkpoints.gguf.architectures.architecture import Architecture, Config, Reading
from asyncllm.checkpoints.gguf.architectures.routers import softmax_experts


def _read_moe(reading: Reading) -> Config:
    experts = softmax_experts(reading)
    return {
        "num_experts": experts.total,
        "num_experts_per_tok": experts.used,
        "moe_intermediate_size": experts.size,
        "norm_topk_prob": True,
    }


QWEN2 = Architecture("qwen2")
QWEN3 = Architecture("qwen3")
QWEN3_MOE = Architecture("qwen3_moe", _read_moe)
