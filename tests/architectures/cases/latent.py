"""The families with latent attention.

A case that is named after a published model has that model's settings, but for what `_SHRUNK` lists.
"""

import torch
from safetensors.torch import load_file, save_file

from tests.architectures.harness import TINY, Case

_SHRUNK = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
_SHRUNK |= {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 16}
_PUBLISHED = _SHRUNK | {"attention_bias": False, "attention_dropout": 0.0, "hidden_act": "silu"}
_PUBLISHED |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "norm_topk_prob": True, "topk_method": "noaux_tc"}
_PUBLISHED |= {"tie_word_embeddings": False, "torch_dtype": "bfloat16"}
_DEEPSEEK = _PUBLISHED | {"model_type": "deepseek_v3", "qk_nope_head_dim": 128, "v_head_dim": 128}
_DEEPSEEK |= {"scoring_func": "sigmoid", "moe_layer_freq": 1, "ep_size": 1, "n_shared_experts": 1}
_MOONSHOT = _DEEPSEEK | {"n_group": 1, "topk_group": 1, "rope_theta": 50000.0, "num_nextn_predict_layers": 0}
_MOONSHOT |= {"aux_loss_alpha": 0.001, "seq_aux": True, "pretraining_tp": 1}
_YARN = {"type": "yarn", "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}

# No two of these sizes are equal, and some are no multiple of a vector.
SMALL = TINY | {"num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": 40, "kv_lora_rank": 32}
SMALL |= {"qk_rope_head_dim": 12, "qk_nope_head_dim": 20, "v_head_dim": 24}
SMALL |= {"moe_intermediate_size": 48, "n_routed_experts": 8, "num_experts_per_tok": 3}


def add_prediction_layer(folder):
    """The published files have one more layer, whose tensors need not even have a decoder layer's shapes here."""
    tensors = load_file(file := folder / "model.safetensors")
    for module in ("enorm", "hnorm", "eh_proj", "embed_tokens", "shared_head.head", "self_attn.kv_b_proj"):
        tensors[f"model.layers.2.{module}.weight"] = torch.full((3,), torch.nan)
    save_file(tensors, file)


def shrink_latents(model):
    """Only on small values does it show which epsilon the inner norms use."""
    for layer in model.model.layers:
        layer.self_attn.q_a_proj.weight *= 0.01
        layer.self_attn.kv_a_proj_with_mqa.weight[: model.config.kv_lora_rank] *= 0.01


def rename_type(folder):
    file = folder / "config.json"
    file.write_text(file.read_text().replace('"deepseek_v3"', '"kimi_k2"'))


CASES = {
    "deepseek_v3": Case(
        SMALL
        | {"model_type": "deepseek_v3", "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
        | {"attention_bias": True, "rope_interleave": False}
        | {"rope_scaling": _YARN | {"factor": 8, "original_max_position_embeddings": 64, "mscale_all_dim": 0.6}},
        respelt=True,
    ),
    "deepseek_v3-dense": Case(SMALL | {"model_type": "deepseek_v3"}),  # by default the first three layers are
    "DeepSeek-V3": Case(
        _DEEPSEEK
        | {"q_lora_rank": 1536, "max_position_embeddings": 163840, "rms_norm_eps": 1e-6, "rope_theta": 10000}
        | {"rope_scaling": _YARN | {"factor": 40, "beta_fast": 32, "beta_slow": 1}, "num_nextn_predict_layers": 1}
        | {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
        | {"routed_scaling_factor": 2.5},
        rewrite=add_prediction_layer,
    ),
    "Kimi-K2-Instruct": Case(
        _MOONSHOT
        | {"q_lora_rank": 1536, "max_position_embeddings": 131072, "rms_norm_eps": 1e-6}
        | {"rope_scaling": _YARN | {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0}}
        | {"n_routed_experts": 384, "num_experts_per_tok": 8, "routed_scaling_factor": 2.827},
        rewrite=rename_type,
    ),
    "Moonlight-16B-A3B": Case(
        _MOONSHOT
        | {"q_lora_rank": None, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "n_shared_experts": 2}
        | {"n_routed_experts": 64, "num_experts_per_tok": 6, "routed_scaling_factor": 2.446}
    ),
    "glm4_moe_lite": Case(
        SMALL | {"model_type": "glm4_moe_lite", "q_lora_rank": None, "mlp_layer_types": ["sparse", "dense"]},
        respelt=True,
    ),
    "GLM-4.7-Flash": Case(
        _PUBLISHED
        | {"model_type": "glm4_moe_lite", "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
        | {"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "num_nextn_predict_layers": 1}
        | {"rope_theta": 1000000, "rope_scaling": None, "partial_rotary_factor": 1.0}
        | {"n_routed_experts": 64, "num_experts_per_tok": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
        | {"routed_scaling_factor": 1.8},
        adjust=shrink_latents,
        rewrite=add_prediction_layer,
    ),
}
