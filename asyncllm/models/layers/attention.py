"""Grouped-query attention over the paged KV cache. `AttentionConfig` lists the ways in which a layer's may differ."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from asyncllm.kvcache.groups.layers import LayerCache, SharedCache, own_heads
from asyncllm.models.attention_config import AttentionConfig
from asyncllm.models.config import ModelConfig
from asyncllm.models.cost import PartCost
from asyncllm.models.layers.forward_pass import ForwardPass
from asyncllm.models.layers.norm import Norm, load_optional_norm
from asyncllm.models.layers.qkv_steps import QkvStep, load_qkv_steps
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.models.shares import Share, SplitDimension
from asyncllm.ops.operands import FusedMatrix
from asyncllm.ops.rank_group import RankGroup


@dataclass(frozen=True)
class AttentionSpec:
    config: ModelConfig
    layer: int
    ranks: int = 1  # it describes the heads of one of this many

    @cached_property
    def own(self) -> AttentionConfig:
        whole = self.config.attention[self.layer]
        return whole._replace(heads=whole.heads // self.ranks, kv_heads=len(own_heads(whole.kv_heads, 0, self.ranks)))

    @property
    def qkv_widths(self) -> tuple[int, ...]:
        """Of a row's queries, keys and values, or of its queries alone if it reads another layer's KV."""
        queries, keys = self.own.heads * self.own.head_size, self.own.kv_heads * self.own.head_size
        return (queries, keys, keys) if self.own.kv_layer is None else (queries,)

    @cached_property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        """The projection to queries, keys and values; the one back; and the gate's, if there is one."""
        config, own, family = self.config, self.own, self.config.family
        hidden, names, queries = config.hidden_size, family.names, self.qkv_widths[0]
        projected = (queries * (1 + own.gate_in_queries), *self.qkv_widths[1 : 2 if own.keys_are_values else 3])
        qkv = MatrixSpec(names.qkv[: len(projected)], projected, hidden, config.qkv_bias, family.transposed)
        out = MatrixSpec((names.attention_out,), (hidden,), queries, config.attention_out_bias, family.transposed)
        if own.gate is None:
            return qkv, out
        return qkv, out, MatrixSpec((names.attention_gate,), (own.heads if own.gate == "head" else queries,), hidden)

    @property
    def cache(self) -> LayerCache | SharedCache:
        own = self.own
        return (
            LayerCache(own.kv_heads, own.head_size, own.window) if own.kv_layer is None else SharedCache(own.kv_layer)
        )

    @property
    def cost(self) -> PartCost:
        return PartCost(sum(matrix.elements for matrix in self.matrices), 2 * self.qkv_widths[0], self.own.window)

    @property
    def split_dimensions(self) -> list[SplitDimension]:
        kv_heads = SplitDimension("{} key/value heads", self.own.kv_heads, may_repeat=True)
        return [SplitDimension("{} attention heads", self.own.heads), kv_heads]

    def load(self, loader: Loader, prefix: str) -> "Attention":
        config, names, (qkv, out, *gate) = self.config, self.config.family.names, self.matrices
        rope, ranks = loader.rope_table(self.own.rope), loader.ranks
        spec, of_heads = replace(self, ranks=ranks.size), Share.of_each(ranks, [self.own.heads])
        return Attention(
            spec,
            rope,
            steps=load_qkv_steps(config, self.own, spec.own, loader, prefix, positions=len(rope)),
            norm=load_optional_norm(config, loader, prefix, names.attention_norm),
            qkv=loader.matrix(qkv._replace(share=self._qkv_share(ranks)), prefix),
            out=loader.projection(out, prefix),
            out_norm=load_optional_norm(config, loader, prefix, names.attention_out_norm),
            gate=loader.matrix(gate[0].shared_out(ranks), prefix) if gate else None,
            sinks=of_heads.take_outputs(loader.vector(prefix + names.sinks, self.own.heads)).clone()
            if names.sinks
            else None,
            columns=_Columns.of(spec, loader.ops.device) if self.own.gate_in_queries else None,
        )

    def _qkv_share(self, ranks: RankGroup) -> Share:
        widths, size, heads = (
            self.matrices[0].outputs,
            self.own.head_size,
            own_heads(self.own.kv_heads, ranks.rank, ranks.size),
        )
        keys = range(heads.start * size, heads.stop * size)
        return Share.within(widths, [ranks.share(widths[0]), keys, keys][: len(widths)])


class _Columns(NamedTuple):
    """Where things are in a projected row whose heads of queries alternate with their gates."""

    qkv: Tensor
    gates: Tensor

    @classmethod
    def of(cls, spec: AttentionSpec, device: torch.device) -> "_Columns":
        end = 2 * spec.qkv_widths[0]
        columns = torch.arange(sum(spec.matrices[0].outputs), dtype=torch.int32, device=device)
        queries, gates = columns[:end].view(spec.own.heads, 2, -1).unbind(1)
        return cls(torch.cat([queries.flatten(), columns[end:]]), gates.flatten())


@dataclass(frozen=True, eq=False)
class Attention:
    spec: AttentionSpec
    rope: Tensor
    steps: list[QkvStep]
    norm: Norm | None
    qkv: FusedMatrix
    out: FusedMatrix
    out_norm: Norm | None
    gate: FusedMatrix | None
    sinks: Tensor | None
    columns: _Columns | None

    @property
    def matrices(self) -> tuple[FusedMatrix, ...]:
        return (self.qkv, self.out, self.gate) if self.gate else (self.qkv, self.out)

    def mix(self, fwd: ForwardPass) -> Tensor:
        ops, own, cap = fwd.ops, self.spec.own, self.spec.config.attention_cap
        normed = fwd.normed(self.norm)
        if self.columns:
            projected = fwd.linear(normed, self.qkv, fwd.buffer("projected", self.qkv.outputs))
            qkv = fwd.gathered("qkv", projected, self.columns.qkv)
        else:
            qkv = fwd.linear(normed, self.qkv, fwd.buffer("qkv", sum(self.spec.qkv_widths)))
        for step in self.steps:
            qkv = step(fwd, qkv)
        if own.kv_layer is None:
            batch, kv, index = fwd.cache(self.spec.layer)
            ops.rope_write_kv(batch, qkv, self.rope, kv, index)
        else:
            batch, kv, index = fwd.cache(own.kv_layer)
            ops.rotate(batch, qkv, self.rope, own.head_size)
        attended = fwd.buffer("attended", self.spec.qkv_widths[0])
        ops.attention(batch, qkv, kv, index, own.scale, own.window, attended, cap, self.sinks)
        if self.gate:
            ops.gate(attended, fwd.linear(normed, self.gate, fwd.buffer("gates", self.gate.outputs)), "softplus")
        if self.columns:
            ops.gate(attended, fwd.gathered("gates", projected, self.columns.gates), "sigmoid")
        return attended

    def project(self, fwd: ForwardPass, mixed: Tensor) -> None:
        fwd.project_to_residual(mixed, self.out, self.out_norm)
