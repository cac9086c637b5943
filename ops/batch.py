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

NO_SLOT = -1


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


class BatchBuffer:
    """Packs spans into one array, so that a step costs one copy to the device."""

    def __init__(
        self, limits: StepLimits, device: torch.device, upload: Callable[[npt.NDArray[np.int32], Tensor], None]
    ) -> None:
        self.limits = limits
        self._upload = upload
        table_entries = limits.sequences * -(-limits.context // limits.block_size)
        sizes = [*_field_sizes(*limits[:3]), table_entries]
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
        sizes = [*_field_sizes(*counts), len(self._host)]
        fields = [self._device[offset : offset + size] for offset, size in zip(self._offsets, sizes, strict=True)]
        batch = Batch._make([*fields, self.sampled, self.limits.context])
        if rows == sequences == logit_rows:  # decode steps repeat; mixed ones are too varied to keep
            self._views[counts] = batch
        return batch

    def load(self, spans: Sequence[Span], padding: int = 0) -> Batch:
        """Upload `spans`, and `padding` dummy rows to reach a CUDA graph's size. Returns the view for these counts."""
        block_size = self.limits.block_size
        tokens: list[int] = []
        positions: list[int] = []
        kv_slots: list[int] = []
        adapter_slots: list[int] = []
        logit_rows: list[int] = []
        row_starts, table_starts, tables = [0], [], array("i")
        for span in spans:
            own_positions = range(span.start, span.start + len(span.tokens))
            tokens += span.tokens
            positions += own_positions
            kv_slots += [span.blocks[p // block_size] * block_size + p % block_size for p in own_positions]
            adapter_slots += [span.adapter_slot] * len(span.tokens)
            logit_rows += range(len(tokens) - span.logit_rows, len(tokens))
            row_starts.append(len(tokens))
            table_starts.append(len(tables))
            tables += span.blocks

        rows, sequences, logits = len(tokens) + padding, len(spans), len(logit_rows)
        if rows > self.limits.rows or sequences > self.limits.sequences or logits > self.limits.logit_rows:
            raise ValueError(f"{rows} rows, {sequences} sequences and {logits} logit rows exceed {self.limits}")
        sequences = min(sequences + padding, self.limits.sequences)
        logits = min(logits + padding, self.limits.logit_rows)
        logit_slots = [adapter_slots[row] for row in logit_rows]
        fields = (tokens, positions, kv_slots, adapter_slots, logit_rows, logit_slots, row_starts, table_starts)
        fillers = (0, 0, NO_SLOT, NO_SLOT, 0, NO_SLOT, len(tokens), 0)
        sizes = _field_sizes(rows, sequences, logits)
        for offset, size, values, filler in zip(self._offsets, sizes, fields, fillers, strict=False):
            self._words[offset : offset + size] = array("i", values + [filler] * (size - len(values)))
        used = self._offsets[-1] + len(tables)
        self._words[self._offsets[-1] : used] = tables
        self._upload(*self._leading(used))
        return self.view(rows, sequences, logits)


def _leading(host: npt.NDArray[np.int32], device: Tensor, size: int) -> tuple[npt.NDArray[np.int32], Tensor]:
    return host[:size], device[:size]


def _field_sizes(rows: int, sequences: int, logit_rows: int) -> list[int]:
    """The length of each of `Batch`'s fields that comes before the block tables."""
    return [rows, rows, rows, rows, logit_rows, logit_rows, sequences + 1, sequences]
