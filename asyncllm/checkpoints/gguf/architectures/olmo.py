"""`olmo2` is also OLMo 3, if it has a window."""

from asyncllm.checkpoints.gguf.architectures.architecture import Architecture, Config, Reading


def _read(reading: Reading) -> Config:
    if not (window := reading.window()):
        return {}
    config = {"model_type": "olmo3", "sliding_window": window, "layer_types": reading.layer_types(4)}
    return config | reading.ropes_by_layer_type({}, {})


OLMO2 = Architecture("olmo2", _read)
