"""The Llama decoder."""

from typing import NamedTuple

import torch
from torch import Tensor

from asyncllm.models.config import ModelConfig
from asyncllm.models.loader import Loader
from asyncllm.models.rope import rope_table
from asyncllm.ops.batch import Batch
from asyncllm.ops.interface import KVCache, Matrix
from asyncllm.ops.program import Scratch

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


class Llama:
    def __init__(self, config: ModelConfig, loader: Loader, context: int) -> None:
        self.config = config
        self.ops = loader.ops
        self.embedding, self.head = _load_ends(config, loader)
        self.layers = [_load_layer(config, loader, f"model.layers.{index}") for index in range(config.layers)]
        self.final_norm = loader.vector("model.norm.weight", config.hidden_size)
        self.rope = torch.from_numpy(rope_table(config.rope, config.head_size, context)).to(self.ops.device)

    def forward(self, batch: Batch, scratch: Scratch, kv: KVCache, logits: Tensor) -> None:
        ops, config, eps = self.ops, self.config, self.config.norm_eps
        rows, logit_rows = len(batch.tokens), len(batch.logit_rows)
        residual, normed, update = (scratch.take(rows, config.hidden_size) for _ in range(3))
        qkv = scratch.take(rows, (config.heads + 2 * config.kv_heads) * config.head_size)
        attended = scratch.take(rows, config.heads * config.head_size)
        gate_up = scratch.take(rows, 2 * config.intermediate_size)
        activated = scratch.take(rows, config.intermediate_size)

        ops.embed(batch, self.embedding, residual)
        for index, layer in enumerate(self.layers):
            ops.add_rms_norm(update if index else None, residual, layer.attention_norm, eps, normed)
            ops.linear(normed, layer.qkv, qkv)
            ops.rope_write_kv(batch, qkv, self.rope, kv, index)
            ops.attention(batch, qkv, kv, index, config.head_size**-0.5, 0, attended)
            ops.linear(attended, layer.attention_out, update)
            ops.add_rms_norm(update, residual, layer.mlp_norm, eps, normed)
            ops.linear(normed, layer.gate_up, gate_up)
            ops.gated_activation(gate_up, activated)
            ops.linear(activated, layer.down, update)
        if logit_rows:
            ops.add_rms_norm(update, residual, self.final_norm, eps, normed)
            ops.keep_logit_rows(batch, normed, update[:logit_rows])
            ops.linear(update[:logit_rows], self.head, logits[:logit_rows])


def matrix_elements(config: ModelConfig) -> int:
    """How many weights the model's matrices hold, a tied embedding counted once."""
    layer = 2 * (config.heads + config.kv_heads) * config.head_size + 3 * config.intermediate_size
    return (config.layers * layer + (1 if config.tied_embeddings else 2) * config.vocab_size) * config.hidden_size


def _load_ends(config: ModelConfig, loader: Loader) -> tuple[Matrix, Matrix]:
    """A tied checkpoint may hold either name, or both. Two that differ are untied, as `transformers` has it."""

    def load(module: str) -> Matrix:
        return loader.matrix({module: config.vocab_size}, config.hidden_size)

    stored = [module for module in (EMBEDDING, HEAD) if f"{module}.weight" in loader.source]
    if config.tied_embeddings and (
        len(stored) < 2 or loader.equal(f"{EMBEDDING}.weight", f"{HEAD}.weight", config.vocab_size, config.hidden_size)
    ):
        shared = load(stored[0] if stored else EMBEDDING)
        return shared, shared
    return load(EMBEDDING), load(HEAD)


def _load_layer(config: ModelConfig, loader: Loader, prefix: str) -> Layer:
    hidden, intermediate = config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
    qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
    gate_up = {f"{mlp}.gate_proj": intermediate, f"{mlp}.up_proj": intermediate}
    return Layer(
        attention_norm=loader.vector(f"{prefix}.input_layernorm.weight", hidden),
        qkv=loader.matrix(qkv, hidden, config.attention_bias),
        attention_out=loader.matrix({f"{attention}.o_proj": hidden}, queries, config.attention_bias),
        mlp_norm=loader.vector(f"{prefix}.post_attention_layernorm.weight", hidden),
        gate_up=loader.matrix(gate_up, hidden, config.mlp_bias),
        down=loader.matrix({f"{mlp}.down_proj": hidden}, intermediate, config.mlp_bias),
    )
