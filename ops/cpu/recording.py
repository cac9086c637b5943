"""A model step as an array of native ops, which is recorded once and then replayed by one call a step."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import Array, c_double
from typing import NamedTuple

from asyncllm.ops.batch import BatchBuffer, Span, StepLimits
from asyncllm.ops.cpu.abi import Op
from asyncllm.ops.cpu.library import Counts, NativeKernels, OpArray
from asyncllm.ops.pool import Reservation


class Tape(NamedTuple):
    """A recording while it is being made."""

    limits: StepLimits
    reservation: Reservation  # the source of its scratch memory
    ops: list[Op]

    def add(self, op: Op, rows: int, row_factor: int) -> None:
        """The op's tensors have `rows` rows, which must be the most that a replay can ask of it."""
        limit = row_factor * (self.limits.rows if op.words["row_count"] == "all" else self.limits.logit_rows)
        if rows != limit:
            raise ValueError(f"{op.kind} is recorded over {rows} rows, but would be replayed over {limit}")
        self.ops.append(op)


class Recorder(threading.local):
    """While a thread has a tape, its ops are added to that and not run. Other threads are not affected."""

    tape: Tape | None = None

    @contextmanager
    def onto(self, tape: Tape) -> Iterator[None]:
        self.tape = tape
        try:
            yield
        except BaseException:
            tape.reservation.release()
            raise
        finally:
            self.tape = None


class Recording:
    """It is made against the largest batch. The kernels read each step's counts, so nothing is padded."""

    def __init__(self, kernels: NativeKernels, buffer: BatchBuffer, tape: Tape) -> None:
        self._kernels, self._buffer, self._reservation = kernels, buffer, tape.reservation
        self._array = OpArray(*tape.ops)
        self._seconds: Array[c_double] | None = None

    def run(self, spans: Sequence[Span]) -> None:
        batch = self._buffer.load(spans)
        counts = Counts(batch.tokens.shape[0], len(spans), batch.logit_rows.shape[0], batch.pooled_rows)
        self._kernels.run(self._array, counts, self._seconds)

    def kernel_seconds(self) -> dict[str, float]:
        seconds, self._seconds = self._seconds, (c_double * len(self._array.ops))()
        totals: dict[str, float] = defaultdict(float)
        for op, spent in zip(self._array.ops, seconds or (), strict=False):
            totals[_label(op)] += spent
        return dict(totals)

    def close(self) -> None:
        self._array = OpArray()
        self._reservation.release()


def _label(op: Op) -> str:
    """In a profile, products are told apart by their matrices' formats and shapes."""
    if op.kind not in ("linear", "grouped_linear"):
        return op.kind
    format_name, inputs, outputs = (op.words[f"matrix.{name}"] for name in ("format", "inputs", "outputs"))
    return f"{op.kind} {format_name} {inputs} to {outputs}"
