"""The families without experts, other than Gemma 4.

A case that is named after a published model has that model's settings, with fewer layers and what `shrunk` lists.
The others leave all that they can to the family's defaults, or turn on what no published model does.
"""

import json

from tests.architectures.harness import TINY, WINDOW, Case

FULL, SLIDING = "full_attention", "sliding_attention"
_COMMON = {"attention_dropout": 0.0, "hidden_act": "silu", "initializer_range": 0.02, "use_cache": True}
_COMMON |= {"torch_dtype": "bfloat16"}


def shrunk(layers, heads, kv_heads, hidden=128):
    """The callers keep the published size of a head, and how many query heads share a KV head."""
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return _COMMON | sizes | {"hidden_size": hidden, "intermediate_size": 96}


def beside_images(text_config, **others):
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "head_dim": 8, "image_size": 28, "patch_size": 14}
    config = {"model_type": "mistral3", "image_token_index": 10, "multimodal_projector_bias": False}
    config |= {"projector_hidden_act": "gelu", "spatial_merge_size": 2, "vision_feature_layer": -1}
    return config | {"text_config": text_config, "vision_config": vision, "dtype": "bfloat16"} | others


def leave_tying_unsaid(folder):
    """The published config has no such setting, though it defaults to true and the model has a head of its own."""
    config = json.loads((folder / "config.json").read_text())
    del config["tie_word_embeddings"]
    (folder / "config.json").write_text(json.dumps(config))


def ministral3_rope(trained):
    yarn = {"rope_type": "yarn", "type": "yarn", "rope_theta": 1e6, "factor": 16.0, "beta_fast": 32.0, "beta_slow": 1.0}
    yarn |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
    return {"rope_parameters": yarn | {"original_max_position_embeddings": trained}}


_MISTRAL = {"head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None}
_OLMO = {"attention_bias": False, "rms_norm_eps": 1e-6, "rope_theta": 500000, "tie_word_embeddings": False}
_OLMO3_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192, "beta_fast": 32}
_OLMO3_YARN |= {"beta_slow": 1, "attention_factor": 1.2079441541679836}
_OLMO3 = shrunk(4, 2, 2, hidden=256) | _OLMO | {"model_type": "olmo3", "max_position_embeddings": 65536}
_OLMO3 |= {"rope_scaling": _OLMO3_YARN, "sliding_window": WINDOW, "layer_types": [SLIDING] * 3 + [FULL]}

CASES = {
    "Ministral-8B-Instruct-2410": Case(
        shrunk(4, 4, 1)
        | _MISTRAL
        | {"model_type": "ministral", "max_position_embeddings": 32768, "rope_theta": 1e8, "tie_word_embeddings": False}
        | {"sliding_window": WINDOW, "layer_types": [FULL] + [SLIDING] * 3}
    ),
    "ministral3": Case(TINY | {"model_type": "ministral3", "sliding_window": WINDOW} | ministral3_rope(trained=32)),
    "ministral3-defaults": Case(TINY | {"model_type": "ministral3"}),
    "Ministral-3-3B-Instruct-2512": Case(
        beside_images(
            shrunk(2, 4, 1)
            | _MISTRAL
            | {"model_type": "ministral3", "max_position_embeddings": 262144, "tie_word_embeddings": True}
            | ministral3_rope(trained=16384)
        )
    ),
    "Mistral-Small-3.1-24B-Instruct-2503": Case(
        beside_images(
            shrunk(2, 4, 1)
            | _MISTRAL
            | {"model_type": "mistral", "max_position_embeddings": 131072, "rope_theta": 1e9},
            tie_word_embeddings=False,
        ),
        rewrite=leave_tying_unsaid,
    ),
    # `transformers` ties the head by the outer setting, saves the inner one as false, and uses the newer prefix.
    "mistral3-respelt": Case(
        beside_images(TINY | {"model_type": "ministral", "head_dim": 16, "sliding_window": WINDOW}),
        respelt=True,
        save_options=(("save_original_format", False),),
    ),
    "granite": Case(TINY | {"model_type": "granite", "attention_bias": True, "mlp_bias": True}),
    "granite-3.3-2b-instruct": Case(
        shrunk(2, 4, 1, hidden=256)
        | {"model_type": "granite", "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e7}
        | {"attention_multiplier": 0.015625, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
        | {"logits_scaling": 8.0, "attention_bias": False, "mlp_bias": False, "rope_scaling": None}
        | {"tie_word_embeddings": True}
    ),
    "olmo2": Case(TINY | {"model_type": "olmo2", "attention_bias": True}),
    "OLMo-2-0425-1B-Instruct": Case(
        shrunk(2, 2, 2, hidden=256)
        | _OLMO
        | {"model_type": "olmo2", "max_position_embeddings": 4096, "rope_scaling": None}
    ),
    "olmo3": Case(TINY | {"model_type": "olmo3", "num_hidden_layers": 5, "sliding_window": WINDOW}),
    "Olmo-3-7B-Instruct": Case(_OLMO3),
    "olmo3-respelt": Case(_OLMO3 | {"hidden_size": 64}, respelt=True),
    "smollm3": Case(
        TINY
        | {"model_type": "smollm3", "num_hidden_layers": 3, "no_rope_layer_interval": 2}
        | {"use_sliding_window": True, "sliding_window": WINDOW}
    ),
    "SmolLM3-3B": Case(
        shrunk(5, 4, 1, hidden=512)
        | {"model_type": "smollm3", "max_position_embeddings": 65536, "rms_norm_eps": 1e-6, "rope_theta": 5e6}
        | {"no_rope_layer_interval": 4, "no_rope_layers": [1, 1, 1, 0, 1], "layer_types": [FULL] * 5}
        | {"use_sliding_window": False, "sliding_window": None, "max_window_layers": 28, "rope_scaling": None}
        | {"attention_bias": False, "mlp_bias": False, "pretraining_tp": 2, "tie_word_embeddings": True}
    ),
    "glm4": Case(TINY | {"model_type": "glm4"}),
    "GLM-4-32B-0414": Case(
        shrunk(2, 24, 1)
        | {"model_type": "glm4", "max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "rope_theta": 10000.0}
        | {"head_dim": 128, "partial_rotary_factor": 0.5, "attention_bias": False, "tie_word_embeddings": False}
    ),
}
