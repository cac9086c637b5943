"""What some families do to a row's queries, keys and values between their projection and RoPE. Llama does nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from asyncllm.kvcache.groups.layers import own_heads
from asyncllm.models.attention_config import AttentionConfig, QueryGrowth
from asyncllm.models.config import ModelConfig
from asyncllm.models.layers.forward_pass import ForwardPass
from asyncllm.models.layers.norm import load_norm
from asyncllm.models.loader import Loader
from asyncllm.ops.rank_group import RankGroup

# It is given rows that hold queries, keys and values in turn, and returns them changed, usually in place.
QkvStep = Callable[[ForwardPass, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class CopyColumns:
    columns: Tensor
    to: int

    def __call__(self, fwd: ForwardPass, qkv: Tensor) -> Tensor:
        fwd.ops.gather_columns(qkv, self.columns, qkv, self.to)
        return qkv


@dataclass(frozen=True, eq=False)
class NormHeads:
    weight: Tensor  # a row for each run of columns that is normed together
    eps: float
    first_column: int = 0

    def __call__(self, fwd: ForwardPass, qkv: Tensor) -> Tensor:
        fwd.ops.head_norm(qkv, self.weight, self.eps, self.first_column)
        return qkv


@dataclass(frozen=True, eq=False)
class OverAllRanks:
    """Runs steps that need every head of the queries and keys, and so cost an exchange."""

    steps: list[QkvStep]
    ranks: int
    whole_columns: Tensor  # where the queries and keys are among all ranks' rows, side by side
    own_columns: Tensor  # where this rank's are among those

    @classmethod
    def of(cls, steps: list[QkvStep], whole: AttentionConfig, ranks: RankGroup, device: torch.device) -> Self:
        def heads_of(rank: int) -> list[int]:
            """Its query and key heads, numbered among all of both kinds."""
            queries, keys = (own_heads(count, rank, ranks.size) for count in (whole.heads, whole.kv_heads))
            return [*queries, *(whole.heads + key for key in keys)]

        def columns(heads: list[int]) -> Tensor:
            by_head = torch.tensor(heads)[:, None] * whole.head_size + torch.arange(whole.head_size)
            return by_head.flatten().to(device, torch.int32)

        row_heads = len(heads_of(0)) + len(own_heads(whole.kv_heads, 0, ranks.size))  # with the values
        found = {head: rank * row_heads + at for rank in range(ranks.size) for at, head in enumerate(heads_of(rank))}
        return cls(steps, ranks.size, columns([found[head] for head in sorted(found)]), columns(heads_of(ranks.rank)))

    def __call__(self, fwd: ForwardPass, qkv: Tensor) -> Tensor:
        whole = fwd.gathered("all heads", fwd.all_columns(qkv, self.ranks * qkv.shape[1]), self.whole_columns)
        for step in self.steps:
            whole = step(fwd, whole)
        fwd.ops.gather_columns(whole, self.own_columns, qkv)
        return qkv


@dataclass(frozen=True, eq=False)
class Reorder:
    columns: Tensor

    def __call__(self, fwd: ForwardPass, qkv: Tensor) -> Tensor:
        return fwd.gathered("reordered qkv", qkv, self.columns)


@dataclass(frozen=True, eq=False)
class ScaleQueries:
    scales: Tensor  # by position
    columns: int

    def __call__(self, fwd: ForwardPass, qkv: Tensor) -> Tensor:
        fwd.ops.scale_by_position(fwd.batch, qkv, self.scales, self.columns)
        return qkv


def load_qkv_steps(
    config: ModelConfig, whole: AttentionConfig, own: AttentionConfig, loader: Loader, prefix: str, positions: int
) -> list[QkvStep]:
    """`own` has only this rank's heads."""
    device, kv_heads = loader.ops.device, own.kv_heads if own.kv_layer is None else 0
    queries, keys = own.heads * own.head_size, kv_heads * own.head_size
    steps: list[QkvStep] = []
    if own.keys_are_values and keys:
        steps.append(
            CopyColumns(torch.arange(queries, queries + keys, dtype=torch.int32, device=device), queries + keys)
        )
    if own.query_key_norm == "all heads" and loader.ranks.size > 1:
        norms = _load_norms(config, whole, whole.kv_heads, loader, prefix)
        steps.append(OverAllRanks.of(norms, whole, loader.ranks, device))
    else:
        steps += _load_norms(config, own, kv_heads, loader, prefix)
    if own.rope_pairs == "neighbours":
        steps.append(Reorder(_neighbours_to_halves(own, kv_heads).to(device, torch.int32)))
    if own.query_growth:
        steps.append(ScaleQueries(_query_scales(own.query_growth, positions).to(device), queries))
    return steps


def _load_norms(config: ModelConfig, own: AttentionConfig, kv_heads: int, loader: Loader, prefix: str) -> list[QkvStep]:
    (query_norm, key_norm), size, eps = config.family.names.query_key_norms or ("", ""), own.head_size, config.norm_eps

    def weight(module: str, width: int) -> Tensor:
        return load_norm(config, loader, prefix + module, width).weight

    if own.query_key_norm is None:
        return []
    if own.query_key_norm == "all heads":
        queries, keys = weight(query_norm, own.heads * size), weight(key_norm, kv_heads * size)
        return [NormHeads(queries[None], eps), NormHeads(keys[None], eps, first_column=len(queries))]
    rows = [weight(query_norm, size)] * own.heads
    if kv_heads:
        rows += [weight(key_norm, size)] * kv_heads
    if own.value_norm:
        rows += [torch.ones_like(rows[0])] * kv_heads
    return [NormHeads(torch.stack(rows), eps)]


def _neighbours_to_halves(own: AttentionConfig, kv_heads: int) -> Tensor:
    """An order of columns in which the kernels' RoPE, which pairs a head's halves, turns what were neighbours.

    Queries and keys are reordered alike, so their products don't change.
    """
    width, heads = int(own.rope["width"]), torch.arange((own.heads + 2 * kv_heads) * own.head_size)
    turned = heads.view(-1, own.head_size)[: own.heads + kv_heads, :width]
    turned.copy_(torch.cat([turned[:, 0::2], turned[:, 1::2]], dim=1))
    return heads


def _query_scales(growth: QueryGrowth, positions: int) -> Tensor:
    return torch.from_numpy(1 + growth.strength * np.log1p(np.arange(positions) // growth.period)).float()
