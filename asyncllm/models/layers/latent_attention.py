"""Multi-head latent attention (MLA), in which a token caches one short vector for all heads.

That vector is a rotary key followed by a latent. As trained, `kv_b_proj` expands the latent to a key and a value for
each head. Here nothing is expanded. A head's key matrix is applied to its query instead, and its value matrix to the
latents that the head has mixed, which is the same sum in another order. Prefill does this too, so it gives the same
bits as decoding. Ranks share out the heads, and each keeps the whole cached vector.

A `WeightSource` gives those matrices in one of two ways. Either it has `self_attn.kv_b_proj`, as in `transformers`, or
it has `self_attn.k_b_proj.N` of `[latent, plain]` and `self_attn.v_b_proj.N` of `[value, latent]` for each head N.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from asyncllm.checkpoints.head_matrices import KEYS, VALUES, WHOLE, HeadMatrices
from asyncllm.kvcache.groups.layers import LayerCache
from asyncllm.models.config import ModelConfig
from asyncllm.models.cost import PartCost
from asyncllm.models.latent_config import LatentConfig
from asyncllm.models.layers.forward_pass import ForwardPass
from asyncllm.models.layers.norm import Norm, load_optional_norm
from asyncllm.models.loader import Loader, MatrixSpec
from asyncllm.models.shares import Share, SplitDimension
from asyncllm.ops.operands import FusedMatrix, FusedStack

INNER_NORM_EPS = 1e-6  # DeepSeek's code and `transformers` use this for both inner norms, whatever rms_norm_eps says


@dataclass(frozen=True)
class LatentAttentionSpec:
    config: ModelConfig
    latent: LatentConfig
    layer: int

    @cached_property
    def matrices(self) -> tuple[MatrixSpec, ...]:
        """The one or two that make the queries, the one that compresses, the heads' keys and values, and the output."""
        config, latent, hidden, heads = self.config, self.latent, self.config.hidden_size, self.config.heads

        def matrix(name: str, outputs: int, inputs: int, bias: bool = False, stacked: int = 0) -> MatrixSpec:
            return MatrixSpec((f"self_attn.{name}",), (outputs,), inputs, bias, stacked=stacked)

        width, rank = heads * (latent.plain_size + latent.rotary_size), latent.query_rank
        queries = [matrix("q_proj", width, hidden)]
        if rank:
            queries = [matrix("q_a_proj", rank, hidden, config.qkv_bias), matrix("q_b_proj", width, rank)]
        return (
            *queries,
            matrix("kv_a_proj_with_mqa", latent.cached_size, hidden, config.qkv_bias),
            matrix(KEYS + ".{}", latent.size, latent.plain_size, stacked=heads),
            matrix(VALUES + ".{}", latent.value_size, latent.size, stacked=heads),
            matrix("o_proj", hidden, heads * latent.value_size, config.attention_out_bias),
        )

    @property
    def cache(self) -> LayerCache:
        """One head, whose key and value are the two halves of the vector."""
        return LayerCache(1, self.latent.cached_size // 2)

    @property
    def cost(self) -> PartCost:
        per_key = self.config.heads * (self.latent.cached_size + self.latent.size)
        return PartCost(sum(matrix.elements for matrix in self.matrices), per_key)

    @property
    def split_dimensions(self) -> list[SplitDimension]:
        return [SplitDimension("{} attention heads", self.config.heads)]

    def load(self, loader: Loader, prefix: str) -> "LatentAttention":
        config, latent, (*queries, compress, keys, values, out) = self.config, self.latent, self.matrices
        queries[-1], own_heads = queries[-1].shared_out(loader.ranks), Share(members=loader.ranks.share(config.heads))
        expansion, of_heads = f"{prefix}self_attn.{WHOLE}", loader
        if f"{prefix}{keys.modules[0].format(0)}.weight" not in loader.source:
            sizes = config.heads, latent.plain_size, latent.value_size, latent.size
            of_heads = loader.reading(HeadMatrices(loader.source, expansion, *sizes))

        def inner_norm(name: str, size: int) -> Tensor:
            return loader.vector(f"{prefix}self_attn.{name}.weight", size)[None]

        return LatentAttention(
            self,
            _Columns.of(latent, loader.ops.device),
            rope=loader.rope_table(config.rope),
            norm=load_optional_norm(config, loader, prefix, config.family.names.attention_norm),
            queries=tuple(loader.matrix(one, prefix) for one in queries),
            query_norm=inner_norm("q_a_layernorm", latent.query_rank) if latent.query_rank else None,
            compress=loader.matrix(compress, prefix),
            latent_norm=inner_norm("kv_a_layernorm", latent.size),
            expansion=expansion,
            keys=of_heads.stack(keys._replace(share=own_heads), prefix),
            values=of_heads.stack(values._replace(share=own_heads), prefix),
            out=loader.projection(out, prefix),
        )


class _Columns(NamedTuple):
    """The checkpoint's projections end with the rotary part, and the ops need it first, in Llama's pairs."""

    plain_query: Tensor
    rotary_query: Tensor
    cached: Tensor

    @classmethod
    def of(cls, latent: LatentConfig, device: torch.device) -> "_Columns":
        plain, rotary, latents = (
            torch.arange(size, dtype=torch.int32, device=device)
            for size in (latent.plain_size, latent.rotary_size, latent.size)
        )
        if latent.interleaved:
            rotary = torch.cat([rotary[0::2], rotary[1::2]])
        return cls(plain, latent.plain_size + rotary, torch.cat([latent.size + rotary, latents]))


@dataclass(frozen=True, eq=False)
class LatentAttention:
    spec: LatentAttentionSpec
    columns: _Columns
    rope: Tensor
    norm: Norm | None
    queries: tuple[FusedMatrix, ...]
    query_norm: Tensor | None  # between the two matrices of `queries`, if there are two
    compress: FusedMatrix
    latent_norm: Tensor
    expansion: str  # the name of `kv_b_proj`, which is how an adapter knows the next two
    keys: FusedStack
    values: FusedStack
    out: FusedMatrix

    @property
    def matrices(self) -> tuple[FusedMatrix, ...]:
        return *self.queries, self.compress, self.out

    @property
    def heads(self) -> int:
        """This rank's."""
        return len(self.keys.segments[0])

    def mix(self, fwd: ForwardPass) -> Tensor:
        ops, config, latent = fwd.ops, self.spec.config, self.spec.latent
        batch, kv, index = fwd.cache(self.spec.layer)
        x = fwd.normed(self.norm)
        compressed = fwd.linear(x, self.compress, fwd.buffer("compressed", latent.cached_size))
        cached = fwd.buffer("cached", latent.cached_size)
        ops.gather_columns(compressed, self.columns.cached, cached)
        ops.head_norm(cached, self.latent_norm, INNER_NORM_EPS, first_column=latent.rotary_size)
        ops.rope_write_kv(batch, cached, self.rope, kv, index)
        queries, attended = self._absorbed_queries(fwd, x), fwd.buffer("attended", self.heads * latent.size)
        ops.latent_attention(batch, queries, kv, index, config.attention_scale, attended)
        return attended

    def project(self, fwd: ForwardPass, mixed: Tensor) -> None:
        values = fwd.buffer("values", self.heads * self.values.outputs)
        fwd.grouped_linear(self._by_head(mixed), self.values, None, self._by_head(values))
        fwd.project_to_residual(values, self.out, None)

    def _absorbed_queries(self, fwd: ForwardPass, x: Tensor) -> Tensor:
        """Each head becomes as long as the cached vector: its rotary part, then its plain part times its key matrix."""
        latent, heads = self.spec.latent, self.heads
        if self.query_norm is not None:
            x = fwd.linear(x, self.queries[0], fwd.buffer("query latent", latent.query_rank))
            fwd.ops.head_norm(x, self.query_norm, INNER_NORM_EPS)
        queries = self._by_head(fwd.linear(x, self.queries[-1], fwd.buffer("queries", self.queries[-1].outputs)))
        plain = self._by_head(fwd.buffer("plain queries", heads * latent.plain_size))
        absorbed, over_heads = fwd.buffer("absorbed", heads * latent.cached_size), fwd.ops.over_choices(heads)
        over_heads.gather_columns(queries, self.columns.rotary_query, self._by_head(absorbed))
        over_heads.gather_columns(queries, self.columns.plain_query, plain)
        fwd.grouped_linear(plain, self.keys, None, self._by_head(absorbed), first_column=latent.rotary_size)
        fwd.ops.rotate(fwd.batch, absorbed, self.rope, latent.cached_size)
        return absorbed

    def _by_head(self, x: Tensor) -> Tensor:
        """A view with a row for each head of each row."""
        return x.view(-1, x.shape[1] // self.heads)
