"""A model step, ready to be run again and again."""

from collections.abc import Callable, Sequence
from typing import Protocol, Self

import torch
from torch import Tensor

from asyncllm.ops.batch import Batch, BatchBuffer, Span
from asyncllm.ops.pool import Allocation, DevicePool, Reservation


class Scratch:
    """Memory for the activations of one pass, which all goes back to its source when the pass ends.

    Blocks always have room for `capacity` rows, so that every batch size reuses the same few.
    """

    def __init__(self, source: DevicePool | Reservation, dtype: torch.dtype, capacity: int) -> None:
        self._source = source
        self._dtype = dtype
        self._capacity = capacity
        self._blocks: list[Allocation] = []

    def take(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self._dtype
        self._blocks.append(self._source.get(max(rows, self._capacity) * width * dtype.itemsize))
        return self._blocks[-1].view(dtype, rows, width)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._blocks:
            self._source.put(self._blocks.pop())


# A model's forward pass. It must only call ops: what it did to tensors by other means would not be replayed.
Forward = Callable[[Batch, Scratch], None]


class Program(Protocol):
    def run(self, spans: Sequence[Span]) -> None: ...

    def kernel_seconds(self) -> dict[str, float]:
        """Time by op since the last call, where the back end can tell. The first call starts the timing."""

    def close(self) -> None: ...


class EagerProgram:
    """Records nothing: calls the model for every step."""

    def __init__(self, pool: DevicePool, dtype: torch.dtype, forward: Forward, buffer: BatchBuffer) -> None:
        self._pool = pool
        self._dtype = dtype
        self._forward = forward
        self._buffer = buffer

    def run(self, spans: Sequence[Span]) -> None:
        # A memory checker only sees an overrun when the block is no larger than the step.
        capacity = 0 if self._pool.bypass else self._buffer.limits.rows
        with Scratch(self._pool, self._dtype, capacity) as scratch:
            self._forward(self._buffer.load(spans), scratch)

    def kernel_seconds(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        """There is nothing to release."""
