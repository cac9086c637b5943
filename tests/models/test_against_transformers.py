import json
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

from asyncllm.checkpoints.folder import find_folder
from tests.oracle import (
    WHOLE_ROWS,
    load_transformers,
    max_error,
    mean_error,
    random_prompt,
    run_together,
    scored_tokens,
)
from tests.tiny_models import write_tiny_llama

PROMPT = random_prompt(0, 512)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}
YARN = {"factor": 4.0, "original_max_position_embeddings": 1024}


def run(folder, **engine_args):
    return run_together(folder, [PROMPT], {"device": "cpu"} | engine_args, max_tokens=4, **WHOLE_ROWS)[0]


def assert_agrees(folder, **engine_args):
    reference, output = load_transformers(folder), run(folder, **engine_args)
    assert max_error(reference, output) < 4e-4
    assert mean_error(reference, output) < 1e-4


def rewrite_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in change(weights).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def test_the_real_model(real_model):
    from transformers import AutoTokenizer

    folder = find_folder(real_model)
    text = "The lighthouse keeper rose at four, trimmed the lamp, and wrote the wind and the tide in his book. "
    prompt = AutoTokenizer.from_pretrained(folder).encode(text * 3 + "At noon the supply boat")
    (output,) = run_together(real_model, [prompt], {"device": "cpu"}, max_tokens=48, **WHOLE_ROWS)
    reference = load_transformers(folder)
    assert max_error(reference, output) < 0.35
    assert mean_error(reference, output) < 0.02


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    ("dtype", "worst", "mean"),
    [(torch.float32, 2e-4, 1e-4), (torch.float16, 0.025, 2e-3), (torch.bfloat16, 0.16, 2e-2)],
)
def test_each_dtype_on_each_back_end(tmp_path, backend, dtype, worst, mean):
    folder = write_tiny_llama(tmp_path, dtype=dtype)
    reference, output = load_transformers(folder), run(folder, backend=backend)
    assert max_error(reference, output) < worst
    assert mean_error(reference, output) < mean


@pytest.mark.parametrize("fault", [0.01, float("nan")])
def test_the_oracle_sees_one_wrong_entry_of_a_token_that_was_not_chosen(tmp_path, fault):
    folder = write_tiny_llama(tmp_path, dtype=torch.float32)
    reference, output = load_transformers(folder), run(folder)
    token, logprob = scored_tokens(output)[300]
    logprob.row[token - 1] += fault
    assert mean_error(reference, output) < 1e-4
    assert not max_error(reference, output) < 0.009


def test_a_checkpoint_can_be_widened(tmp_path):
    assert_agrees(write_tiny_llama(tmp_path), dtype="float32")


@pytest.mark.parametrize(
    "config",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"num_key_value_heads": 4, "head_dim": 16},
        {"hidden_size": 60, "intermediate_size": 50, "num_attention_heads": 6, "head_dim": 10, "vocab_size": 301},
        {"rope_theta": 500000.0},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
        {"rope_theta": 500000.0, "rope_scaling": None},
        {"rope_theta": 500000.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 500000.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, **LLAMA3}},
        {"rope_scaling": {"type": "yarn", **YARN}},
        {"rope_scaling": {"rope_type": "yarn", "beta_fast": 16, "truncate": False, "attention_factor": 1.3, **YARN}},
        {"rope_scaling": {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.5, **YARN}},
    ],
    ids=str,
)
def test_configs(tmp_path, config):
    assert_agrees(write_tiny_llama(tmp_path, dtype=torch.float32, **config))


@pytest.mark.parametrize("stored", ["embedding", "head", "both", "both, but different"])
def test_tied_embeddings(tmp_path, stored):
    folder = write_tiny_llama(tmp_path, dtype=torch.float32, tie_word_embeddings=True)

    def change(weights):
        embedding = weights.pop("model.embed_tokens.weight")
        if stored != "head":
            weights["model.embed_tokens.weight"] = embedding
        if stored != "embedding":
            weights["lm_head.weight"] = embedding.flip(0) if "different" in stored else embedding
        return weights

    rewrite_weights(folder, change)
    assert_agrees(folder)


def test_each_tensor_comes_from_the_shard_that_the_index_names(tmp_path):
    folder = write_tiny_llama(tmp_path)
    expected = scored_tokens(run(folder))
    weights = load_file(folder / "model.safetensors")
    shards = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(weights)}
    stale = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    for shard in set(shards.values()):
        save_file(stale | {name: weights[name] for name in weights if shards[name] == shard}, folder / shard)
    save_file(stale, folder / "stray.safetensors")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert scored_tokens(run(folder)) == expected


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tensors_at_unaligned_offsets(tmp_path, backend, dtype):
    folder = write_tiny_llama(tmp_path, dtype=dtype)
    expected = scored_tokens(run(folder, backend=backend))
    content = (folder / "model.safetensors").read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    shifted = struct.pack("<Q", length + 1) + content[8 : 8 + length] + b" " + content[8 + length :]
    (folder / "model.safetensors").write_bytes(shifted)
    assert scored_tokens(run(folder, backend=backend)) == expected


def test_a_tensor_read_in_many_slabs(tmp_path, monkeypatch):
    monkeypatch.setattr("asyncllm.checkpoints.source.SLAB_ELEMENTS", 50 * 64)
    assert_agrees(write_tiny_llama(tmp_path, dtype=torch.float32))
