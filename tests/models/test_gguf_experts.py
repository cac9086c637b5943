"""Experts and latent attention from GGUF: the ways in which files store them, and the files that are refused."""

import gguf
import numpy as np
import pytest

from asyncllm.models.stored import find_model
from asyncllm.types.errors import StartupError
from tests.gguf_files import METADATA, Type, tiny_tensors, write_gguf
from tests.oracle import random_prompt, run_together, scored_tokens

EXPERTS, ROLES = 4, ("gate", "up", "down")
LATENT = {"attention.kv_lora_rank": 32, "rope.dimension_count": 8, "attention.head_count_kv": 1}
LATENT |= {"attention.key_length": 40, "attention.value_length": 32}
LATENT |= {"attention.key_length_mla": 16, "attention.value_length_mla": 16}
SIGMOID = {"expert_gating_func": 2, "expert_feed_forward_length": 96, "expert_shared_count": 0}


def random(seed, *shape):
    return np.random.default_rng(seed).normal(0, shape[-1] ** -0.5, shape).astype("f")


def block(architecture):
    """The tensors of the one layer that the files here have."""
    layer = {name.removeprefix("blk.0."): one for name, one in tiny_tensors().items() if name.startswith("blk.0.")}
    tensors = {name: one for name, one in layer.items() if name.startswith(("attn", "ffn_norm"))}
    tensors |= {f"ffn_{role}_exps.weight": random(at, EXPERTS, 96, 64) for at, role in enumerate(ROLES[:2])}
    tensors |= {"ffn_down_exps.weight": random(2, EXPERTS, 64, 96), "ffn_gate_inp.weight": random(3, EXPERTS, 64)}
    if architecture == "deepseek2":
        tensors |= {"attn_k.weight": None, "attn_v.weight": None, "exp_probs_b.bias": random(4, EXPERTS)}
        tensors |= {"attn_kv_a_mqa.weight": random(5, 40, 64), "attn_kv_a_norm.weight": 1 + random(6, 32)}
        tensors |= {"attn_k_b.weight": random(7, 4, 32, 8), "attn_v_b.weight": random(8, 4, 16, 32)}
    return tensors


def write(path, architecture="llama", keys=(), tensors=(), kind="F32"):
    own = {key.removeprefix("llama."): value for key, value in METADATA.items() if key.startswith("llama.")}
    own |= {"block_count": 1, "expert_count": EXPERTS, "expert_used_count": 2}
    own |= (LATENT | SIGMOID if architecture == "deepseek2" else {}) | dict(keys)
    metadata = {key: value for key, value in METADATA.items() if not key.startswith("llama.")}
    metadata |= {f"{architecture}.{key}": value for key, value in own.items()}
    stored = {name: one for name, one in tiny_tensors(kind).items() if not name.startswith("blk.")}
    stored |= {f"blk.0.{name}": one for name, one in (block(architecture) | dict(tensors)).items()}
    return write_gguf(path, metadata, stored, architecture)


def scores(file):
    return scored_tokens(run_together(file, [random_prompt(0, 20)], {"device": "cpu"})[0])


def as_q8_0(tensors):
    return {name: (gguf.quantize(one, Type.Q8_0), Type.Q8_0) for name, one in tensors.items()}


def test_experts_give_the_same_bits_stacked_fused_or_apart(tmp_path):
    stacks = {f"ffn_{role}_exps.weight": block("llama")[f"ffn_{role}_exps.weight"] for role in ROLES}
    gate, up, down = stacks.values()
    fused = {"ffn_gate_up_exps.weight": np.concatenate([gate, up], 1), "ffn_down_exps.weight": down}
    apart = {name.replace("_exps", f".{at}"): one for name, stack in stacks.items() for at, one in enumerate(stack)}
    files = [
        write(tmp_path / f"{index}.gguf", tensors=dict.fromkeys(stacks) | as_q8_0(tensors))
        for index, tensors in enumerate([stacks, fused, apart])
    ]
    assert scores(files[0]) == scores(files[1]) == scores(files[2])


def test_older_files_have_the_heads_matrices_whole_and_may_name_no_router(tmp_path):
    keys, values = (block("deepseek2")[f"attn_{half}_b.weight"] for half in "kv")
    whole = {"attn_kv_b.weight": np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(-1, 32)}
    older = {"attention.key_length": 16, "attention.value_length": 16, "attention.head_count_kv": 4}
    older |= dict.fromkeys(["attention.key_length_mla", "attention.value_length_mla", "expert_gating_func"])
    expected = scores(write(tmp_path / "new.gguf", "deepseek2"))
    for halves in (None, np.ones((3, 3), "f")):  # files for ik_llama.cpp have them too, in shapes of their own
        tensors = whole | dict.fromkeys(["attn_k_b.weight", "attn_v_b.weight"], halves)
        assert scores(write(tmp_path / "old.gguf", "deepseek2", older, tensors)) == expected


def test_a_router_in_float32_does_not_decide_the_dtype(tmp_path):
    tensors = {name: one[0] if isinstance(one, tuple) else one for name, one in block("llama").items()}
    matrices = {name: one for name, one in tensors.items() if one.ndim > 1 and name != "ffn_gate_inp.weight"}
    file = write(tmp_path / "tiny.gguf", tensors=as_q8_0(matrices), kind="Q8_0")
    assert find_model(file).read_config().dtype == "float16"


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "cause"),
    [
        ("llama", {}, {"ffn_up_exps.weight": None}, "tensor blk.0.ffn_up_exps.weight is missing"),
        ("llama", {}, {"ffn_gate_inp.weight": None}, "tensor blk.0.ffn_gate_inp.weight is missing"),
        ("llama", {}, {"ffn_gate.0.weight": random(0, 96, 64)}, "tensor blk.0.ffn_gate.1.weight is missing"),
        ("llama", {"expert_count": 8}, {}, "ffn_gate_inp.weight has 4 experts, but expert_count is 8"),
        ("llama", {}, {"ffn_down_exps.weight": random(0, 3, 64, 96)}, "ffn_down_exps.weight has 3 experts, but"),
        ("llama", {"expert_count": 0}, {}, "llama.expert_used_count = 2 is not supported"),
        ("llama", {"expert_used_count": 5}, {}, "llama.expert_used_count must be an integer from 1 to 4"),
        ("llama", {"expert_gating_func": 2}, {}, "llama.expert_gating_func = 2 is not supported"),
        ("llama", {"expert_weights_norm": False}, {}, "llama.expert_weights_norm = False is not supported"),
        ("llama", {"expert_weights_scale": 2.5}, {}, "llama.expert_weights_scale = 2.5 is not supported"),
        ("llama", {"expert_group_count": 2}, {}, "llama.expert_group_count = 2 is not supported"),
        ("llama", {}, {"exp_probs_b.bias": random(0, 4)}, "not supported: 'blk.0.exp_probs_b.bias'"),
        ("llama", {}, {"ffn_down_exps.scale": random(0, 4)}, "not supported: 'blk.0.ffn_down_exps.scale'"),
        ("deepseek2", {"expert_gating_func": 1}, {}, "deepseek2.expert_gating_func = 1 is not supported"),
        ("deepseek2", {"expert_gating_func": None}, {"exp_probs_b.bias": None}, "DeepSeek-V2's softmax router"),
        ("deepseek2", {}, {"exp_probs_b.bias": None}, "tensor blk.0.exp_probs_b.bias is missing"),
        ("deepseek2", {"expert_shared_count": 1}, {}, "tensor blk.0.ffn_gate_shexp.weight is missing"),
        ("deepseek2", {"expert_group_count": 3}, {}, "tiny.gguf: n_group is 3, but 4 experts"),
        ("deepseek2", {"swiglu_clamp_exp": 7.0}, {}, "deepseek2.swiglu_clamp_exp = 7.0 is not supported"),
        ("deepseek2", {}, {"attn_v_b.weight": None}, "tensor blk.0.attn_v_b.weight is missing"),
        ("deepseek2", {"nextn_predict_layers": 1}, {}, "nextn_predict_layers must be an integer from 0 to 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_we_cannot_honour_is_refused_by_name(tmp_path, architecture, keys, tensors, cause):
    with pytest.raises(StartupError) as raised:
        find_model(write(tmp_path / "tiny.gguf", architecture, keys, tensors)).read_config()
    assert cause in str(raised.value)
    assert "\n" not in str(raised.value)
