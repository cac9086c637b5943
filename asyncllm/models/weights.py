"""A decoder's weights, and where each family's checkpoint keeps them."""

from typing import NamedTuple

import torch
from torch import Tensor

from asyncllm.models.config import ModelConfig
from asyncllm.models.loader import Loader
from asyncllm.models.rope import for_context, rope_table
from asyncllm.ops.operands import Matrix

# What comes before the decoder's own names: in a language model, in one that also sees images, and in a bare decoder.
PREFIXES = ("model.", "transformer.", "language_model.model.", "model.language_model.", "")
HEADS = ("lm_head", "language_model.lm_head")


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Matrix
    query_key_norm: Tensor | None  # a row for each query and key head
    rope: Tensor
    window: int
    attention_out: Matrix
    attention_out_norm: Norm | None
    mlp_norm: Norm
    up: Matrix
    down: Matrix
    mlp_out_norm: Norm | None


class Weights(NamedTuple):
    embedding: Matrix
    head: Matrix
    positions: Matrix | None
    layers: list[Layer]
    final_norm: Norm


def matrix_elements(config: ModelConfig) -> int:
    """How many weights the layers, the embedding and the head hold, a tied pair counted once."""
    attention = 2 * (config.heads + config.kv_heads) * config.head_size
    layer = attention + (3 if config.family.gated else 2) * config.intermediate_size
    return (config.layers * layer + (1 if config.tied_embeddings else 2) * config.vocab_size) * config.hidden_size


def load_weights(config: ModelConfig, loader: Loader, context: int) -> Weights:
    names, hidden = config.family.names, config.hidden_size
    prefix = next((one for one in PREFIXES if f"{one}{names.final_norm}.weight" in loader.source), PREFIXES[0])
    rope = torch.from_numpy(rope_table(for_context(config.rope, context), context)).to(loader.ops.device)
    window_rope = rope
    if config.window_rope != config.rope:
        window_rope = torch.from_numpy(rope_table(for_context(config.window_rope, context), context)).to(rope.device)
    return Weights(
        *_load_ends(config, loader, prefix + names.embedding),
        positions=loader.matrix({prefix + names.positions: config.max_positions}, hidden) if names.positions else None,
        layers=[
            _load_layer(config, loader, f"{prefix}{names.layers}.{index}.", window, window_rope if window else rope)
            for index, window in enumerate(config.windows)
        ],
        final_norm=_load_norm(config, loader, prefix + names.final_norm, hidden),
    )


def _load_ends(config: ModelConfig, loader: Loader, embedding: str) -> tuple[Matrix, Matrix]:
    """A tied checkpoint may hold either name, or both. Two that differ are untied, as `transformers` has it."""

    def load(module: str) -> Matrix:
        return loader.matrix({module: config.vocab_size}, config.hidden_size)

    head = next((one for one in HEADS if f"{one}.weight" in loader.source), HEADS[0])
    stored = [module for module in (embedding, head) if f"{module}.weight" in loader.source]
    if config.tied_embeddings and (
        len(stored) < 2 or loader.equal(f"{embedding}.weight", f"{head}.weight", config.vocab_size, config.hidden_size)
    ):
        shared = load(stored[0] if stored else embedding)
        return shared, shared
    return load(embedding), load(head)


def _load_layer(config: ModelConfig, loader: Loader, prefix: str, window: int, rope: Tensor) -> Layer:
    family, names = config.family, config.family.names
    hidden, intermediate = config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size

    def matrix(modules: tuple[str, ...], outputs: list[int], inputs: int, bias: bool) -> Matrix:
        sizes = outputs if len(modules) > 1 else [sum(outputs)]
        parts = {prefix + module: size for module, size in zip(modules, sizes, strict=True)}
        return loader.matrix(parts, inputs, bias, family.transposed)

    def norm(module: str, size: int = hidden) -> Norm:
        return _load_norm(config, loader, prefix + module, size)

    query_key_norm = None
    if names.query_key_norms:
        query, key = (norm(module, config.head_size).weight for module in names.query_key_norms)
        query_key_norm = torch.stack([query] * config.heads + [key] * config.kv_heads)
    return Layer(
        attention_norm=norm(names.attention_norm),
        qkv=matrix(names.qkv, [queries, keys, keys], hidden, config.qkv_bias),
        query_key_norm=query_key_norm,
        rope=rope,
        window=window,
        attention_out=matrix((names.attention_out,), [hidden], queries, config.attention_out_bias),
        attention_out_norm=norm(names.attention_out_norm) if names.attention_out_norm else None,
        mlp_norm=norm(names.mlp_norm),
        up=matrix(names.up, [intermediate] * (2 if family.gated else 1), hidden, config.mlp_bias),
        down=matrix((names.down,), [hidden], intermediate, config.mlp_bias),
        mlp_out_norm=norm(names.mlp_out_norm) if names.mlp_out_norm else None,
    )


def _load_norm(config: ModelConfig, loader: Loader, module: str, size: int) -> Norm:
    weight = loader.vector(f"{module}.weight", size) + config.family.norm_offset
    return Norm(weight, loader.vector(f"{module}.bias", size) if config.family.layer_norm else None)
