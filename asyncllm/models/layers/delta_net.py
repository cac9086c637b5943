"""Gated DeltaNet, the recurrent mixer of Qwen3.5 and Qwen3-Next.

One product gives a row's queries, keys and values, its output gate z, and each value head's b and a. The first three
pass through a short convolution, and then through the recurrence that `DeltaRule` describes. Each head of the result
is normed, and multiplied by silu(z). A sequence's state is the recurrence's, followed by the convolution's.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from asyncllm.kvcache.groups.layers import RecurrentCache
from asyncllm.models.config import ModelConfig
from asyncllm.models.cost import PartCost
from asyncllm.models.layers.forward_pass import ForwardPass
from asyncllm.models.layers.norm import Norm, load_optional_norm
from asyncllm.models.layers.short_conv import load_convolution
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.models.recurrent_config import DeltaNetConfig
from asyncllm.models.shares import Share, SplitDimension
from asyncllm.ops.operands import Convolution, DeltaRule, FusedMatrix

_GROUPED_BY_KEY_HEAD = ("qkvz", "ba")
_PASSES = 4  # over the state for each token: it is decayed, read for the key, updated, and read for the query


@dataclass(frozen=True)
class DeltaNetSpec:
    config: ModelConfig
    own: DeltaNetConfig
    layer: int

    @cached_property
    def matrices(self) -> tuple[MatrixSpec, MatrixSpec, MatrixSpec]:
        """The input projection, the convolution's taps, and the projection back."""
        own, hidden = self.own, self.config.hidden_size
        modules = tuple(f"linear_attn.in_proj_{parts}" for parts in own.projections)
        return (
            MatrixSpec(modules, tuple(map(own.width, own.projections)), hidden),
            MatrixSpec(("linear_attn.conv1d",), (own.width("qkv"),), own.taps),
            MatrixSpec(("linear_attn.out_proj",), (hidden,), own.width("v")),
        )

    @property
    def rule_floats(self) -> int:
        return DeltaRule.state_floats(self.own.value_heads, self.own.key_size, self.own.value_size)

    @property
    def cache(self) -> RecurrentCache:
        return RecurrentCache.of([self.rule_floats, *[*map(self.own.width, "qkv")] * (self.own.taps - 1)])

    @property
    def cost(self) -> PartCost:
        return PartCost(sum(matrix.elements for matrix in self.matrices) + _PASSES * self.rule_floats)

    @property
    def split_dimensions(self) -> list[SplitDimension]:
        return [SplitDimension("{} DeltaNet key heads", self.own.key_heads)]

    def load(self, loader: Loader, prefix: str) -> "DeltaNet":
        config, whole, (projection, taps, out), ranks = self.config, self.own, self.matrices, loader.ranks
        own = whole._replace(key_heads=whole.key_heads // ranks.size, value_heads=whole.value_heads // ranks.size)
        by_head = [one for parts in whole.projections for one in ([parts] if parts in _GROUPED_BY_KEY_HEAD else parts)]
        projection = projection._replace(share=Share.of_each(ranks, [*map(whole.width, by_head)]))
        taps = taps._replace(share=Share.of_each(ranks, [*map(whole.width, "qkv")]))

        def vector(name: str, size: int) -> Tensor:
            """Checkpoints keep some of these in float32, since an error in a decay grows with every token."""
            return loader.unrounded(f"{prefix}linear_attn.{name}", size)

        def of_own_heads(name: str) -> Tensor:
            return Share.of_each(ranks, [whole.value_heads]).take_outputs(vector(name, whole.value_heads)).clone()

        # float64 makes the rates round to the same bits on any machine.
        rates = -of_own_heads("A_log").double().exp().float()
        columns = usual_order(own)
        is_in_order = torch.equal(columns, torch.arange(len(columns)))
        return DeltaNet(
            replace(self, own=own),
            norm=load_optional_norm(config, loader, prefix, config.family.names.attention_norm),
            projection=loader.matrix(projection, prefix),
            columns=None if is_in_order else columns.to(loader.ops.device, torch.int32),
            convolution=load_convolution(loader, taps, prefix, is_gated=False),
            rule=DeltaRule(own.key_heads, own.key_size, own.value_size, rates, of_own_heads("dt_bias")),
            head_norm=vector("norm.weight", own.value_size).repeat(own.value_heads, 1),
            out=loader.projection(out, prefix),
        )


@dataclass(frozen=True, eq=False)
class DeltaNet:
    spec: DeltaNetSpec  # with only this rank's heads
    norm: Norm | None
    projection: FusedMatrix
    columns: Tensor | None  # these bring the projection's outputs into the usual order, if they are in another
    convolution: Convolution
    rule: DeltaRule
    head_norm: Tensor  # unlike the family's other norms, it multiplies by the stored weight, with no 1 added
    out: FusedMatrix

    @property
    def matrices(self) -> tuple[FusedMatrix, FusedMatrix]:
        return self.projection, self.out

    def mix(self, fwd: ForwardPass) -> Tensor:
        ops, spec, (states, offset) = fwd.ops, self.spec, fwd.state(self.spec.layer)
        z = range(spec.own.width("qkv"), spec.own.width("qkvz"))
        projected = fwd.linear(fwd.normed(self.norm), self.projection, fwd.buffer("projected", self.projection.outputs))
        if self.columns is not None:
            projected = fwd.gathered("reordered", projected, self.columns)
        qkv, mixed = fwd.buffer("convolved", z.start), fwd.buffer("attended", len(z))
        ops.short_conv(fwd.batch, projected, self.convolution, states, offset + spec.rule_floats, qkv)
        ops.gated_delta(fwd.batch, qkv, projected, self.rule, states, offset, mixed)
        ops.head_norm(mixed, self.head_norm, spec.config.norm_eps)
        ops.gate(mixed, projected, "silu", z)
        return mixed

    def project(self, fwd: ForwardPass, mixed: Tensor) -> None:
        fwd.project_to_residual(mixed, self.out, None)


def usual_order(own: DeltaNetConfig) -> Tensor:
    """Which of the projection's outputs belongs in each column of [q | k | v | z | b | a]."""
    outputs, found = torch.arange(own.width("qkvzba")), dict[str, Tensor]()
    for parts, of_module in zip(own.projections, outputs.split([*map(own.width, own.projections)]), strict=True):
        groups = own.key_heads if parts in _GROUPED_BY_KEY_HEAD else 1
        by_part = of_module.view(groups, -1).split([own.width(part) // groups for part in parts], dim=1)
        found |= dict(zip(parts, by_part, strict=True))
    return torch.cat([found[part].flatten() for part in own.widths])
