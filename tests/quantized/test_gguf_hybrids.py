"""Hybrid models from GGUF: against llama.cpp itself, in files of other forms, and the files that are refused.

test_gguf_architectures.py compares them with `transformers`.
"""

import gguf
import numpy as np
import pytest

from asyncllm.models.stored import find_model
from asyncllm.types.errors import StartupError
from benchmarks.rivals import llama_cpp_logprobs
from tests.architectures.harness import MAX_ERROR, error_against_transformers
from tests.gguf_files import write_gguf
from tests.quantized.gguf_cases import HYBRIDS, prompt_logprobs

RECURRENT, KV_HEADS = "attention.recurrent_layers", "attention.head_count_kv"


def tensors_of(case):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(case.folder).tensors}


def edited(case, folder, keys=(), tensors=()):
    """The case with a changed copy of its float file. `keys` are its architecture's, and None takes one out."""
    metadata = {name: field.contents() for name, field in gguf.GGUFReader(case.folder).fields.items()}
    architecture = metadata.pop("general.architecture")
    metadata = {name: value for name, value in metadata.items() if not name.startswith("GGUF.")}
    metadata |= {f"{architecture}.{key}": value for key, value in dict(keys).items()}
    file = write_gguf(folder / "edited.gguf", metadata, tensors_of(case) | dict(tensors), architecture)
    return case._replace(folder=file)


def renamed(case, old, new):
    found = {name: tensor for name, tensor in tensors_of(case).items() if old in name}
    assert found
    return dict.fromkeys(found) | {name.replace(old, new): tensor for name, tensor in found.items()}


@pytest.mark.parametrize("name", HYBRIDS)
def test_the_logprobs_are_llama_cpps(converted, name):
    case = converted(name)
    (theirs,) = llama_cpp_logprobs(case.folder, [case.prompt])
    assert np.abs(prompt_logprobs(case, case.folder) - theirs).max() < 0.01  # its KV is float16


def test_qwen3_nexts_first_files_have_qkvz_whole(converted, tmp_path):
    case, tensors = converted("qwen3_next"), {}
    for layer in (0, 2):
        whole = case.reference.get_parameter(f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight")
        tensors |= {f"blk.{layer}.attn_{part}.weight": None for part in ("qkv", "gate")}
        tensors[f"blk.{layer}.ssm_in.weight"] = whole.detach().numpy()
    old = edited(case, tmp_path, {RECURRENT: None, "full_attention_interval": 2}, tensors)
    assert error_against_transformers(old) < MAX_ERROR


def test_qwen3_5_as_ollama_writes_it(converted, tmp_path):
    case = converted("qwen3_5_moe")
    keys = {RECURRENT: None, "block_count": 3, "nextn_predict_layers": None, KV_HEADS: [0, 2, 0]}
    keys |= {"feed_forward_length": 0, "ssm.v_head_reordered": True, "norm_top_k_prob": True}
    keys |= {key: [3, 3, 2] for key in ("rope.dimension_sections", "rope.mrope_section", "mrope_sections")}
    keys |= {"rope.mrope_interleaved": True, "image_token_id": 5, "vision_end_token_id": 6, "vision.block_count": 1}
    tensors = renamed(case, "ssm_dt.bias", "ssm_dt") | renamed(case, "blk.3.", "mtp.layers.0.")
    assert error_against_transformers(edited(case, tmp_path, keys, tensors)) < MAX_ERROR


def test_lfm2_as_ollama_writes_it(converted, tmp_path):
    case = converted("lfm2")
    ollamas = edited(case, tmp_path, {"feed_forward_length": 144}, renamed(case, "token_embd_norm", "output_norm"))
    assert error_against_transformers(ollamas) < MAX_ERROR


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5", "qwen3_next"])
def test_small_matrices_in_float32_do_not_decide_the_dtype(converted, tmp_path, name):
    case, small = converted(name), ("shortconv.conv", "conv1d", "ssm_alpha", "ssm_beta", "ssm_ba", "ffn_gate_inp")
    large = {key: one for key, one in tensors_of(case).items() if not any(part in key for part in small)}
    narrowed = edited(case, tmp_path, tensors={key: one.astype("f2") for key, one in large.items() if one.ndim > 1})
    assert find_model(narrowed.folder).read_config().dtype == "float16"


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("lfm2", {KV_HEADS: [0, 2, 4]}, {}, r"head_count_kv = \[0, 2, 4\] is not supported"),
        ("lfm2", {KV_HEADS: [0, 0, 0]}, {}, "num_key_value_heads must be"),
        ("lfm2", {KV_HEADS: [2, 2, 0]}, {}, "blk.0.attn_q.weight is missing"),
        ("lfm2", {"attention.sliding_window": 16}, {}, "sliding_window = 16 is not supported"),
        ("lfm2", {"attention.causal": False}, {}, "causal = False is not supported"),
        ("lfm2", {"shortconv.l_cache": 4}, {}, "shortconv.conv.weight has shape"),
        ("lfm2_moe", {"expert_gating_func": 1}, {}, "expert_gating_func = 1 is not supported"),
        ("qwen3_5", {RECURRENT: [True, False]}, {}, "recurrent_layers must be a flag for each layer"),
        ("qwen3_5", {"ssm.v_head_reordered": False}, {}, "v_head_reordered = False is not supported"),
        ("qwen3_next", {"ssm.v_head_reordered": True}, {}, "v_head_reordered = True is not supported"),
        ("qwen3_next", {"norm_top_k_prob": False}, {}, "norm_top_k_prob = False is not supported"),
        ("qwen3_5", {"ssm.inner_size": 257}, {}, "inner_size is 257, which 8 heads can't share"),
        ("qwen3_5", {}, {"blk.2.ssm_a": np.full(8, 0.5, "f")}, "a decay rate in ssm_a is above 0"),
        ("qwen3_5", {}, {"blk.2.ssm_a": np.full(8, np.nan, "f")}, "a decay rate in ssm_a is above 0"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(converted, tmp_path, name, keys, tensors, message):
    case = edited(converted(name), tmp_path, keys, tensors)
    with pytest.raises(StartupError, match=message):
        prompt_logprobs(case, case.folder)
