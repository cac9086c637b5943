"""Writes a Q4_K_M file with a published model's shape and random weights, for `benchmarks.cpu --model FILE`.

Each tensor has the type that llama.cpp's quantizer would give it. The blocks are random bytes under fixed scales, since
quantizing billions of random numbers would take half an hour.
"""

import argparse
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGUFValueType

from benchmarks.random_quantized import has_more_bits
from tests.gguf_files import Type, write_gguf
from tests.gguf_vocabularies import NORMAL, small_byte_level

RANDOM = np.random.default_rng(0)
FINER = ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps")  # these get 6 bits in half of the layers


class Shape(NamedTuple):
    architecture: str
    vocab: int
    settings: dict
    tables: Callable  # yields the tensors outside the layers, each with its name
    layer: Callable  # of a layer's index and the count of layers: yields that layer's tensors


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


def matrices(layer, layers, **shapes):
    for name, shape in shapes.items():
        kind = "q6_k" if name in FINER and has_more_bits(layer, layers) else "q4_k"
        yield f"{name}.weight", random_tensor(kind, 0.01, *shape)


def norms(**sizes):
    return [(f"{name}.weight", np.ones(size, np.float32)) for name, size in sizes.items()]


def attention(layer, layers, hidden, queries, keys, outputs):
    shapes = {"attn_q": (queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    return matrices(layer, layers, **shapes, attn_output=(hidden, outputs))


def decoder_settings(context, hidden, mlp_size, heads, kv_heads, head_size, rope_base):
    return {
        "context_length": context,
        "embedding_length": hidden,
        "feed_forward_length": mlp_size,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": rope_base,
    }


def qwen3_30b_a3b():
    """The embeddings are large beside what a layer adds, so a row's experts follow from its token.

    Then all experts are chosen about equally often, which is the most that a batch can read.
    """
    vocab, hidden, heads, kv_heads, head_size, experts, expert_size = 151936, 2048, 32, 4, 128, 128, 768
    settings = decoder_settings(40960, hidden, 6144, heads, kv_heads, head_size, 1e6)
    settings |= {"expert_count": experts, "expert_used_count": 8, "expert_feed_forward_length": expert_size}

    def tables():
        yield "token_embd.weight", random_tensor("q4_k", 4, vocab, hidden)
        yield "output.weight", random_tensor("q6_k", 0.02, vocab, hidden)
        yield from norms(output_norm=hidden)

    def layer(*place):
        up, down = (experts, expert_size, hidden), (experts, hidden, expert_size)
        yield from attention(*place, hidden, heads * head_size, kv_heads * head_size, heads * head_size)
        yield from matrices(*place, ffn_gate_exps=up, ffn_up_exps=up, ffn_down_exps=down)
        yield from norms(attn_norm=hidden, ffn_norm=hidden, attn_q_norm=head_size, attn_k_norm=head_size)
        yield "ffn_gate_inp.weight", 0.02 * RANDOM.standard_normal((experts, hidden), np.float32)

    return Shape("qwen3moe", vocab, settings, tables, layer)


def qwen35_08b():
    """A head's state fades over a few tokens to a few hundred, so it neither overflows nor becomes denormal."""
    vocab, hidden, mlp_size, heads, kv_heads, head_size, period = 248320, 1024, 3584, 8, 2, 256, 4
    delta_heads, delta_size, taps = 16, 128, 4  # it has as many key heads as value heads
    width = delta_heads * delta_size
    settings = decoder_settings(262144, hidden, mlp_size, heads, kv_heads, head_size, 1e7) | {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": period,
        "ssm.conv_kernel": taps,
        "ssm.state_size": delta_size,
        "ssm.group_count": delta_heads,
        "ssm.time_step_rank": delta_heads,
        "ssm.inner_size": width,
    }

    def tables():
        yield "token_embd.weight", random_tensor("q6_k", 0.02, vocab, hidden)  # it is the head too
        yield from norms(output_norm=hidden)

    def delta_net(*place):
        yield from matrices(*place, attn_qkv=(3 * width, hidden), attn_gate=(width, hidden), ssm_out=(hidden, width))
        yield from matrices(*place, ssm_alpha=(delta_heads, hidden), ssm_beta=(delta_heads, hidden))
        yield from norms(ssm_norm=delta_size)
        yield "ssm_conv1d.weight", RANDOM.standard_normal((3 * width, taps), np.float32)
        yield "ssm_a", -np.geomspace(0.003, 0.5, delta_heads, dtype=np.float32)
        yield "ssm_dt.bias", np.zeros(delta_heads, np.float32)

    def layer(index, layers):
        if (index + 1) % period:
            yield from delta_net(index, layers)
        else:  # each query head has a gate of its own size
            yield from attention(index, layers, hidden, 2 * heads * head_size, kv_heads * head_size, heads * head_size)
            yield from norms(attn_q_norm=head_size, attn_k_norm=head_size)
        up, down = (mlp_size, hidden), (hidden, mlp_size)
        yield from matrices(index, layers, ffn_gate=up, ffn_up=up, ffn_down=down)
        yield from norms(attn_norm=hidden, post_attention_norm=hidden)

    return Shape("qwen35", vocab, settings, tables, layer)


SHAPES = {"Qwen3-30B-A3B": qwen3_30b_a3b(), "Qwen3.5-0.8B": qwen35_08b()}


def write(path, shape, layers):
    missing = shape.vocab - len(small_byte_level()["tokenizer.ggml.tokens"])
    metadata = small_byte_level({f"w{index}": NORMAL for index in range(missing)})
    settings = shape.settings | {"block_count": layers}
    metadata |= {f"{shape.architecture}.{name}": value for name, value in settings.items()}
    # llama.cpp takes only unsigned integers.
    metadata |= {key: (value, GGUFValueType.UINT32) for key, value in metadata.items() if isinstance(value, int)}
    tensors = dict(shape.tables())
    for index in range(layers):
        tensors |= {f"blk.{index}.{name}": data for name, data in shape.layer(index, layers)}
    write_gguf(path, metadata, tensors, shape.architecture)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, default=24, help="Qwen3.5-0.8B has 24. Qwen3-30B-A3B has 48, of 0.38 GB")
    args = parser.parse_args()
    write(args.file, SHAPES[args.shape], args.layers)


if __name__ == "__main__":
    main()
