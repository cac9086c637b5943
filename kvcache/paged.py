"""The KV tensors, as the offloader sees them: blocks on one side, chunks of bytes on the other."""

from collections.abc import Sequence

from torch import Tensor

from asyncllm.ops.backend import Ops
from asyncllm.ops.operands import KVLayout
from asyncllm.ops.pool import Block


class ChunkBuffer:
    """Pooled host memory that a socket can read into and the device can copy from."""

    def __init__(self, block: Block, nbytes: int) -> None:
        self.block = block
        self.view = memoryview(block.memory.numpy().data)[:nbytes]

    def release(self) -> None:
        self.block.owner.put(self.block)


class PagedKV:
    """Copies block until they are done, and may run on any thread beside a step that writes other blocks."""

    def __init__(self, ops: Ops, layout: KVLayout, num_blocks: int) -> None:
        self._ops = ops
        self.layout = layout
        self.num_blocks = num_blocks
        self.cache = ops.new_kv(layout, num_blocks)

    def close(self) -> None:
        """Let go of the pool's memory, though others may still refer to this object."""
        self.cache = self.cache._replace(data=self.cache.data.new_empty(0), blocks=0)
        self.num_blocks = 0

    def take_buffer(self, nbytes: int) -> ChunkBuffer:
        return ChunkBuffer(self._ops.host_pool.get(nbytes), nbytes)

    def take_idle_buffer(self, nbytes: int) -> ChunkBuffer | None:
        """One that needs no allocation, if there is one."""
        block = self._ops.host_pool.get_idle(nbytes)
        return None if block is None else ChunkBuffer(block, nbytes)

    def free_idle_buffers(self, nbytes: int, keep: int) -> None:
        self._ops.host_pool.trim(nbytes, keep)

    def ready_buffers(self, nbytes: int, count: int) -> None:
        """Fault in, or pin, that many buffers now. Doing so takes longer than filling them."""
        for buffer in [self.take_buffer(nbytes) for _ in range(count)]:
            buffer.block.memory.numpy().fill(0)
            buffer.release()

    def gather(self, blocks: Sequence[int], buffer: ChunkBuffer) -> None:
        """Copy `blocks` to the start of `buffer`, as `[2, layers, tokens, kv_heads * head_size]`."""
        self._ops.gather_kv(self.cache, blocks, self._chunk(blocks, buffer))

    def scatter(self, blocks: Sequence[int], buffer: ChunkBuffer) -> None:
        """The reverse of `gather`. A negative block is skipped, for one that is already shared."""
        self._ops.scatter_kv(self.cache, blocks, self._chunk(blocks, buffer))

    def _chunk(self, blocks: Sequence[int], buffer: ChunkBuffer) -> Tensor:
        if max(blocks) >= self.num_blocks:
            raise IndexError(f"block {max(blocks)} is outside a pool of {self.num_blocks}")
        return buffer.block.view(self.layout.dtype, *self.layout.chunk_shape(len(blocks) * self.layout.block_size))
