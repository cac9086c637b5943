"""GLM-4, and GLM-4 MoE, which is GLM-4.5 and later. GLM-4 MoE Lite is stored as `deepseek2`."""

from asyncllm.checkpoints.gguf.architectures.architecture import Architecture, Config, Reading
from asyncllm.checkpoints.gguf.architectures.routers import deepseek_experts


def _read(reading: Reading) -> Config:
    """The first files of GLM-4 don't record that RoPE turns only half of a head."""
    return {"partial_rotary_factor": reading.rotary_share(default=0.5)}


def _read_moe(reading: Reading) -> Config:
    return _read(reading) | deepseek_experts(reading) | {"use_qk_norm": reading.has(0, "attn_q_norm.weight")}


GLM4 = Architecture("glm4", _read)
GLM4_MOE = Architecture("glm4_moe", _read_moe, mlp_norm="post_attention_norm")
