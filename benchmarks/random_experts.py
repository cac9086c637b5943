"""Writes a Q4_K_M file with the layers of Qwen3-30B-A3B and random weights, for `benchmarks.cpu --model FILE`.

Each tensor has the type that llama.cpp's quantizer would give it. The blocks are random bytes under fixed scales, since
quantizing billions of random numbers would take half an hour. The embeddings are large beside what a layer adds, so a
row's experts follow from its token, and all are chosen about equally often. That is the most that a batch can read.
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np
from gguf import GGUFValueType

from benchmarks.random_quantized import q4_k_m
from tests.gguf_files import Type, write_gguf
from tests.gguf_vocabularies import NORMAL, small_byte_level

VOCAB, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, EXPERTS, TOP_K, EXPERT_SIZE = 151936, 2048, 32, 4, 128, 128, 8, 768
SETTINGS = {
    "context_length": 40960,
    "embedding_length": HIDDEN,
    "feed_forward_length": 6144,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD_SIZE,
    "attention.value_length": HEAD_SIZE,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e6,
    "expert_count": EXPERTS,
    "expert_used_count": TOP_K,
    "expert_feed_forward_length": EXPERT_SIZE,
}
# By GGUF's name: the name in `transformers`, and the shape.
MATRICES = {
    "attn_q": ("q_proj", HEADS * HEAD_SIZE, HIDDEN),
    "attn_k": ("k_proj", KV_HEADS * HEAD_SIZE, HIDDEN),
    "attn_v": ("v_proj", KV_HEADS * HEAD_SIZE, HIDDEN),
    "attn_output": ("o_proj", HIDDEN, HEADS * HEAD_SIZE),
    "ffn_gate_exps": ("gate_proj", EXPERTS, EXPERT_SIZE, HIDDEN),
    "ffn_up_exps": ("up_proj", EXPERTS, EXPERT_SIZE, HIDDEN),
    "ffn_down_exps": ("down_proj", EXPERTS, HIDDEN, EXPERT_SIZE),
}
NORMS = {"attn_norm": HIDDEN, "ffn_norm": HIDDEN, "attn_q_norm": HEAD_SIZE, "attn_k_norm": HEAD_SIZE}
RANDOM = np.random.default_rng(0)


@cache
def random_tensor(kind, deviation, *shape):
    """Its weights have a mean of zero and about that deviation. Layers repeat their bytes, which saves memory here."""
    blocks = RANDOM.integers(0, 256, (*shape[:-1], shape[-1] // 256, {"q4_k": 144, "q6_k": 210}[kind]), np.uint8)
    if kind == "q4_k":  # a scale and a minimum for the block, then those of its groups, here all 1
        blocks[..., :4] = np.array([deviation / 4.6, 7.5 * deviation / 4.6], np.float16).view(np.uint8)
        blocks[..., 4:16] = [1] * 8 + [0x11] * 4
    else:  # after the codes, each group's scale and then the block's
        blocks[..., 192:208] = np.array([1, -1] * 8, np.int8).view(np.uint8)
        blocks[..., 208:] = np.array([deviation / 18.5], np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1), Type[kind.upper()]


def tensors(layers):
    yield "token_embd", random_tensor("q4_k", 4, VOCAB, HIDDEN)
    yield "output", random_tensor("q6_k", 0.02, VOCAB, HIDDEN)
    yield "output_norm", np.ones(HIDDEN, np.float32)
    for layer in range(layers):
        for name, (module, *shape) in MATRICES.items():
            yield f"blk.{layer}.{name}", random_tensor(q4_k_m(module, layer, layers), 0.01, *shape)
        for name, size in NORMS.items():
            yield f"blk.{layer}.{name}", np.ones(size, np.float32)
        yield f"blk.{layer}.ffn_gate_inp", 0.02 * RANDOM.standard_normal((EXPERTS, HIDDEN), np.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, default=24, help="of the real model's 48; each takes 0.38 GB")
    args = parser.parse_args()
    missing = VOCAB - len(small_byte_level()["tokenizer.ggml.tokens"])
    metadata = small_byte_level({f"w{index}": NORMAL for index in range(missing)})
    metadata |= {f"qwen3moe.{name}": value for name, value in (SETTINGS | {"block_count": args.layers}).items()}
    # llama.cpp takes only unsigned integers.
    metadata |= {key: (value, GGUFValueType.UINT32) for key, value in metadata.items() if isinstance(value, int)}
    write_gguf(args.file, metadata, {f"{name}.weight": data for name, data in tensors(args.layers)}, "qwen3moe")


if __name__ == "__main__":
    main()
