"""A model step as an array of native ops, which is recorded once and then replayed by one call a step."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import Array, c_double
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from asyncllm.ops.batch import BatchBuffer, Span, StepLimits
from asyncllm.ops.cpu.abi import Op
from asyncllm.ops.cpu.library import Counts, NativeKernels, OpArray
from asyncllm.ops.pool import Reservation


class Call(NamedTuple):
    """Python code between two ops, as `Kernels.call` describes. It splits a replay into two native calls."""

    ops_before: int
    function: Callable[..., None]
    tensors: Sequence[Tensor]
    row_count: str
    row_factor: int

    def run(self, counts: Counts) -> None:
        by_name = {"all": counts.rows, "logit": counts.logit_rows, "head": counts.logit_rows - counts.pooled_rows}
        if rows := by_name[self.row_count] * self.row_factor:
            self.function(*(tensor[:rows] for tensor in self.tensors))


class Tape(NamedTuple):
    """A recording while it is being made."""

    limits: StepLimits
    reservation: Reservation  # the source of its scratch memory
    ops: list[Op]
    calls: list[Call]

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
        cuts = [0, *(call.ops_before for call in tape.calls), len(tape.ops)]
        self._arrays, self._calls = [OpArray(*tape.ops[start:stop]) for start, stop in pairwise(cuts)], tape.calls
        self._seconds: list[Array[c_double]] = []  # for each array, while the ops are timed

    def run(self, spans: Sequence[Span]) -> None:
        batch = self._buffer.load(spans)
        counts = Counts(batch.tokens.shape[0], len(spans), batch.logit_rows.shape[0], batch.pooled_rows)
        for index, array in enumerate(self._arrays):
            if index:
                self._calls[index - 1].run(counts)
            self._kernels.run(array, counts, self._seconds[index] if self._seconds else None)

    def kernel_seconds(self) -> dict[str, float]:
        seconds, self._seconds = self._seconds, [(c_double * len(array.ops))() for array in self._arrays]
        totals: dict[str, float] = defaultdict(float)
        for array, own in zip(self._arrays, seconds, strict=False):
            for op, spent in zip(array.ops, own, strict=True):
                totals[_label(op)] += spent
        return dict(totals)

    def close(self) -> None:
        self._arrays, self._calls = [], []
        self._reservation.release()


def _label(op: Op) -> str:
    """In a profile, products are told apart by their matrices' formats and shapes."""
    if op.kind not in ("linear", "grouped_linear"):
        return op.kind
    format_name, inputs, outputs = (op.words[f"matrix.{name}"] for name in ("format", "inputs", "outputs"))
    return f"{op.kind} {format_name} {inputs} to {outputs}"
