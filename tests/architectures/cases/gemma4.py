"""Gemma 4. A case that is named after a published model has its settings, with fewer layers and heads, and narrower."""

from tests.architectures.harness import TINY, TOKENS, WINDOW, Case

FULL, SLIDING = "full_attention", "sliding_attention"
_TINY = TINY | {"model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 32, "sliding_window": WINDOW}
_TINY |= {"vocab_size_per_layer_input": TOKENS["vocab_size"], "hidden_size_per_layer_input": 8}
_EVERYTHING = _TINY | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True}
_EVERYTHING |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0}
# The last layer has no window in spite of this list, and two earlier layers of each type have KV.
_EVERYTHING |= {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING, SLIDING]}

_PUBLISHED = {
    "model_type": "gemma4_text",
    "attention_bias": False,
    "attention_dropout": 0.0,
    "dtype": "bfloat16",
    "enable_moe_block": False,
    "final_logit_softcapping": 30.0,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 64,
    "intermediate_size": 96,
    "expert_intermediate_size": None,
    "num_experts": None,
    "top_k_experts": None,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        SLIDING: {"rope_theta": 1e4, "rope_type": "default"},
    },
    "tie_word_embeddings": True,
    "use_cache": True,
    "vocab_size_per_layer_input": TOKENS["vocab_size"],
}
_SMALL = _PUBLISHED | {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256}
_SMALL |= {"attention_k_eq_v": False, "num_global_key_value_heads": None, "use_bidirectional_attention": None}
_SMALL |= {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
LARGE = _PUBLISHED | {"max_position_embeddings": 262144, "sliding_window": WINDOW, "hidden_size_per_layer_input": 0}
LARGE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
LARGE |= {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "num_kv_shared_layers": 0}
LARGE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "use_double_wide_mlp": False}

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 4}


def beside_towers(text_config, model_type="gemma4", vision_config=_VISION):
    tokens = {"boi_token_id": 255999, "boa_token_id": 256000, "image_token_id": 258880, "audio_token_id": 258881}
    tokens |= {"eoi_token_id": 258882, "eoa_token_index": 258883, "eoa_token_id": 258883, "video_token_id": 258884}
    parts = {"text_config": text_config, "vision_config": vision_config, "audio_config": None}
    return tokens | parts | {"model_type": model_type, "dtype": "bfloat16", "tie_word_embeddings": True}


def tame_scores(model):
    """Gemma 4 does not scale its scores down, and relies on small weights in its QK norms instead."""
    for name, weight in model.named_parameters():
        if name.endswith("k_norm.weight"):
            weight *= 2 * len(weight) ** -0.5


def case(config, **others):
    return Case(config, adjust=tame_scores, **others)


CASES = {
    "gemma4": case(_EVERYTHING),
    "gemma4-respelt": case(_EVERYTHING, respelt=True),
    "gemma4-defaults": case(_TINY | {"num_hidden_layers": 7, "num_global_key_value_heads": 1}),
    "gemma-4-E2B-it": case(
        beside_towers(_SMALL | {"num_attention_heads": 8, "num_key_value_heads": 1, "use_double_wide_mlp": True}),
        prompt_length=600,
    ),
    "gemma-4-31B-it": case(beside_towers(LARGE)),
    "gemma-4-12B-it": case(beside_towers(LARGE | {"model_type": "gemma4_unified_text"}, "gemma4_unified", None)),
}
