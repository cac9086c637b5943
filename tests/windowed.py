"""Tiny models with several cache groups, and a pool that turns every block that nobody has into NaNs."""

import json
import weakref

from tests.promises.stored import write_windowed
from tests.tiny_models import write_tiny_llama

WINDOW = 40
_FULL, _SLIDING = "full_attention", "sliding_attention"
# Its full layers have fewer and larger heads than the others, and its last two layers read earlier layers' KV.
_GEMMA4 = {
    "model_type": "gemma4_text",
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 64,
    "hidden_size_per_layer_input": 0,
    "num_hidden_layers": 6,
    "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _SLIDING, _FULL],
    "num_kv_shared_layers": 2,
    "sliding_window": WINDOW,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "head_dim": 8,
    "global_head_dim": 48,
    "max_position_embeddings": 512,
}


def write_model(folder, name, **overrides):
    """Returns the arguments of an engine for it."""
    if name == "gemma4":
        (write_tiny_llama(folder) / "config.json").write_text(json.dumps(_GEMMA4 | overrides))
        return {"model": str(folder), "load_format": "dummy", "dtype": "bfloat16"}
    sizes = {"num_hidden_layers": 7, "sliding_window": WINDOW, "max_position_embeddings": 512}
    return {"model": str(write_windowed(folder, name, **sizes | overrides)), "dtype": "bfloat16"}


def poison(llm):
    """From now on a block is NaN when it is given out, and while it is free. This needs the CPU back end."""
    pool = llm._core.scheduler.blocks
    take_one, cache_or_free = pool._take_one, pool._cache_or_free
    # Or closed engines would keep their pools mapped until they are collected, and a later test's fork could fail.
    weak_data = weakref.ref(llm._core._executor.runner.kv.caches[0].data)

    def take_poisoned():
        weak_data()[block := take_one()] = float("nan")
        return block

    def poison_if_free(block):
        cache_or_free(block)
        if block not in pool._cached and (data := weak_data()) is not None:
            data[block] = float("nan")

    pool._take_one, pool._cache_or_free = take_poisoned, poison_if_free
    return llm
