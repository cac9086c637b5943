"""The per-step descriptor: which rows a step computes, and where their KV lives."""

from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from asyncllm.ops.state_plan import StatePlan, StateTable

NO_SLOT = -1
# The buffer begins with this many of `Batch`'s fields. Then come two for each cache group, those of any `StateTables`,
# and the block tables.
COMMON_FIELDS = 6


class StepLimits(NamedTuple):
    """The most that one step may hold."""

    rows: int
    sequences: int
    logit_rows: int
    context: int
    block_size: int


class Span(NamedTuple):
    """Consecutive rows of one sequence."""

    tokens: Sequence[int]  # `~i` stands for the token that logit row `i` of the previous step sampled
    start: int  # the position of the first row
    blocks: "array[int]"  # typecode "i"; covers every position up to the last row's
    logit_rows: int  # how many of its last rows need logits
    adapter_slot: int = NO_SLOT
    other_blocks: "Sequence[array[int]]" = ()  # the tables of the cache groups after the first
    state: StatePlan | None = None  # in a model with recurrent layers
    pooled: Sequence[int] = ()  # those of its rows, counted from 0, whose final states are wanted without logits


class StateTables(NamedTuple):
    """The spans' `StatePlan`s. An entry says where a state's table begins in `block_tables`, or is NO_SLOT."""

    sources: Tensor  # [sequences] NO_SLOT for zeros
    targets: Tensor  # [sequences] NO_SLOT on padding, which has no rows and writes nothing
    copies: Tensor  # [rows] gets the state after that row


class Batch(NamedTuple):
    """int32 views, cut to this step's counts. Their addresses never change, so a recording can keep them."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    kv_slots: Tensor  # [rows] block * block_size + offset; NO_SLOT on padding, which writes no KV
    adapter_slots: Tensor  # [rows]
    logit_rows: Tensor  # [logit rows] indices of rows
    logit_adapter_slots: Tensor  # [logit rows]
    row_starts: Tensor  # [sequences + 1] sequence s has rows row_starts[s] up to row_starts[s + 1]
    table_starts: Tensor  # [sequences] where each sequence's blocks begin in block_tables
    block_tables: Tensor
    sampled: Tensor  # [limits.logit_rows] the tokens that the previous step sampled
    context: int  # the most tokens that a sequence can have
    other_groups: Sequence[tuple[Tensor, Tensor]] = ()  # the kv_slots and table_starts of the groups after the first
    states: StateTables | None = None  # in a model with recurrent layers
    state_blocks: int = 0  # the length of each state's table
    longest_span: int = 1  # no sequence has more rows than this
    pooled_rows: int = 0  # this many at the end of `logit_rows` need only their final states, and skip the head
    lengths: Tensor | None = (
        None  # [rows] of each row's sequence, all of which is cached. Makes attention bidirectional
    )

    def of_group(self, group: int) -> "Batch":
        """The same rows, with that cache group's slots and tables."""
        if not group:
            return self
        kv_slots, table_starts = self.other_groups[group - 1]
        return self._replace(kv_slots=kv_slots, table_starts=table_starts)


class BatchBuffer:
    """Packs spans into one array, so that a step costs one copy to the device."""

    def __init__(
        self,
        limits: StepLimits,
        device: torch.device,
        upload: Callable[[npt.NDArray[np.int32], Tensor], None],
        spacings: Sequence[int] = (1,),
        state_blocks: int = 0,
    ) -> None:
        """`spacings` has the `KVCache.spacing` of each cache group. A recurrent state takes `state_blocks`."""
        self.limits = limits
        self._upload, self._spacings, self._state_blocks = upload, spacings, state_blocks
        table_entries = len(spacings) * limits.sequences * -(-limits.context // limits.block_size)
        table_entries += (2 * limits.sequences + limits.rows) * state_blocks  # sources, targets and copies
        sizes = [*self._field_sizes(*limits[:3]), table_entries]
        # Fields start on 16-byte boundaries, which the GPU kernels are specialised for.
        *self._offsets, total = accumulate((-(-size // 4) * 4 for size in sizes), initial=0)
        self._host = np.zeros(total, np.int32)
        self._device = torch.empty(total, dtype=torch.int32, device=device)
        self._words = self._host.data
        # Slices are cached: a step leaves the CPU's caches cold, and slicing a tensor then costs tens of microseconds.
        self._leading = lru_cache(8)(partial(_leading, self._host, self._device))
        self._views: dict[tuple[int, int, int], Batch] = {}
        self.sampled = torch.zeros(limits.logit_rows, dtype=torch.int32, device=device)

    def view(self, rows: int, sequences: int, logit_rows: int) -> Batch:
        """The descriptor cut to these counts, whatever it now holds. A recording is made against such a view."""
        counts = (rows, sequences, logit_rows)
        if batch := self._views.get(counts):
            return batch
        sizes = [*self._field_sizes(*counts), len(self._host)]
        *fields, tables = [self._device[at : at + size] for at, size in zip(self._offsets, sizes, strict=True)]
        end = COMMON_FIELDS + 2 * len(self._spacings)
        (tokens, positions, *rest), by_group = fields[:COMMON_FIELDS], fields[COMMON_FIELDS:end]
        (kv_slots, table_starts), *others = zip(by_group[::2], by_group[1::2], strict=True)
        states = StateTables._make(fields[end:]) if self._state_blocks else None
        tensors = [tokens, positions, kv_slots, *rest, table_starts, tables, self.sampled]
        longest_span = rows - (sequences - 1)  # each other sequence takes a row, or stands for a padding row
        batch = Batch._make([*tensors, self.limits.context, others, states, self._state_blocks, longest_span, 0, None])
        if rows == sequences == logit_rows:  # decode steps repeat; mixed ones are too varied to keep
            self._views[counts] = batch
        return batch

    def load(self, spans: Sequence[Span], padding: int = 0) -> Batch:
        """Upload `spans`, and `padding` dummy rows. Returns the view for these counts."""
        *counts, pooled_rows = self._write(spans, padding)
        batch = self.view(*counts)
        return batch._replace(pooled_rows=pooled_rows) if pooled_rows and not padding else batch

    def load_bucket(self, spans: Sequence[Span], rows: int) -> None:
        """Upload `spans` for a CUDA graph of `rows` rows. All counts are padded to those that it was recorded with."""
        self._write(spans, rows - sum(len(span.tokens) for span in spans), least=rows)

    def _write(self, spans: Sequence[Span], padding: int, least: int = 0) -> tuple[int, int, int, int]:
        """Returns the counts of rows, sequences, logit rows and pooled rows.

        Within their limits, the sequences and the logit rows are padded to at least `least`.
        """
        tokens: list[int] = []
        positions: list[int] = []
        adapter_slots: list[int] = []
        logit_rows: list[int] = []
        pooled_rows: list[int] = []
        row_starts = [0]
        for own, start, _, own_logit_rows, adapter_slot, _, _, pooled in spans:
            if pooled:
                pooled_rows += [len(tokens) + row for row in pooled]
            tokens += own
            positions += range(start, start + len(own))
            adapter_slots += [adapter_slot] * len(own)
            logit_rows += range(len(tokens) - own_logit_rows, len(tokens))
            row_starts.append(len(tokens))
        logit_rows += pooled_rows

        rows, sequences, logits = len(tokens) + padding, len(spans), len(logit_rows)
        if rows > self.limits.rows or sequences > self.limits.sequences or logits > self.limits.logit_rows:
            raise ValueError(f"{rows} rows, {sequences} sequences and {logits} logit rows exceed {self.limits}")
        sequences = min(max(sequences + padding, least), self.limits.sequences)
        logits = min(max(logits + padding, least), self.limits.logit_rows)
        logit_slots = [adapter_slots[row] for row in logit_rows]
        fields = [tokens, positions, adapter_slots, logit_rows, logit_slots, row_starts]
        used = self._offsets[-1]
        for group in range(len(self._spacings)):
            kv_slots, table_starts, used = self._write_tables(spans, group, used)
            fields += kv_slots, table_starts
        fillers = [0, 0, NO_SLOT, 0, NO_SLOT, len(tokens), *(NO_SLOT, 0) * len(self._spacings)]
        if self._state_blocks:
            state_fields, used = self._write_states(spans, used)
            fields += state_fields
            fillers += [NO_SLOT] * len(state_fields)
        sizes = self._field_sizes(rows, sequences, logits)
        for offset, size, values, filler in zip(self._offsets, sizes, fields, fillers, strict=False):
            self._words[offset : offset + size] = array("i", values + [filler] * (size - len(values)))
        self._upload(*self._leading(used))
        return rows, sequences, logits, len(pooled_rows)

    def _write_tables(self, spans: Sequence[Span], group: int, offset: int) -> tuple[list[int], list[int], int]:
        """Put a group's tables at `offset`. Returns its `kv_slots` and `table_starts`, and where the tables end."""
        size, spacing, before = self.limits.block_size, self._spacings[group], offset - self._offsets[-1]
        stride = size * spacing
        kv_slots: list[int] = []
        table_starts, tables = [], array("i")
        for tokens, start, first_blocks, _, _, other_blocks, _, _ in spans:
            blocks = other_blocks[group - 1] if group else first_blocks
            for position in range(start, start + len(tokens)):
                kv_slots.append(blocks[position // size] * stride + position % size)
            table_starts.append(before + len(tables))
            tables += blocks
        end = offset + len(tables)
        self._words[offset:end] = tables
        if spacing != 1:
            self._host[offset:end] *= spacing
        return kv_slots, table_starts, end

    def _write_states(self, spans: Sequence[Span], offset: int) -> tuple[list[list[int]], int]:
        """Put the states' tables at `offset`. Returns the fields of `StateTables`, and where the tables end."""
        tables, before = array("i"), offset - self._offsets[-1]

        def place(table: StateTable) -> int:
            if len(table) != self._state_blocks:  # the kernels would go on into another state's table
                raise ValueError(f"a state takes {self._state_blocks} blocks, not {len(table)}")
            tables.extend(table)
            return before + len(tables) - len(table)

        sources, targets, copies = [], [], []
        for tokens, start, _, _, _, _, plan, _ in spans:
            if plan is None:
                raise ValueError("in a model with recurrent layers, each span needs a state")
            sources.append(NO_SLOT if plan.source is None else place(plan.source))
            targets.append(sources[-1] if plan.source is plan.target else place(plan.target))
            by_row = [NO_SLOT] * len(tokens)
            for position, table in plan.copies:
                row = position - start - 1
                if not 0 <= row < len(tokens) or by_row[row] != NO_SLOT:
                    raise ValueError(f"no row from position {start} is free to copy the state at {position}")
                by_row[row] = place(table)
            copies += by_row
        self._words[offset : offset + len(tables)] = tables
        return [sources, targets, copies], offset + len(tables)

    def _field_sizes(self, rows: int, sequences: int, logit_rows: int) -> list[int]:
        """The length of each field that comes before the block tables."""
        groups = (rows, sequences) * len(self._spacings)
        states = (sequences, sequences, rows) if self._state_blocks else ()
        return [rows, rows, rows, logit_rows, logit_rows, sequences + 1, *groups, *states]


def _leading(host: npt.NDArray[np.int32], device: Tensor, size: int) -> tuple[npt.NDArray[np.int32], Tensor]:
    return host[:size], device[:size]
