"""The families with recurrent layers. Cases are named as in `dense.py`.

A published model's case keeps how many value heads share a key head, and the size of both.
"""

import math

import torch

from tests.architectures.cases.dense import FULL, shrunk
from tests.architectures.cases.experts import IN_MEMORY_LAYOUT, WIDTH, edit_tensors
from tests.architectures.harness import TINY, Case

CONV, LINEAR = "conv", "linear_attention"


def remember_for_long(model):
    """Seeded decays would halve a state with each token. These take from about 1,000 tokens to 10, by head."""
    for name, rates in model.named_parameters():
        if name.endswith("A_log"):
            rates += torch.linspace(math.log(1e-3), math.log(1e-1), len(rates))


def flatten_the_router(model):
    """Makes every expert's score about 1e-6, so that what LFM2 adds to their sum matters.

    The router has no bias, so each token is given one large element for it to read.
    """
    model.model.embed_tokens.weight[:, 0] += 30
    for layer in model.model.layers:
        layer.ffn_norm.weight[0] = 0.9
        layer.feed_forward.gate.weight[:, 0] -= 1.9


def add_drafting_layer(folder):
    """The published checkpoints have tensors under `mtp.`, which `transformers` neither loads nor saves."""
    edit_tensors(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.full((4, 8), 0.5)}))


def beside_images(text_config, tied):
    model_type = text_config["model_type"].removesuffix("_text")
    vision = {"model_type": model_type, "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"patch_size": 2, "num_position_embeddings": 4, "out_hidden_size": text_config["hidden_size"]}
    config = {"model_type": model_type, "text_config": text_config, "vision_config": vision}
    config |= {"image_token_id": 248056, "video_token_id": 248057, "tie_word_embeddings": tied}
    return config | {"vision_start_token_id": 248053, "vision_end_token_id": 248054}


def without(config, *names):
    return {name: value for name, value in config.items() if name not in names}


def qwen(config, **others):
    return Case(config, adjust=remember_for_long, **others)


def _published_lfm2(**own):
    config = without(shrunk(3, 4, 1, hidden=256), "hidden_act", "attention_dropout", "intermediate_size")
    config |= {"max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6}
    return config | {"conv_L_cache": 3, "conv_bias": False} | own


def _published_qwen(heads, kv_heads, value_heads, **own):
    config = shrunk(2, heads, kv_heads, hidden=64) | {"max_position_embeddings": 262144, "rms_norm_eps": 1e-6}
    config |= {"head_dim": 256, "attention_bias": False, "mlp_only_layers": [], "full_attention_interval": 2}
    config |= {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    return config | {"linear_num_key_heads": 2, "linear_num_value_heads": value_heads} | own


_TINY = TINY | {"num_hidden_layers": 3, "max_position_embeddings": 4096}
_FEW = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
# The last layer is recurrent, and a key is not as long as a value.
_DELTA = _TINY | {"layer_types": [LINEAR, FULL, LINEAR], "head_dim": 32}
_DELTA |= {"linear_num_key_heads": 2, "linear_key_head_dim": 16, "linear_num_value_heads": 4}
_DELTA |= {"linear_value_head_dim": 24}
_DELTA_EXPERTS = _DELTA | _FEW | {"shared_expert_intermediate_size": 64}
_LFM2 = _TINY | {"layer_types": [CONV, FULL, CONV]}

_MROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
_QWEN3_5 = {"layer_types": [LINEAR, FULL], "attn_output_gate": True, "mamba_ssm_dtype": "float32"}
_QWEN3_5 |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
_QWEN3_5 |= {"rope_parameters": _MROPE | {"rope_type": "default", "rope_theta": 10000000}}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
_NARROW = {"moe_intermediate_size": WIDTH, "shared_expert_intermediate_size": WIDTH, "router_aux_loss_coef": 0.001}

CASES = {
    "lfm2": Case(_LFM2 | {"model_type": "lfm2", "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.3}),
    "lfm2-biased": Case(
        _LFM2
        | {"model_type": "lfm2", "conv_bias": True, "conv_L_cache": 5, "block_ffn_dim_multiplier": 1.0}
        | {"block_auto_adjust_ff_dim": False, "tie_embedding": False, "norm_eps": 0.01}
    ),
    "LFM2-1.2B": Case(
        _published_lfm2(model_type="lfm2", full_attn_idxs=[1], num_heads=4, use_pos_enc=True, block_dim=256)
        | {"block_ff_dim": 400, "block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0}
        | {"block_multiple_of": 256, "block_norm_eps": 1e-5, "block_use_swiglu": True, "conv_dim": 256}
    ),
    "lfm2_moe": Case(
        _LFM2 | _FEW | {"model_type": "lfm2_moe", "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    ),
    "lfm2_moe-unbiased": Case(
        _LFM2
        | _FEW
        | {"model_type": "lfm2_moe", "num_dense_layers": 0, "use_expert_bias": False, "tie_word_embeddings": False},
        adjust=flatten_the_router,
        save_options=IN_MEMORY_LAYOUT,
    ),
    "LFM2-8B-A1B": Case(
        _published_lfm2(model_type="lfm2_moe", layer_types=[CONV, CONV, FULL], intermediate_size=96)
        | {"num_dense_layers": 2, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": WIDTH}
        | {"use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1.0}
    ),
    "qwen3_5": qwen(_DELTA | {"model_type": "qwen3_5_text"}),
    "qwen3_5-respelt": qwen(
        without(_DELTA, "layer_types")
        | {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "attention_bias": True, "linear_conv_kernel_dim": 2}
        | {"rope_parameters": _YARN | {"partial_rotary_factor": 0.5}, "rms_norm_eps": 0.01},
        respelt=True,
    ),
    "Qwen3.5-0.8B": qwen(
        beside_images(
            _published_qwen(4, 1, 2, model_type="qwen3_5_text", tie_word_embeddings=True, **_QWEN3_5), tied=True
        ),
        rewrite=add_drafting_layer,
    ),
    "qwen3_5_moe": qwen(_DELTA_EXPERTS | {"model_type": "qwen3_5_moe_text"}),
    "Qwen3.5-35B-A3B": qwen(
        beside_images(
            without(_published_qwen(8, 1, 4, model_type="qwen3_5_moe_text", **_QWEN3_5), "intermediate_size")
            | {"num_experts": 256, "num_experts_per_tok": 8, **_NARROW},
            tied=False,
        ),
        save_options=IN_MEMORY_LAYOUT,
    ),
    "qwen3_next": qwen(
        _DELTA_EXPERTS | {"model_type": "qwen3_next", "mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "Qwen3-Next-80B-A3B-Instruct": qwen(
        _published_qwen(8, 1, 4, model_type="qwen3_next", partial_rotary_factor=0.25, rope_theta=10000000)
        | {"rope_scaling": None, "use_sliding_window": False, "tie_word_embeddings": False, "decoder_sparse_step": 1}
        | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True, **_NARROW},
        save_options=IN_MEMORY_LAYOUT,
    ),
}
