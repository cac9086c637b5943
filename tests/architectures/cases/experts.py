"""The families with experts and without latent attention. Cases are named as in `dense.py`.

A published model's case keeps its number of experts, and narrows them to `WIDTH`.
"""

from safetensors.torch import load_file, save_file

from tests.architectures.cases.dense import FULL, SLIDING, shrunk
from tests.architectures.cases.gemma4 import LARGE, beside_towers, tame_scores
from tests.architectures.harness import TINY, WINDOW, Case

WIDTH = 16
IN_MEMORY_LAYOUT = (("save_original_format", False),)  # experts are stacked, and have `transformers`' own names
_FEW = TINY | {"num_experts_per_tok": 3, "moe_intermediate_size": 40}
_ROUTER_LOSS = {"output_router_logits": False, "router_aux_loss_coef": 0.001}


def edit_tensors(folder, change):
    """`change` edits the dict of tensors in place."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def add_prediction_layer(folder):
    """The published GLM checkpoints have one more layer than their config counts."""

    def add(tensors):
        last = {name: tensor.clone() for name, tensor in tensors.items() if ".layers.1." in name}
        tensors |= {name.replace(".layers.1.", ".layers.2."): tensor for name, tensor in last.items()}
        tensors["model.layers.2.eh_proj.weight"] = tensors["lm_head.weight"].clone()

    edit_tensors(folder, add)


def reach_the_clamp(model):
    for layer in model.model.layers:
        experts = layer.mlp.experts
        experts.gate_up_proj *= 5 / experts.gate_up_proj.std() / experts.hidden_size**0.5
        experts.down_proj /= 16


def sharpen_gemmas_router(model):
    """Its input is divided by the root of the hidden size, which would leave all chosen experts about equal."""
    tame_scores(model)
    for layer in model.model.language_model.layers:
        layer.router.scale *= 8


_GLM = {"model_type": "glm4_moe", "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1000000}
_GLM |= {"head_dim": 128, "partial_rotary_factor": 0.5, "attention_bias": True, "rope_scaling": None}
_GLM |= {"n_group": 1, "topk_group": 1, "n_shared_experts": 1, "num_experts_per_tok": 8, "norm_topk_prob": True}
_GLM |= {"first_k_dense_replace": 1, "num_nextn_predict_layers": 1, "moe_intermediate_size": WIDTH}
_GPT_OSS_YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
_GPT_OSS_YARN |= {"original_max_position_embeddings": 4096}
_LAGUNA_YARN = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 4096}
_LAGUNA_YARN |= {"beta_slow": 1.0, "beta_fast": 64.0, "attention_factor": 1.0, "partial_rotary_factor": 0.5}
_LAGUNA_ROPES = {FULL: _LAGUNA_YARN, SLIDING: {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}}

CASES = {
    "qwen3_moe": Case(
        _FEW
        | {"model_type": "qwen3_moe", "num_experts": 6, "use_sliding_window": True, "sliding_window": WINDOW}
        | {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        respelt=True,
        save_options=IN_MEMORY_LAYOUT,
    ),
    "Qwen3-30B-A3B": Case(
        shrunk(2, 8, 1)
        | _ROUTER_LOSS
        | {"model_type": "qwen3_moe", "max_position_embeddings": 40960, "rms_norm_eps": 1e-6, "rope_theta": 1e6}
        | {"head_dim": 128, "attention_bias": False, "rope_scaling": None, "tie_word_embeddings": False}
        | {"use_sliding_window": False, "sliding_window": None, "max_window_layers": 48}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": WIDTH, "norm_topk_prob": True}
        | {"decoder_sparse_step": 1, "mlp_only_layers": []}
    ),
    "mixtral": Case(TINY | {"model_type": "mixtral", "sliding_window": WINDOW}, save_options=IN_MEMORY_LAYOUT),
    "Mixtral-8x7B-Instruct-v0.1": Case(
        shrunk(2, 4, 1)
        | _ROUTER_LOSS
        | {"model_type": "mixtral", "max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        | {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": None, "tie_word_embeddings": False}
    ),
    "glm4_moe": Case(
        _FEW
        | {"model_type": "glm4_moe", "num_hidden_layers": 4, "first_k_dense_replace": 2, "use_qk_norm": True}
        | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
        | {"routed_scaling_factor": 2.5, "norm_topk_prob": False},
        save_options=IN_MEMORY_LAYOUT,
    ),
    "GLM-4.5-Air": Case(
        shrunk(2, 12, 1) | _GLM | {"n_routed_experts": 128, "routed_scaling_factor": 1.0, "use_qk_norm": False},
        rewrite=add_prediction_layer,
    ),
    # Its experts are square, as the published ones are, so their shape can't show that they are transposed.
    "gpt_oss": Case(
        TINY | {"model_type": "gpt_oss", "intermediate_size": 64, "num_local_experts": 6},
        prompt_length=200,
        adjust=reach_the_clamp,
    ),
    "gpt-oss-20b": Case(
        {name: value for name, value in shrunk(2, 8, 1).items() if name != "torch_dtype"}
        | _ROUTER_LOSS
        | {"model_type": "gpt_oss", "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 150000}
        | {"head_dim": 64, "attention_bias": True, "initial_context_length": 4096, "rope_scaling": _GPT_OSS_YARN}
        | {"sliding_window": 128, "layer_types": [SLIDING, FULL], "tie_word_embeddings": False}
        | {"num_local_experts": 32, "num_experts_per_tok": 4, "experts_per_token": 4, "swiglu_limit": 7.0},
        prompt_length=200,
        adjust=reach_the_clamp,
    ),
    "laguna": Case(
        _FEW
        | {"model_type": "laguna", "num_hidden_layers": 3, "head_dim": 32, "gating": "per-element"}
        | {"sliding_window": WINDOW, "layer_types": [SLIDING, FULL, SLIDING], "attention_bias": True}
        | {"num_experts": 6, "shared_expert_intermediate_size": 24, "moe_router_logit_softcapping": 1.5},
        save_options=IN_MEMORY_LAYOUT,
    ),
    "Laguna-XS.2": Case(
        shrunk(3, 6, 1)
        | {"model_type": "laguna", "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "head_dim": 128}
        | {"gating": True, "sliding_window": WINDOW, "layer_types": [FULL, SLIDING, SLIDING]}
        | {"num_attention_heads_per_layer": [6, 8, 8], "attention_bias": False, "tie_word_embeddings": False}
        | {"rope_parameters": _LAGUNA_ROPES, "partial_rotary_factor": 0.5}
        | {"num_experts": 256, "num_experts_per_tok": 8, "mlp_layer_types": ["dense", "sparse", "dense"]}
        | {"moe_intermediate_size": WIDTH, "shared_expert_intermediate_size": WIDTH, "router_aux_loss_coef": 0.0}
        | {"moe_routed_scaling_factor": 2.5, "moe_apply_router_weight_on_input": False}
    ),
    "gemma-4-26B-A4B-it": Case(
        beside_towers(
            LARGE | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": WIDTH}
        ),
        adjust=sharpen_gemmas_router,
    ),
}
