"""GPT-2 has learned positions and LayerNorm."""

from asyncllm.checkpoints.gguf.architectures.architecture import Architecture, Config, Reading


def _read(reading: Reading) -> Config:
    return {"layer_norm_epsilon": reading.keys.number("attention.layer_norm_epsilon")}


GPT2 = Architecture("gpt2", _read, like_llama=False)
