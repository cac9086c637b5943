"""gpt-oss. The converter has parted its alternating gate and up rows, and stores each expert as [outputs, inputs]."""

from asyncllm.checkpoints.gguf.architectures.architecture import Architecture, Config, Reading
from asyncllm.checkpoints.gguf.architectures.routers import softmax_experts


def _read(reading: Reading) -> Config:
    experts, scaling = softmax_experts(reading), reading.config["rope_scaling"]
    # The file can't record that the ends of YaRN's ramp were not rounded in training. llama.cpp rounds them.
    unrounded = {"truncate": False} if scaling.get("rope_type") == "yarn" else {}
    return {
        "num_local_experts": experts.total,
        "num_experts_per_tok": experts.used,
        "intermediate_size": experts.size,
        "sliding_window": reading.keys.size("attention.sliding_window"),
        "layer_types": reading.layer_types(2),
        "rope_scaling": {"rope_type": "default"} | scaling | unrounded,
    }


GPT_OSS = Architecture("gpt_oss", _read, mlp_norm="post_attention_norm")
