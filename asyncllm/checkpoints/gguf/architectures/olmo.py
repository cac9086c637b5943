"""`olmo2` is also OLMo 3, if it has a window."""

from asyncllm.checkpoints.gguf.architectures.architecture import Architecture, Config, Reading, Stored, respelt


def _read(reading: Reading) -> Config:
    if not (window := reading.window()):
        return {}
    config = {"model_type": "olmo3", "sliding_window": window, "layer_types": reading.layer_types(4)}
    return config | reading.ropes_by_layer_type({}, {})


def _correct(stored: Stored) -> Stored:
    """Most files of OLMo 3 have YaRN's whole gain under the name of a further factor, so llama.cpp applies it twice."""
    is_yarn = stored.get("rope.scaling.type") == "yarn"
    return respelt(stored, {"rope.scaling.attn_factor": "rope.scaling.yarn_attn_factor"}) if is_yarn else stored


OLMO2 = Architecture("olmo2", _read, _correct)
