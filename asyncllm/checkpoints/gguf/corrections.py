"""Corrects the settings that much-used GGUF files lack or have wrong. Such a model is recognized by its sizes."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from asyncllm.checkpoints.gguf.file import GgufFile

logger = logging.getLogger(__name__)

Settings = Mapping[str, Any]  # an architecture's keys, without its name in front

# Llama 3 8B and the later versions of Mistral 7B have these sizes too. They have no window, and a larger RoPE base.
_MISTRAL_7B = {"block_count": 32, "embedding_length": 4096, "feed_forward_length": 14336, "attention.head_count_kv": 8}
_GEMMA3_1B_LAYERS, _GEMMA3_LARGER_LAYERS = 26, (34, 48, 62)
# llama.cpp's converter writes neither of these. Ollama's writes at least one.
_OLLAMA_KEYS = ("mm.tokens_per_image", "rope.local.freq_base")
_OLLAMA_SPELLINGS = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}


def corrected(file: GgufFile) -> GgufFile:
    if (correct := _CORRECTIONS.get(architecture := str(file.metadata.get("general.architecture")))) is None:
        return file
    prefix = f"{architecture}."
    stored = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    settings = correct(stored)
    if assumed := [f"{prefix}{key} = {value!r:.20}" for key, value in settings.items() if key not in stored]:
        logger.info("%s lacks settings that its model is known to have. Using %s", file.path, ", ".join(assumed))
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith(prefix)}
    # Ollama keeps Gemma 3's vision encoder in the model's own file. We serve only text.
    vision = ("v.", "mm.") if architecture == "gemma3" else ()
    tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(vision)}
    return GgufFile(file.path, metadata | {prefix + key: value for key, value in settings.items()}, tensors)


def _llama(stored: Settings) -> Settings:
    """No converter records the sliding window of Mistral 7B v0.1, or of its fine-tunes, such as Zephyr."""
    has_first_rope = stored.get("rope.freq_base", 10000) == 10000 and "rope.scaling.factor" not in stored
    is_first_mistral = has_first_rope and _MISTRAL_7B.items() <= stored.items()
    return {"attention.sliding_window": 4096, **stored} if is_first_mistral else stored


def _phi3(stored: Settings) -> Settings:
    """The first files of Phi-3 mini and medium with 4096 positions were made before converters recorded the window."""
    is_4k = stored.get("block_count") in (32, 40) and stored.get("context_length") == 4096
    return {"attention.sliding_window": 2047, **stored} if is_4k else stored


def _gemma3(stored: Settings) -> Settings:
    """Ollama's files leave out what Ollama itself has built in."""
    if not any(key in stored for key in _OLLAMA_KEYS):
        return stored
    settings: dict[str, Any] = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    if stored.get("block_count") in _GEMMA3_LARGER_LAYERS:
        settings["rope.scaling.factor"] = 8.0
    for key, value in stored.items():
        if not key.startswith(("vision.", "mm.")):
            settings[_OLLAMA_SPELLINGS.get(key, key)] = value
    if stored.get("block_count") == _GEMMA3_1B_LAYERS:  # its file has Gemma 2's soft cap, which Ollama ignores
        settings.pop("final_logit_softcapping", None)
    return settings


_CORRECTIONS: dict[str, Callable[[Settings], Settings]] = {"llama": _llama, "phi3": _phi3, "gemma3": _gemma3}
