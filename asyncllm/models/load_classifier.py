"""Reads a classifier's head."""

import torch

from asyncllm.checkpoints.source import WeightSource, decoded
from asyncllm.models.classifier import Classifier, Floats
from asyncllm.models.config import ModelConfig

DECODER_HEAD = "score"


def load_classifier(config: ModelConfig, source: WeightSource) -> Classifier | None:
    """`source` must not round its weights. None if the model is no classifier."""
    if config.classifier is None:
        return None
    hidden, labels, names = config.hidden_size, len(config.classifier.labels), config.family.encoder

    def read(name: str, *shape: int) -> Floats:
        return torch.cat([slab.to("cpu", torch.float32) for slab in source.read(name, shape)]).numpy()

    def layer(module: str, outputs: int) -> tuple[Floats, Floats | None]:
        codes = source.quantized(module, outputs, hidden)
        weight = torch.cat(list(decoded(codes, hidden))).numpy() if codes else read(f"{module}.weight", outputs, hidden)
        return weight, read(f"{module}.bias", outputs) if names else None

    modules = zip(names.classifier, (hidden, labels), strict=True) if names else [(DECODER_HEAD, labels)]
    return Classifier(config.classifier, [layer(module, outputs) for module, outputs in modules])
