"""Runs the steps in which an adapter has an embedding or a head of its own (PEFT's `modules_to_save`).

Such a table is too large to set aside room for in every slot, and a recording can't follow one that is made later. So
the two ends of the model are computed outside the recording: the embedding before it, and these adapters' heads after.
They use the model's own ops, so a row's bits still don't depend on the rest of the batch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from asyncllm.lora.targets import HEAD
from asyncllm.models.decoder import Decoder
from asyncllm.models.layers.lookup import look_up
from asyncllm.ops.batch import BatchBuffer, Span
from asyncllm.ops.operands import Matrix
from asyncllm.ops.program import Program, Scratch


class Tables:
    """The embedding and the head in each slot that has one."""

    def __init__(self, model: Decoder) -> None:
        self._ops = model.ops
        self.embeddings: dict[int, Matrix] = {}
        self.heads: dict[int, Matrix] = {}

    def fill(self, slot: int, tables: Mapping[str, Tensor]) -> None:
        for held in (self.embeddings, self.heads):  # the old ones are freed first, so that the peak is lower
            held.pop(slot, None)
        matrices: dict[int, Matrix] = {}  # by the tensor's id, since a tied embedding and head are one tensor
        for name, table in tables.items():
            if id(table) not in matrices:
                matrices[id(table)] = self._ops.new_matrix(len(table), table.shape[1])
                self._ops.fill_matrix(matrices[id(table)], 0, table)
            (self.heads if name == HEAD else self.embeddings)[slot] = matrices[id(table)]


class ProgramWithTables:
    """A `Program` for steps with adapters. It costs nothing extra until one of them has a table."""

    def __init__(
        self,
        model: Decoder,
        tables: Tables,
        forward: Callable[..., None],
        buffer: BatchBuffer,
        states: Tensor,
        logits: Tensor,
    ) -> None:
        """`forward` is the model's, with its adapters. It leaves its results in `states` and `logits`."""
        self._model, self._ops, self._tables = model, model.ops, tables
        self._forward, self._buffer, self._states, self._logits = forward, buffer, states, logits
        self._programs = [self._ops.record(forward, buffer)]
        self._embedded: Tensor | None = None

    def run(self, spans: Sequence[Span]) -> None:
        if any(span.adapter_slot in self._tables.embeddings for span in spans):
            self._embed(spans).run(spans)
        else:
            self._programs[0].run(spans)
        if self._tables.heads:
            self._apply_heads(spans)

    def kernel_seconds(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for program in self._programs:
            totals |= {name: totals.get(name, 0) + seconds for name, seconds in program.kernel_seconds().items()}
        return totals

    def close(self) -> None:
        for program in self._programs:
            program.close()

    def _embed(self, spans: Sequence[Span]) -> Program:
        """Look up every row's token, and return the program that goes on from there."""
        ops, config = self._ops, self._model.config
        if self._embedded is None:
            self._embedded = self._states.new_empty(self._buffer.limits.rows, config.hidden_size)
            self._programs.append(ops.record(partial(self._forward, embedded=self._embedded), self._buffer))
        tokens = torch.tensor([token for span in spans for token in span.tokens], dtype=torch.int32)
        batch, scale = self._buffer.view(1, 1, 1), config.embedding_scale
        with Scratch(ops.pool, ops.activation_dtype, 0) as scratch:
            base = batch._replace(tokens=tokens), self._model.embedding, config.vocab_size
            look_up(ops, self._model.ranks, scratch, *base, self._embedded[: len(tokens)], scale)
        for table, rows in _rows_by_table(self._tables.embeddings, spans, lambda span: len(span.tokens)):
            with Scratch(ops.pool, ops.activation_dtype, 0) as scratch:
                own = scratch.take(len(rows), config.hidden_size)
                ops.embed(batch._replace(tokens=tokens[rows]), table, own, scale)
                self._embedded[rows] = own
        return self._programs[1]

    def _apply_heads(self, spans: Sequence[Span]) -> None:
        for head, rows in _rows_by_table(self._tables.heads, spans, lambda span: span.logit_rows):
            logits = self._logits.new_empty(len(rows), head.outputs)
            self._ops.linear(self._states[rows], head, logits)
            self._model.finish_logits(self._ops, logits)
            self._logits[rows] = logits


def _rows_by_table(
    tables: Mapping[int, Matrix], spans: Sequence[Span], count: Callable[[Span], int]
) -> Iterator[tuple[Matrix, list[int]]]:
    """Each table that the step uses, and the rows that use it. `count` says how many rows a span has."""
    rows: dict[int, list[int]] = {slot: [] for slot in tables}
    end = 0
    for span in spans:
        first, end = end, end + count(span)
        if span.adapter_slot in rows:
            rows[span.adapter_slot] += range(first, end)
    return ((tables[slot], own) for slot, own in rows.items() if own)
