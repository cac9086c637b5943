"""The text models of Mistral 3: Ministral 3, whose queries grow with their position, or plain Mistral."""

from asyncllm.checkpoints.gguf.architectures.architecture import Architecture, Config, Reading, Stored, respelt

_GROWTH, _MSCALE = "attention.temperature_scale", "rope.scaling.yarn_log_multiplier"
_OLLAMA_SPELLINGS = {
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": _MSCALE,
    "rope.scaling_beta": _GROWTH,
}


def _read(reading: Reading) -> Config:
    keys, scaling = reading.keys, reading.config["rope_scaling"]
    keys.allow("rope.scaling.mscale", 1)  # only Ollama records it
    if (strength := keys.number(_MSCALE, 0)) and scaling:
        scaling = scaling | {"mscale": 1.0, "mscale_all_dim": strength}
    config = {"sliding_window": reading.window(), "rope_scaling": scaling}
    if growth := keys.number(_GROWTH, 0):
        period = {"original_max_position_embeddings": reading.config["original_max_position_embeddings"]}
        rope = {"rope_theta": reading.config["rope_theta"], "llama_4_scaling_beta": growth} | period | scaling
        config |= {"model_type": "ministral3", "rope_scaling": None, "rope_parameters": rope}
    return config


def _correct(stored: Stored) -> Stored:
    """Ollama writes the keys of RoPE's scaling even for a model that has none, with empty values."""
    if stored.get("rope.scaling.type") in ("", "default"):
        stored = {key: value for key, value in stored.items() if not key.startswith("rope.scaling.")}
    return respelt(stored, _OLLAMA_SPELLINGS)


MISTRAL3 = Architecture("mistral", _read, _correct, interleaves_heads=True)
