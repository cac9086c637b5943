"""Decode steps as CUDA graphs, one for each bucket of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch

from asyncllm.ops.batch import Batch, BatchBuffer, Span
from asyncllm.ops.cuda.runtime import Runtime
from asyncllm.ops.pool import DevicePool, Reservation
from asyncllm.ops.program import EagerProgram, Forward, Scratch

BUCKETS = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))


class GraphProgram(EagerProgram):
    """A step with one row for each sequence is padded to its bucket and replayed. Any other step runs eagerly."""

    def __init__(
        self, runtime: Runtime, pool: DevicePool, dtype: torch.dtype, forward: Forward, buffer: BatchBuffer
    ) -> None:
        super().__init__(pool, dtype, forward, buffer)
        largest = min(*buffer.limits[:3], BUCKETS[-1])
        self._buckets = [*(bucket for bucket in BUCKETS if bucket < largest), largest]
        self._reservation = Reservation(pool)
        self._replays: dict[int, Callable[[], None]] = {}
        with runtime.on_capture_stream():
            # A capture can't compile, allocate, or call cuBLAS with a shape for the first time. So run each bucket once
            # beforehand, and grow the pool to what those runs needed.
            pool.mark_step()
            for bucket in self._buckets:
                self._launch(pool, buffer.load([], padding=bucket))
            pool.pre_grow(pool.step_demand())
            for bucket in self._buckets:
                batch = buffer.view(bucket, bucket, bucket)
                self._replays[bucket] = runtime.capture(partial(self._launch, self._reservation, batch))

    def run(self, spans: Sequence[Span]) -> None:
        if len(spans) > self._buckets[-1] or not all(len(span.tokens) == span.logit_rows == 1 for span in spans):
            return super().run(spans)
        bucket = self._buckets[bisect_left(self._buckets, len(spans))]
        self._buffer.load(spans, padding=bucket - len(spans))
        self._replays[bucket]()

    def close(self) -> None:
        self._replays.clear()
        self._reservation.release()

    def _launch(self, source: DevicePool | Reservation, batch: Batch) -> None:
        with Scratch(source, self._dtype, self._buckets[-1]) as scratch:
            self._forward(batch, scratch)
