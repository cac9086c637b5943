"""Tiny seeded checkpoints of each family, saved by `transformers` itself. Windows are far shorter than the prompts."""

import json

import torch

from tests.tiny_models import write_tiny_llama

_SIZES = {"vocab_size": 259, "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
_GEMMA = _SIZES | {"head_dim": 64, "sliding_window": 24, "query_pre_attn_scalar": 40}
_LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + index / 24 for index in range(24)],
    "long_factor": [1.0 + index for index in range(24)],
}
# config.json as each family's own checkpoints spell it, without what they leave to defaults.
CONFIGS = {
    "llama": _SIZES | {"model_type": "llama"},
    "mistral": _SIZES | {"model_type": "mistral", "sliding_window": 24},
    "mistral without a window": _SIZES | {"model_type": "mistral", "sliding_window": None},
    "qwen2": _SIZES | {"model_type": "qwen2", "sliding_window": 24, "tie_word_embeddings": True},
    "qwen2 with a window": _SIZES
    | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "qwen3": _SIZES | {"model_type": "qwen3", "rope_theta": 1e6},
    "gemma2": _GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": _GEMMA
    | {
        "model_type": "gemma3_text",
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": _SIZES | {"model_type": "phi3", "sliding_window": 24},
    "phi4 mini": _SIZES
    | {"model_type": "phi3", "partial_rotary_factor": 0.75, "original_max_position_embeddings": 512}
    | {"max_position_embeddings": 2048, "rope_scaling": _LONGROPE, "tie_word_embeddings": True},
    "gpt2": {"model_type": "gpt2", "vocab_size": 259, "n_embd": 128, "n_layer": 2, "n_head": 2, "n_positions": 512},
}


def randomize(model, seed=0):
    """Give every parameter a value that is large enough for a mistake in its use to change the logits."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator) * 0.12
            parameter.copy_(noise + (parameter if parameter.dim() == 1 else 0))
    return model


def write_family(folder, name, dtype=torch.float32, respelt=False, **overrides):
    """config.json is spelt as in CONFIGS, or with `respelt` as the installed `transformers` saves it."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = CONFIGS[name] | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config |= {"dtype": str(dtype).removeprefix("torch.")} | overrides
    file = write_tiny_llama(folder) / "config.json"  # for its tokenizer
    file.write_text(json.dumps(config))
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    randomize(model).to(dtype).save_pretrained(folder)
    if not respelt:
        file.write_text(json.dumps(config | {"architectures": [type(model).__name__]}))
    return file.parent
