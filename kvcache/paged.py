"""The KV tensors, as offload sees them: blocks on one side, chunks of bytes on the other."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from asyncllm.kvcache.groups.layout import FLOAT_BYTES, PoolLayout
from asyncllm.kvcache.groups.parts import Content, Piece
from asyncllm.ops.backend import Ops
from asyncllm.ops.operands import KVCache, StatePool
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


class LayerKV(NamedTuple):
    """Where one layer's KV is."""

    group: int
    cache: KVCache
    place: int  # its index among that cache's layers


class LayerState(NamedTuple):
    """Where one layer's recurrent state is."""

    pool: StatePool
    offset: int  # among the floats of a sequence's state


class KVPool(ABC):
    """`gather` and `scatter` are synchronous. They may run on any thread, beside a step that writes other blocks."""

    def __init__(self, ops: Ops, layout: PoolLayout, num_blocks: int) -> None:
        self._ops = ops
        self.layout = layout
        self.num_blocks = num_blocks

    @abstractmethod
    def prefault(self, blocks: range) -> None: ...

    @abstractmethod
    def gather(self, blocks: Sequence[int], buffer: ChunkBuffer, part: Content | None = None) -> None:
        """Copy `blocks` to the start of `buffer`, as `Part` or `Piece` describes. The default is the target's KV.

        `blocks` has as many for each of the part's groups, group after group. For a piece it is the whole state's
        table, since a rank may keep its share of the piece in any of those blocks.
        """

    @abstractmethod
    def scatter(self, blocks: Sequence[int], buffer: ChunkBuffer, part: Content | None = None) -> None:
        """The reverse of `gather`. A negative block is skipped: the prefix cache or a step supplies that one."""

    def take_buffer(self, nbytes: int) -> ChunkBuffer:
        return ChunkBuffer(self._ops.host_pool.get(nbytes), nbytes)

    @contextmanager
    def borrowed_buffer(self, nbytes: int) -> Iterator[ChunkBuffer]:
        buffer = self.take_buffer(nbytes)
        try:
            yield buffer
        finally:
            buffer.release()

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


class PagedKV(KVPool):
    """The pool on one device."""

    def __init__(self, ops: Ops, layout: PoolLayout, num_blocks: int) -> None:
        super().__init__(ops, layout, num_blocks)
        # One for each group. They are views of the same memory, so a block is in use in at most one of them.
        layouts = [group.layout for group in layout.groups]
        is_shared = len(layouts) > 1 or layout.state_blocks
        self.caches = ops.new_shared_kv(layouts, num_blocks) if is_shared else [ops.new_kv(layouts[0], num_blocks)]

    def by_layer(self) -> dict[int, LayerKV | LayerState]:
        states = {layer: LayerState(self._states, offset) for layer, offset in self.layout.state_offsets.items()}
        return {**self._kv_by_layer(self.layout.target_groups, 0), **states}

    def by_draft_layer(self) -> dict[int, LayerKV | LayerState]:
        """The draft model runs batches of its own, so it counts both its layers and its groups from 0."""
        return self._kv_by_layer(self.layout.draft_groups, self.layout.first_draft_layer)

    def close(self) -> None:
        """Let go of the pool's memory, though others may still refer to this object."""
        self.caches = [cache._replace(data=cache.data.new_empty(0), blocks=0) for cache in self.caches]
        self.num_blocks = 0

    def prefault(self, blocks: range) -> None:
        self._ops.prefault_kv(self.caches[0], blocks)

    def gather(self, blocks: Sequence[int], buffer: ChunkBuffer, part: Content | None = None) -> None:
        self._copy(blocks, buffer, part or self.layout.whole, to_buffer=True)

    def scatter(self, blocks: Sequence[int], buffer: ChunkBuffer, part: Content | None = None) -> None:
        self._copy(blocks, buffer, part or self.layout.whole, to_buffer=False)

    def _kv_by_layer(self, groups: range, first_layer: int) -> dict[int, LayerKV | LayerState]:
        return {
            layer - first_layer: LayerKV(group - groups.start, self.caches[group], place)
            for layer, (group, place) in self.layout.places.items()
            if group in groups
        }

    @property
    def _states(self) -> StatePool:
        return self._ops.as_states(self.caches[0], self.layout.page_floats)

    def _copy(self, blocks: Sequence[int], buffer: ChunkBuffer, part: Content, to_buffer: bool) -> None:
        """The ops copy one group, to a chunk of just its layers. So an object with several goes through a stage."""
        if max(blocks) >= self.num_blocks:
            raise IndexError(f"block {max(blocks)} is outside a pool of {self.num_blocks}")
        if isinstance(part, Piece):
            return self._copy_piece(blocks[part.pages.start : part.pages.stop], buffer, part, to_buffer)
        if len(part.groups) == 1:
            return self._copy_group(part.groups[0], blocks, buffer, to_buffer)
        count = len(blocks) // len(part.groups)
        element_bytes = count * self.layout.block_size * self.layout.dtype.itemsize
        *starts, plane_bytes = accumulate((width * element_bytes for width in part.widths), initial=0)
        payload, start_of = _planes(buffer, plane_bytes), dict(zip(part.layers, starts, strict=True))
        with self.borrowed_buffer(count * self.layout.block_bytes) as stage:
            for place, group in enumerate(part.groups):
                if max(own := blocks[place * count : (place + 1) * count]) < 0:
                    continue
                layers, _, layout = self.layout.groups[group]
                size = layout.width * element_bytes
                staged = np.split(_planes(stage, len(layers) * size), len(layers), axis=1)
                stored = [payload[:, start_of[layer] : start_of[layer] + size] for layer in layers]
                if to_buffer:
                    self._copy_group(group, own, stage, to_buffer)
                    _copy_each(staged, stored)
                else:
                    _copy_each(stored, staged)
                    self._copy_group(group, own, stage, to_buffer)

    def _copy_piece(self, blocks: Sequence[int], buffer: ChunkBuffer, piece: Piece, to_buffer: bool) -> None:
        layout = self.layout
        pages = buffer.allocation.view(torch.float32, len(piece.pages), layout.page_floats)
        if to_buffer:
            self._ops.gather_pages(self._states, blocks, pages)
            # Behind the state's end lies whatever the block or the buffer held before, which may be another tenant's.
            used = FLOAT_BYTES * (layout.state_floats - piece.pages.start * layout.page_floats)
            np.frombuffer(buffer.view, np.uint8)[used : piece.tokens * layout.token_bytes] = 0
        elif min(blocks) >= 0:
            self._ops.scatter_pages(self._states, blocks, pages)

    def _copy_group(self, group: int, blocks: Sequence[int], buffer: ChunkBuffer, to_buffer: bool) -> None:
        cache, copy = self.caches[group], self._ops.gather_kv if to_buffer else self._ops.scatter_kv
        shape = cache.layout.chunk_shape(len(blocks) * cache.layout.block_size)
        copy(cache, [block * cache.spacing for block in blocks], buffer.allocation.view(cache.layout.dtype, *shape))


def _planes(buffer: ChunkBuffer, plane_bytes: int) -> NDArray[np.uint8]:
    """The keys and the values at the buffer's start, as two rows of bytes."""
    return np.frombuffer(buffer.view, np.uint8, 2 * plane_bytes).reshape(2, plane_bytes)


def _copy_each(sources: Sequence[NDArray[np.uint8]], targets: Sequence[NDArray[np.uint8]]) -> None:
    """With numpy, which lets go of the GIL and, unlike torch, starts no threads beside the model's."""
    for source, target in zip(sources, targets, strict=True):
        np.copyto(target, source)
