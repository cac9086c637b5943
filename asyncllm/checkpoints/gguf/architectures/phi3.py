"""Phi-3 and Phi-4."""

from asyncllm.checkpoints.gguf.architectures.architecture import Architecture, Config, Reading, Stored


def _read(reading: Reading) -> Config:
    return {"partial_rotary_factor": reading.rotary_share(), "sliding_window": reading.window()}


def _correct(stored: Stored) -> Stored:
    """The first files of Phi-3 mini and medium with 4096 positions were made before converters recorded the window."""
    is_4k = stored.get("block_count") in (32, 40) and stored.get("context_length") == 4096
    return {"attention.sliding_window": 2047, **stored} if is_4k else stored


PHI3 = Architecture("phi3", _read, _correct)
