"""A GGUF file whose header holds any bytes. It gives a model whose tensors all lie in the file, or one clear line."""

import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np

from asyncllm import StartupError
from asyncllm.checkpoints.gguf import header
from asyncllm.models.stored import GgufModel
from tests.fuzz.target import Target
from tests.gguf_files import Type, write_gguf

SIZES = {"block_count": 1, "context_length": 8, "embedding_length": 32, "feed_forward_length": 32}
SIZES |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-5}
GENERAL = {"general.sampling.temp": 0.5, "tokenizer.ggml.tokens": ["a", "<eos>"], "tokenizer.ggml.eos_token_id": 0}
NORMS = ["attn_norm", "ffn_norm"]
LLAMA = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"], 32)
EXPERTS = {"expert_count": 2, "expert_used_count": 1, "expert_feed_forward_length": 32}
STACKS = {"ffn_gate_inp": 2, "ffn_gate_up_exps": (2, 64), "ffn_down_exps": (2, 32)}
# For each architecture: its further keys, the rows of its matrices, its norms, and the sizes of its other vectors.
MODELS = {
    "llama": ({"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0, "pooling_type": 1}, LLAMA, NORMS, {}),
    "gemma2": (
        {"attention.sliding_window_pattern": [True]},
        LLAMA,
        [*NORMS, "post_attention_norm", "post_ffw_norm"],
        {},
    ),
    "deepseek2": (
        EXPERTS
        | {"attention.kv_lora_rank": 32, "attention.key_length_mla": 40, "attention.value_length_mla": 16}
        | {"rope.dimension_count": 8, "expert_group_count": 1, "nextn_predict_layers": 0},
        STACKS | {"attn_q": 80, "attn_kv_a_mqa": 40, "attn_k_b": (2, 32), "attn_v_b": (2, 16), "attn_output": 32},
        [*NORMS, "attn_kv_a_norm"],
        {"blk.0.exp_probs_b.bias": 2},
    ),
    "gemma4": (
        {"attention.sliding_window_pattern": [False], "attention.sliding_window": 4, "attention.key_length": 32}
        | {"attention.key_length_swa": 32, "attention.head_count": [1], "attention.head_count_kv": [1]},
        LLAMA,
        [*NORMS, "post_attention_norm", "post_ffw_norm", "attn_q_norm", "attn_k_norm"],
        {"rope_freqs.weight": 16, "blk.0.layer_output_scale.weight": 1},
    ),
    "phi3": (
        {"rope.dimension_count": 16, "attention.sliding_window": 4},
        {"attn_qkv": 96, "attn_output": 32, "ffn_up": 64, "ffn_down": 32},
        NORMS,
        {"rope_factors_short.weight": 8, "rope_factors_long.weight": 8},
    ),
}
DATA = np.ones(4096, np.float32).tobytes()  # follows the input, so that the fuzzer spends its changes on the header


@cache
def scratch():
    return tempfile.TemporaryDirectory()


def check(data):
    path = Path(scratch().name, "model.gguf")
    path.write_bytes(data + bytes(-len(data) % 32) + DATA)
    try:
        tensors = header.read_header(path).tensors.values()
        assert sum(tensor.nbytes for tensor in tensors) <= path.stat().st_size
        assert all(tensor.offset + tensor.nbytes <= path.stat().st_size for tensor in tensors)
        model = GgufModel(path)
        config, weights = model.read_config(), model.open_weights()
        shape = config.vocab_size, config.hidden_size
        if quantized := weights.quantized("embed_tokens", *shape):
            assert sum(len(rows.data) for rows in quantized.read()) == config.vocab_size
        return weights.quantized_bytes
    except StartupError as error:
        if "\n" in str(error):
            raise
        return None


def seeds():
    for architecture, (keys, matrices, norms, vectors) in MODELS.items():
        matrices = {f"blk.0.{name}": rows for name, rows in matrices.items()} | {"token_embd": 2}
        tensors = {name: (np.zeros(np.append(rows, 18), np.uint8), Type.Q4_0) for name, rows in matrices.items()}
        tensors |= {name: np.ones(32, "f") for name in ["output_norm", *(f"blk.0.{norm}" for norm in norms)]}
        tensors = {f"{name}.weight": one for name, one in tensors.items()}
        tensors |= {name: np.ones(size, "f") for name, size in vectors.items()}
        metadata = {f"{architecture}.{key}": value for key, value in (SIZES | keys).items()} | GENERAL
        path = Path(scratch().name, "seed.gguf")
        write_gguf(path, metadata, tensors, architecture)
        seed = path.read_bytes()[: min(tensor.offset for tensor in header.read_header(path).tensors.values())]
        assert check(seed)
        yield seed


def trust_the_counts():
    return patch.object(header, "MAX_VALUES", 2**64)


GGUF = Target(check, seeds, trust_the_counts, [b"split.count", b"general.alignment", b"rope_freqs.weight", b".bias"])
