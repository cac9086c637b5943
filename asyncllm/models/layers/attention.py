"""Grouped-query attention over the paged KV cache, with or without a sliding window."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from asyncllm.kvcache.groups.layers import LayerCache
from asyncllm.models.config import ModelConfig
from asyncllm.models.cost import PartCost
from asyncllm.models.layers.forward_pass import ForwardPass
from asyncllm.models.layers.norm import Norm, load_norm
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.ops.operands import FusedMatrix


@dataclass(frozen=True)
class AttentionSpec:
    config: ModelConfig
    layer: int

    @property
    def window(self) -> int:
        return self.config.windows[self.layer]

    @cached_property
    def matrices(self) -> tuple[MatrixSpec, MatrixSpec]:
        config, family = self.config, self.config.family
        hidden, queries, keys = config.hidden_size, config.heads * config.head_size, config.kv_heads * config.head_size
        return (
            MatrixSpec(family.names.qkv, (queries, keys, keys), hidden, config.qkv_bias, family.transposed),
            MatrixSpec((family.names.attention_out,), (hidden,), queries, config.attention_out_bias, family.transposed),
        )

    @property
    def cache(self) -> LayerCache:
        return LayerCache(self.config.kv_heads, self.config.head_size, self.window)

    @property
    def cost(self) -> PartCost:
        per_key = 2 * self.config.heads * self.config.head_size
        return PartCost(sum(matrix.elements for matrix in self.matrices), per_key, self.window)

    def load(self, loader: Loader, prefix: str) -> "Attention":
        config, names, (qkv, out) = self.config, self.config.family.names, self.matrices
        query_key_norm = None
        if names.query_key_norms:
            query, key = (load_norm(config, loader, prefix + name, config.head_size) for name in names.query_key_norms)
            query_key_norm = torch.stack([query.weight] * config.heads + [key.weight] * config.kv_heads)
        return Attention(
            self,
            query_key_norm,
            rope=loader.rope_table(config.window_rope if self.window else config.rope),
            norm=load_norm(config, loader, prefix + names.attention_norm),
            qkv=loader.matrix(qkv, prefix),
            out=loader.matrix(out, prefix),
            out_norm=load_norm(config, loader, prefix + names.attention_out_norm) if names.attention_out_norm else None,
        )


@dataclass(frozen=True, eq=False)
class Attention:
    spec: AttentionSpec
    query_key_norm: Tensor | None  # a row for each query head and each key head
    rope: Tensor
    norm: Norm
    qkv: FusedMatrix
    out: FusedMatrix
    out_norm: Norm | None

    @property
    def matrices(self) -> tuple[FusedMatrix, FusedMatrix]:
        return self.qkv, self.out

    def mix(self, fwd: ForwardPass) -> Tensor:
        ops, config, window = fwd.ops, self.spec.config, self.spec.window
        batch, kv, index = fwd.cache(self.spec.layer)
        qkv = fwd.linear(fwd.normed(self.norm), self.qkv, fwd.buffer("qkv", self.qkv.outputs))
        if self.query_key_norm is not None:
            ops.head_norm(qkv, self.query_key_norm, config.norm_eps)
        ops.rope_write_kv(batch, qkv, self.rope, kv, index)
        attended = fwd.buffer("attended", self.out.inputs)
        ops.attention(batch, qkv, kv, index, config.attention_scale, window, attended, config.attention_cap)
        return attended

    def project(self, fwd: ForwardPass, mixed: Tensor) -> None:
        fwd.project_to_residual(mixed, self.out, self.out_norm)
