"""The state that one pass through the model hands from part to part."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from asyncllm.kvcache.paged import LayerKV, LayerState
from asyncllm.models.config import ModelConfig
from asyncllm.models.layers.lookup import look_up
from asyncllm.models.layers.norm import Norm
from asyncllm.ops.batch import Batch
from asyncllm.ops.kernels import Kernels
from asyncllm.ops.operands import FusedMatrix, FusedStack, KVCache, Matrix
from asyncllm.ops.program import Scratch
from asyncllm.ops.rank_group import ALONE, RankGroup

Product = FusedMatrix | FusedStack | Matrix  # the weights of a product, by which adapters know where they apply


class Adapters(Protocol):
    """Adds each row's LoRA adapter to what the base model has computed."""

    def add_to_embedding(self, ops: Kernels, batch: Batch, out: Tensor) -> None: ...

    def add_to_linear(
        self, ops: Kernels, x: Tensor, product: Product, slots: Tensor, out: Tensor, first_column: int
    ) -> None: ...

    def add_to_grouped(
        self,
        ops: Kernels,
        x: Tensor,
        stack: FusedStack,
        slots: Tensor,
        choices: Tensor | None,
        out: Tensor,
        first_column: int,
    ) -> None: ...


class ForwardPass:
    """A part's result waits in `_update` until the next norm adds it to the residual stream, in the same kernel.

    Every rank has the whole residual stream. `shares.py` says how they compute the rest between them.
    """

    def __init__(
        self,
        ops: Kernels,
        batch: Batch,
        scratch: Scratch,
        kv: Mapping[int, LayerKV | LayerState],
        config: ModelConfig,
        adapters: Adapters | None,
        ranks: RankGroup = ALONE,
    ) -> None:
        self.ops, self.batch, self._kv = ops, batch, kv
        self._ranks, self._vocab_size = ranks, config.vocab_size
        self._scratch, self._hidden_size, self._adapters = scratch, config.hidden_size, adapters
        self._residual_multiplier = config.residual_multiplier
        self._rows, self._adapter_slots = len(batch.tokens), batch.adapter_slots
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self._residual = scratch.take(self._rows, self._hidden_size)
        self._update: Tensor | None = None
        self.layer_embeddings: Tensor | None = None  # every layer's, side by side, in a model that has them

    def cache(self, layer: int) -> tuple[Batch, KVCache, int]:
        """What the KV ops take to reach a layer's KV. For a layer with a `SharedCache`, that is another's."""
        own = self._kv[layer]
        assert isinstance(own, LayerKV)
        return self.batch.of_group(own.group), own.cache, own.place

    def state(self, layer: int) -> LayerState:
        """What the recurrent ops take to reach a layer's state."""
        own = self._kv[layer]
        assert isinstance(own, LayerState)
        return own

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Room for an activation. Layers that ask for the same name and width share it."""
        if (buffer := self._buffers.get((name, width))) is None:
            buffer = self._buffers[name, width] = self._scratch.take(self._rows, width, dtype)
        return buffer

    def gathered(self, name: str, x: Tensor, columns: Tensor) -> Tensor:
        """These columns of `x`, in the buffer of that name."""
        out = self.buffer(name, len(columns))
        self.ops.gather_columns(x, columns, out)
        return out

    def embed(self, tokens: FusedMatrix, scale: float, positions: FusedMatrix | None, embedded: Tensor | None) -> None:
        """Start the residual stream."""
        if embedded is None:
            self.look_up(tokens, self._residual, scale)
        else:
            self._residual = embedded[: self._rows]
        if self._adapters:
            self._adapters.add_to_embedding(self.ops, self.batch, self._residual)
        if positions:
            self.add_embedding(positions, self.batch.positions)

    def look_up(self, table: FusedMatrix, out: Tensor, scale: float) -> None:
        look_up(self.ops, self._ranks, self._scratch, self.batch, table, self._vocab_size, out, scale)

    def add_embedding(self, table: FusedMatrix, ids: Tensor) -> None:
        """Add to each row of the residual stream the table's row that `ids` names."""
        self.normed(None)
        self.ops.embed(self.batch._replace(tokens=ids), table.segments[0], self.update())

    def norm_residual(self, norm: Norm) -> None:
        """Replace the residual stream by its norm, as a model does whose norms come after its parts."""
        self.normed(norm, self._residual)

    def normed(self, norm: Norm | None, out: Tensor | None = None) -> Tensor:
        """Add the waiting update to the residual stream, and return the norm of the sum, or without one the sum."""
        update, self._update = self._update, None
        if norm is None:
            if update is not None:
                self.ops.add_scale(update, self._residual, 1)
            return self._residual
        out = self.buffer("normed", self._hidden_size) if out is None else out
        self.ops.add_norm(update, self._residual, norm.weight, norm.eps, out, norm.bias)
        return out

    def linear(self, x: Tensor, matrix: FusedMatrix, out: Tensor, first_column: int = 0) -> Tensor:
        column = first_column
        for segment in matrix.segments:
            self.ops.linear(x, segment, out, column)
            column += segment.outputs
        self.adapt(x, matrix, out, first_column)
        return out

    def adapt(self, x: Tensor, product: Product, out: Tensor, first_column: int = 0) -> None:
        """Add to `out` what each row's adapter changes in a product that has been computed from `x`."""
        if self._adapters:
            self._adapters.add_to_linear(self.ops, x, product, self._adapter_slots, out, first_column)

    def grouped_linear(
        self, x: Tensor, stack: FusedStack, choices: Tensor | None, out: Tensor, first_column: int = 0
    ) -> Tensor:
        column = first_column
        for segment in stack.segments:
            self.ops.grouped_linear(x, segment, choices, out, column)
            column += segment.outputs
        if self._adapters:
            self._adapters.add_to_grouped(self.ops, x, stack, self._adapter_slots, choices, out, first_column)
        return out

    def all_columns(self, x: Tensor, width: int) -> Tensor:
        """`x` if it has that width, and otherwise every rank's side by side. It may have a row for each choice."""
        if x.shape[1] == width:
            return x
        choices = len(x) // self._rows
        whole = self.buffer("all columns", choices * width).view(-1, width)
        self.ops.over_choices(choices).call(self._ranks.all_gather, x, whole)
        return whole

    @contextmanager
    def joined(self, out: Tensor, outputs: int) -> Iterator[Tensor]:
        """Yields room for the result of this rank's projection, which has `outputs`. Then `out` gets the whole."""
        if outputs < out.shape[1]:
            yield (own := self.buffer("own outputs", outputs))
            self.ops.call(self._ranks.all_gather, own, out)
        else:
            yield out
            if self._ranks.size > 1:
                self.ops.call(self._ranks.all_reduce, out)

    def wait_for_ranks(self) -> None:
        """Once a step has ended on rank 0, its blocks may be copied or reused. By then all must have written theirs."""
        if self._ranks.size > 1:
            self.ops.call(self._ranks.all_reduce, self.buffer("ignored", 1, torch.int32))

    def head(self, states: Tensor, matrix: FusedMatrix, logits: Tensor) -> None:
        """A rank writes its logits in their place among all. A `buffer` would be that wide for every row."""
        own = self._ranks.share(self._vocab_size)
        self.linear(states, matrix, logits, own.start)
        if self._ranks.size > 1:
            self.ops.call(self._ranks.all_gather, logits[:, own.start : own.stop], logits)

    def update(self) -> Tensor:
        """Where a part leaves its result, if it does not end in one projection."""
        self._update = self.buffer("update", self._hidden_size)
        return self._update

    def project_to_residual(self, x: Tensor, matrix: FusedMatrix, norm: Norm | None) -> None:
        """End a part with its output projection, and with the norm that some families put after it."""
        with self.joined(update := self.update(), matrix.outputs) as own:
            self.linear(self.all_columns(x, matrix.inputs), matrix, own)
        if norm is not None:
            self.ops.add_norm(None, update, norm.weight, norm.eps, update, norm.bias)
        if self._residual_multiplier:
            self.ops.add_scale(None, update, self._residual_multiplier)

    def scale_residual(self, scale: float) -> None:
        update, self._update = self._update, None
        self.ops.add_scale(update, self._residual, scale)

    def keep_logit_rows(self, mixed: Tensor) -> Tensor:
        """Go on with only the rows that need logits. Returns those rows of `mixed`."""
        self._rows = rows = len(self.batch.logit_rows)

        def keep(x: Tensor) -> Tensor:
            kept = self._scratch.take(rows, x.shape[1])
            self.ops.keep_logit_rows(self.batch, x, kept)
            return kept

        mixed, self._residual = keep(mixed), keep(self._residual)
        if self.layer_embeddings is not None:
            self.layer_embeddings = keep(self.layer_embeddings)
        self.ops, self._adapter_slots = self.ops.over_logit_rows(), self.batch.logit_adapter_slots
        self._buffers = {key: buffer[:rows] for key, buffer in self._buffers.items()}
        return mixed

    def keep_head_rows(self) -> int:
        """Go on with only the logit rows that are not pooled, which come first. Returns their count."""
        self._rows -= self.batch.pooled_rows
        self.ops, self._adapter_slots = self.ops.over_head_rows(), self._adapter_slots[: self._rows]
        return self._rows
