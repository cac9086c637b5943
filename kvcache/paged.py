"""The KV tensors, as offload sees them: blocks on one side, chunks of bytes on the other."""

from collections.abc import Sequence
from typing import Self

from torch import Tensor

from asyncllm.ops.backend import Ops
from asyncllm.ops.operands import KVLayout
from asyncllm.ops.pool import Allocation


class ChunkBuffer:
    """Pooled host memory that a socket can read into and the device can copy from."""

    def __init__(self, allocation: Allocation, nbytes: int) -> None:
        self.allocation = allocation
        self.view = memoryview(allocation.memory.numpy().data)[:nbytes]

    def shorten(self, nbytes: int) -> Self:
        self.view = self.view[:nbytes]
        return self

    def release(self) -> None:
        self.allocation.owner.put(self.allocation)


class PagedKV:
    """`gather` and `scatter` are synchronous. They may run on any thread, beside a step that writes other blocks."""

    def __init__(self, ops: Ops, layout: KVLayout, num_blocks: int) -> None:
        self._ops = ops
        self.layout = layout
        self.num_blocks = num_blocks
        self.cache = ops.new_kv(layout, num_blocks)

    def close(self) -> None:
        """Let go of the pool's memory, though others may still refer to this object."""
        self.cache = self.cache._replace(data=self.cache.data.new_empty(0), blocks=0)
        self.num_blocks = 0

    def prefault(self, blocks: range) -> None:
        self._ops.prefault_kv(self.cache, blocks)

    def take_buffer(self, nbytes: int) -> ChunkBuffer:
        return ChunkBuffer(self._ops.host_pool.get(nbytes), nbytes)

    def take_idle_buffer(self, nbytes: int) -> ChunkBuffer | None:
        """One that needs no allocation, if there is one."""
        idle = self._ops.host_pool.get_idle(nbytes)
        return None if idle is None else ChunkBuffer(idle, nbytes)

    def free_idle_buffers(self, nbytes: int, keep: int) -> None:
        self._ops.host_pool.trim(nbytes, keep)

    def preallocate_buffers(self, nbytes: int, count: int) -> None:
        """Fault in, or pin, that many buffers now. Doing so takes longer than filling them."""
        for buffer in [self.take_buffer(nbytes) for _ in range(count)]:
            buffer.allocation.memory.numpy().fill(0)
            buffer.release()

    def gather(self, blocks: Sequence[int], buffer: ChunkBuffer) -> None:
        """Copy `blocks` to the start of `buffer`, as `[2, layers, tokens, kv_heads * head_size]`."""
        self._ops.gather_kv(self.cache, blocks, self._chunk(blocks, buffer))

    def scatter(self, blocks: Sequence[int], buffer: ChunkBuffer) -> None:
        """The reverse of `gather`. A negative block is skipped: the prefix cache or a step supplies that one."""
        self._ops.scatter_kv(self.cache, blocks, self._chunk(blocks, buffer))

    def _chunk(self, blocks: Sequence[int], buffer: ChunkBuffer) -> Tensor:
        if max(blocks) >= self.num_blocks:
            raise IndexError(f"block {max(blocks)} is outside a pool of {self.num_blocks}")
        return buffer.allocation.view(self.layout.dtype, *self.layout.chunk_shape(len(blocks) * self.layout.block_size))
