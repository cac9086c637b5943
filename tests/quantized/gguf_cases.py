"""The models that test_gguf_architectures.py converts. They set all that a GGUF file can record, and no more."""

import json

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models

from tests.architectures.cases import CASES as ARCHITECTURES
from tests.architectures.cases.experts import edit_tensors, sharpen_gemmas_router
from tests.architectures.cases.gemma4 import beside_towers, tame_scores
from tests.architectures.cases.hybrid import CONV, LINEAR, beside_images, remember_for_long
from tests.architectures.harness import TINY, TOKENS, WINDOW, Case, engine_args
from tests.oracle import run_together, scored_tokens

FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "beta_fast": 16.0}
EXPERTS = TINY | {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "rope_theta": 5000.0, "rms_norm_eps": 1e-3}
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "n_shared_experts": 2, "routed_scaling_factor": 1.7}
GROUPS |= {"first_k_dense_replace": 1}
# The K types need rows of whole 256s.
QWEN3_MOE = EXPERTS | {"model_type": "qwen3_moe", "hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
QWEN3_MOE |= {"num_experts": 3, "norm_topk_prob": True}
LAGUNA = EXPERTS | {"model_type": "laguna", "head_dim": 16, "num_experts": 5, "shared_expert_intermediate_size": 64}
LAGUNA |= {"moe_routed_scaling_factor": 2.5, "moe_intermediate_size": 64}
LAGUNA_ROPES = {
    FULL: YARN | {"rope_theta": 5e4, "partial_rotary_factor": 0.5, "attention_factor": 1.5},
    SLIDING: {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 1.0},
}
LATENT = EXPERTS | GROUPS | {"num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": 96, "kv_lora_rank": 64}
LATENT |= {"qk_rope_head_dim": 12, "qk_nope_head_dim": 32, "v_head_dim": 24, "hidden_size": 96}
PREDICTS = {"num_nextn_predict_layers": 1}
GEMMA4 = TINY | {"model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 32, "sliding_window": WINDOW}
GEMMA4 |= {
    "vocab_size_per_layer_input": TOKENS["vocab_size"],
    "final_logit_softcapping": 3.0,
    "moe_intermediate_size": None,
}
GEMMA4 |= {
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "rope_theta": 200.0, "partial_rotary_factor": 0.375},
        SLIDING: {"rope_type": "default", "rope_theta": 3000.0},
    }
}
SMALL_GEMMA4 = GEMMA4 | {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}
SMALL_GEMMA4 |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32}
LARGE_GEMMA4 = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 64}
LFM2 = TINY | {"num_hidden_layers": 3, "layer_types": [CONV, FULL, CONV], "conv_L_cache": 3, "norm_eps": 1e-3}
LFM2 |= {"rope_theta": 5000.0}
LFM2_WIDTH = {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.3, "block_multiple_of": 32}
FEW_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# Tiling these value heads is not its own inverse. llama.cpp needs keys and values of one size.
DELTA_NET = TINY | {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR], "head_dim": 32, "rms_norm_eps": 1e-3}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 8, "linear_conv_kernel_dim": 4}
DELTA_NET |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
DELTA_EXPERTS = DELTA_NET | FEW_EXPERTS | {"shared_expert_intermediate_size": 64}
MROPE = {"rope_type": "default", "rope_theta": 5e3, "partial_rotary_factor": 0.5}
MROPE |= {"mrope_interleaved": True, "mrope_section": [3, 3, 2]}


def add_prediction_layer(folder):
    """GLM's converters keep this layer, which is like the last one but for a few more modules."""

    def add(tensors):
        tensors |= {name.replace("s.1.", "s.2.", 1): -one for name, one in tensors.items() if ".layers.1." in name}
        hidden = len(tensors["model.norm.weight"])
        for module, shape in {"enorm": [hidden], "hnorm": [hidden], "eh_proj": [hidden, 2 * hidden]}.items():
            tensors[f"model.layers.2.{module}.weight"] = torch.ones(shape)

    edit_tensors(folder, add)


def add_qwens_prediction_layer(folder):
    """The converter expects one. It is like a layer with attention, but for a few more modules."""

    def add(tensors):
        of_layer = {name.partition(".layers.1.")[2]: one for name, one in tensors.items() if ".layers.1." in name}
        tensors |= {f"mtp.layers.0.{name}": -one for name, one in of_layer.items()}
        hidden = len(of_layer["input_layernorm.weight"])
        tensors["mtp.fc.weight"] = torch.ones(hidden, 2 * hidden)
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            tensors[f"mtp.{norm}.weight"] = torch.ones(hidden)

    edit_tensors(folder, add)


def qwen_hybrid(config):
    return Case(config, adjust=remember_for_long, rewrite=add_qwens_prediction_layer)


def add_unread_projections(folder):
    """The published checkpoints have these in the layers that read another's KV."""

    def add(tensors):
        for module in ("k_proj", "v_proj", "k_norm"):
            for layer in (3, 4):
                name = "model.layers.{}.self_attn." + f"{module}.weight"
                tensors[name.format(layer)] = -tensors[name.format(layer - 2)]

    edit_tensors(folder, add)


HYBRIDS = {
    "lfm2": Case(LFM2 | LFM2_WIDTH | {"model_type": "lfm2", "tie_word_embeddings": False}),
    "lfm2_moe": Case(LFM2 | FEW_EXPERTS | {"model_type": "lfm2_moe", "num_dense_layers": 1}),
    "qwen3_5": qwen_hybrid(DELTA_NET | {"model_type": "qwen3_5_text", "hidden_size": 256, "rope_parameters": MROPE}),
    "qwen3_5_moe": qwen_hybrid(
        beside_images(
            {name: value for name, value in DELTA_EXPERTS.items() if name != "intermediate_size"}
            | {"model_type": "qwen3_5_moe_text", "rope_parameters": MROPE},
            tied=False,
        )
    ),
    "qwen3_next": qwen_hybrid(DELTA_EXPERTS | {"model_type": "qwen3_next", "hidden_size": 256, "rope_theta": 5000.0}),
}
CASES = {
    name: ARCHITECTURES[name]
    for name in (
        *("Ministral-3-3B-Instruct-2512", "Mistral-Small-3.1-24B-Instruct-2503", "granite-3.3-2b-instruct", "granite"),
        *("olmo2", "Olmo-3-7B-Instruct", "SmolLM3-3B", "glm4"),
        "Moonlight-16B-A3B",
    )
} | {
    "ministral3": Case(
        TINY
        | {"model_type": "ministral3", "head_dim": 16}
        | {
            "rope_parameters": YARN
            | {"rope_theta": 5e3, "mscale": 1, "mscale_all_dim": 0.6, "llama_4_scaling_beta": 0.3}
        }
    ),
    "qwen3_moe": Case(QWEN3_MOE),
    "mixtral": Case(TINY | {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2}),
    "gpt_oss": Case(
        TINY
        | {"model_type": "gpt_oss", "head_dim": 16, "num_local_experts": 5, "num_experts_per_tok": 3}
        | {"sliding_window": WINDOW, "rope_scaling": YARN | {"truncate": False}}
    ),
    "glm4_moe": Case(EXPERTS | GROUPS | {"model_type": "glm4_moe", "attention_bias": True, "norm_topk_prob": False}),
    "glm4_moe with a QK norm": Case(
        EXPERTS | GROUPS | {"model_type": "glm4_moe", "head_dim": 32, "use_qk_norm": True} | PREDICTS,
        rewrite=add_prediction_layer,
    ),
    "deepseek_v3": Case(
        LATENT
        | {"model_type": "deepseek_v3", "attention_bias": True}
        | {"rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
    ),
    "glm4_moe_lite": Case(LATENT | PREDICTS | {"model_type": "glm4_moe_lite"}, rewrite=add_prediction_layer),
    "small gemma4": Case(SMALL_GEMMA4, adjust=tame_scores, rewrite=add_unread_projections),
    "gemma4 unified": Case(
        beside_towers(LARGE_GEMMA4 | {"model_type": "gemma4_unified_text"}, "gemma4_unified", None), adjust=tame_scores
    ),
    "gemma4 with experts": Case(beside_towers(LARGE_GEMMA4 | GEMMA4_EXPERTS), adjust=sharpen_gemmas_router),
    "laguna": Case(
        LAGUNA
        | {"num_hidden_layers": 5, "layer_types": [FULL, SLIDING, SLIDING, SLIDING, FULL], "sliding_window": WINDOW}
        | {"num_attention_heads_per_layer": [4, 6, 6, 6, 4], "rope_parameters": LAGUNA_ROPES}
    ),
    "laguna with a gate for each element": Case(LAGUNA | {"gating": "per-element", "sliding_window": 0}),
    **HYBRIDS,
}


def prompt_logprobs(case, file, **others):
    (output,) = run_together(file, [case.prompt], engine_args(case, **others), max_tokens=1, prompt_logprobs=0)
    return np.array([logprob for _, logprob in scored_tokens(output)[:-1]])


def write_tokenizer(folder):
    """One that every converter takes, be it as byte-level or as SentencePiece. GLM's look for some markers by name."""
    markers = ["<|endoftext|>", "<s>", "</s>", "[gMASK]", "<|user|>", "<|observation|>"]
    words = [*markers, "a", "b", "ab"]
    words += [f"w{index}" for index in range(len(words), TOKENS["vocab_size"])]
    ids = {token: index for index, token in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(ids, [("a", "b")], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Fuse()])
    tokenizer.add_special_tokens(markers)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
