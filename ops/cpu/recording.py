"""A model step as a list of native calls."""

import ctypes
from collections import defaultdict
from collections.abc import Sequence

import torch

from asyncllm.ops.batch import BatchBuffer, Span
from asyncllm.ops.cpu.library import Calls, Counts, Field, Kernels, Kind
from asyncllm.ops.pool import DevicePool, Pin


class Recording:
    """Made once, against the largest batch. The kernels read each step's counts, so nothing is padded."""

    def __init__(self, kernels: Kernels, pool: DevicePool, buffer: BatchBuffer) -> None:
        self.calls = Calls()
        self.pin = Pin(pool)
        self.over_logit_rows = False  # for the calls still to be recorded
        self._kernels = kernels
        self._buffer = buffer

    def add(self, kind: Kind, dtype: torch.dtype, rows: int, fields: Sequence[Field]) -> None:
        limit = self._buffer.limits.logit_rows if self.over_logit_rows else self._buffer.limits.rows
        if rows != limit:
            raise ValueError(f"{kind.name.lower()} is recorded over {rows} rows, but would be replayed over {limit}")
        self.calls.add(kind, dtype, self.over_logit_rows, *fields)

    def run(self, spans: Sequence[Span]) -> None:
        batch = self._buffer.load(spans)
        counts = Counts(batch.tokens.shape[0], len(spans), batch.logit_rows.shape[0])
        self._kernels.run(self.calls, counts)

    def kernel_seconds(self) -> dict[str, float]:
        seconds, self.calls.seconds = self.calls.seconds, (ctypes.c_double * len(self.calls.fields))()
        totals: dict[str, float] = defaultdict(float)
        for fields, spent in zip(self.calls.fields, seconds or (), strict=False):
            totals[_name(fields)] += spent
        return dict(totals)

    def close(self) -> None:
        self.calls = Calls()
        self.pin.release()


def _name(fields: Sequence[Field]) -> str:
    """Products are told apart by their matrices' shapes."""
    kind = fields[0]
    assert isinstance(kind, Kind)
    return kind.name.lower() + (f" {fields[6]} to {fields[5]}" if kind in (Kind.LINEAR, Kind.LINEAR_INT8) else "")
