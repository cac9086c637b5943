"""Makes a published GGUF file look like one that llama.cpp's converter writes today, for the text model alone."""

import logging

from asyncllm.checkpoints.gguf.architectures import ARCHITECTURES
from asyncllm.checkpoints.gguf.file import GgufFile

logger = logging.getLogger(__name__)

# Ollama keeps the encoders of images and sound in the model's own file. Requests can contain neither.
_TOWER_TENSORS = ("v.", "a.", "mm.")
_TOWER_KEYS = ("vision.", "vision_", "audio.", "mm.", "image_token_", "spatial_merge_size")


def corrected(file: GgufFile) -> GgufFile:
    if (architecture := ARCHITECTURES.get(name := str(file.metadata.get("general.architecture")))) is None:
        return file
    prefix = f"{name}."
    stored = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    settings = {key: value for key, value in architecture.correct(stored).items() if not key.startswith(_TOWER_KEYS)}
    if assumed := [f"{prefix}{key} = {value!r:.20}" for key, value in settings.items() if key not in stored]:
        logger.info("%s lacks settings that its model is known to have. Using %s", file.path, ", ".join(assumed))
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith(prefix)}
    tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(_TOWER_TENSORS)}
    return GgufFile(file.path, metadata | {prefix + key: value for key, value in settings.items()}, tensors)
