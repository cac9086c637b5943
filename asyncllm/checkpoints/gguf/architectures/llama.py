"""`llama` is also Mistral, if it has a window, and Mixtral, if it has experts. SmolLM3's files differ only in name."""

from asyncllm.checkpoints.gguf.architectures.architecture import Architecture, Config, Reading, Stored
from asyncllm.checkpoints.gguf.architectures.routers import softmax_experts

# Llama 3 8B and the later versions of Mistral 7B have these sizes too. They have no window, and a larger RoPE base.
_MISTRAL_7B = {"block_count": 32, "embedding_length": 4096, "feed_forward_length": 14336, "attention.head_count_kv": 8}


def _read(reading: Reading) -> Config:
    window = reading.window()
    if not reading.keys.count("expert_count"):
        return {"model_type": "mistral" if window else "llama", "sliding_window": window}
    experts = softmax_experts(reading, reading.config["intermediate_size"])
    return {
        "model_type": "mixtral",
        "sliding_window": window,
        "num_local_experts": experts.total,
        "num_experts_per_tok": experts.used,
        "intermediate_size": experts.size,
    }


def _correct(stored: Stored) -> Stored:
    """No converter records the sliding window of Mistral 7B v0.1, or of its fine-tunes, such as Zephyr."""
    has_first_rope = stored.get("rope.freq_base", 10000) == 10000 and "rope.scaling.factor" not in stored
    is_first_mistral = has_first_rope and _MISTRAL_7B.items() <= stored.items() and not stored.get("expert_count")
    return {"attention.sliding_window": 4096, **stored} if is_first_mistral else stored


LLAMA = Architecture("llama", _read, _correct, interleaves_heads=True)
# Its files don't say which layers lack RoPE. The family's default, every fourth, is llama.cpp's too.
SMOLLM3 = Architecture("smollm3", interleaves_heads=True)
