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
# For each architecture: its further keys, the rows of its matrices, its norms, and its tensors of RoPE factors.
MODELS = {
    "llama": ({"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0, "pooling_type": 1}, LLAMA, NORMS, []),
    "gemma2": (
        {"attention.sliding_window_pattern": [True]},
        LLAMA,
        [*NORMS, "post_attention_norm", "post_ffw_norm"],
        [],
    ),
    "phi3": (
        {"rope.dimension_count": 16, "attention.sliding_window": 4},
        {"attn_qkv": 96, "attn_output": 32, "ffn_up": 64, "ffn_down": 32},
        NORMS,
        ["rope_factors_short", "rope_factors_long"],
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
    for architecture, (keys, matrices, norms, factors) in MODELS.items():
        matrices = {f"blk.0.{name}": rows for name, rows in matrices.items()} | {"token_embd": 2}
        tensors = {name: (np.zeros((rows, 18), np.uint8), Type.Q4_0) for name, rows in matrices.items()}
        tensors |= {name: np.ones(32, "f") for name in ["output_norm", *(f"blk.0.{norm}" for norm in norms)]}
        tensors |= {name: np.ones(8, "f") for name in factors}
        metadata = {f"{architecture}.{key}": value for key, value in (SIZES | keys).items()} | GENERAL
        path = Path(scratch().name, "seed.gguf")
        write_gguf(path, metadata, {f"{name}.weight": one for name, one in tensors.items()}, architecture)
        seed = path.read_bytes()[: min(tensor.offset for tensor in header.read_header(path).tensors.values())]
        assert check(seed)
        yield seed


def trust_the_counts():
    return patch.object(header, "MAX_VALUES", 2**64)


GGUF = Target(check, seeds, trust_the_counts, [b"split.count", b"general.alignment", b"rope_freqs.weight", b".bias"])
