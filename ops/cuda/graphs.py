"""Short steps as CUDA graphs, one for each bucket of row counts.

The kernels read from the batch which rows belong to which sequence. So a graph that was recorded with a sequence and a
logit row for each of its rows can serve any step with that many rows: the spare sequences are left empty.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch

from asyncllm.ops.batch import Batch, BatchBuffer, Span, StepLimits
from asyncllm.ops.cuda.runtime import Runtime
from asyncllm.ops.pool import DevicePool, Reservation
from asyncllm.ops.program import EagerProgram, Forward, Scratch

BUCKETS = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))
# With drafts, a step may have more rows than there can be sequences. The buckets for those steps are few and far apart,
# because each costs time at start.
DRAFT_BUCKETS = (2, 4, 8, 16, 32, 64, 128, 256)
DRAFT_ROWS = 32  # those buckets have room for this many rows of each sequence


def choose_buckets(limits: StepLimits, drafts: bool) -> list[int]:
    decoding = min(limits.rows, limits.sequences, limits.logit_rows, BUCKETS[-1])
    drafting = min(limits.rows, DRAFT_ROWS * limits.sequences, DRAFT_BUCKETS[-1]) if drafts else 0
    buckets = [*(bucket for bucket in BUCKETS if bucket < decoding), decoding]
    if drafting > decoding:
        buckets += [*(bucket for bucket in DRAFT_BUCKETS if decoding < bucket < drafting), drafting]
    return buckets


class GraphProgram(EagerProgram):
    """A step that fits a bucket is padded to it and replayed. Any other step runs eagerly."""

    def __init__(
        self,
        runtime: Runtime,
        pool: DevicePool,
        dtype: torch.dtype,
        forward: Forward,
        buffer: BatchBuffer,
        drafts: bool = False,
    ) -> None:
        """Without `drafts`, only steps with one row for each sequence are replayed, which saves some launches."""
        super().__init__(pool, dtype, forward, buffer)
        self._drafts = drafts
        self._buckets = choose_buckets(buffer.limits, drafts)
        self._reservation = Reservation(pool)
        self._replays: dict[int, Callable[[], None]] = {}
        with runtime.on_capture_stream():
            # A capture can't compile, allocate, or call cuBLAS with a shape for the first time. So run each bucket once
            # beforehand, and grow the pool to what those runs needed.
            pool.mark_step()
            batches = {}
            for bucket in self._buckets:
                batches[bucket] = buffer.load([], padding=bucket)._replace(longest_span=bucket if drafts else 1)
                self._launch(pool, batches[bucket])
            pool.pre_grow(pool.step_demand())
            for bucket, batch in batches.items():
                self._replays[bucket] = runtime.capture(partial(self._launch, self._reservation, batch))

    def run(self, spans: Sequence[Span]) -> None:
        rows = sum(len(span.tokens) for span in spans)
        is_decoding = all(len(span.tokens) == span.logit_rows == 1 for span in spans)
        if rows > self._buckets[-1] or not (self._drafts or is_decoding):
            return super().run(spans)
        bucket = self._buckets[bisect_left(self._buckets, rows)]
        self._buffer.load_bucket(spans, bucket)
        self._replays[bucket]()

    def close(self) -> None:
        self._replays.clear()
        self._reservation.release()

    def _launch(self, source: DevicePool | Reservation, batch: Batch) -> None:
        with Scratch(source, self._dtype, self._buckets[-1]) as scratch:
            self._forward(batch, scratch)
