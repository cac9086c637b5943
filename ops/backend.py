"""What a back end provides besides its kernels: memory, transfers and recording."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import pad

from asyncllm.ops.batch import BatchBuffer
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.formats.base import WeightFormat
from asyncllm.ops.formats.encoding import Encoding
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.formats.plain import PLAIN
from asyncllm.ops.formats.stored import QuantizedRows
from asyncllm.ops.host import Memory, allocate_sparse, host_memory, usable_cores
from asyncllm.ops.kernels import Kernels
from asyncllm.ops.operands import AdapterStack, KVCache, KVLayout, Matrix, MatrixStack, StatePool
from asyncllm.ops.pool import DevicePool, Fence
from asyncllm.ops.profile import GPU_PROFILE, DeviceProfile, cpu_profile
from asyncllm.ops.program import EagerProgram, Forward, Program

RANK_STEP = 16  # adapters' ranks are padded with zeros to a multiple of this


class Download(NamedTuple):
    """A copy to the host. `read` may be called once, after `fence` has passed."""

    fence: Fence | None
    read: Callable[[], npt.NDArray[Any]]


class Ops(Kernels):
    name: str
    exact: bool  # whether a row's result is the same bits whatever else is in the batch
    device: torch.device
    dtype: torch.dtype  # of weights and KV
    activation_dtype: torch.dtype
    pool: DevicePool  # scratch for the model's steps
    host_pool: DevicePool  # host memory that the device can copy to and from
    formats: Sequence[WeightFormat]  # those that it can make from float weights
    replaced_kernels: Sequence[str] = ()  # ops that failed their check at start, and run on `reference`

    def prepare(self, layout: KVLayout, heads: int, beyond_llama: bool = False) -> None:
        """Called before the weights load, to refuse a model or get ready for it.

        `beyond_llama` adds self-tests for biases, LayerNorm, GELU, partial RoPE, windows, soft caps and adapters.
        """
        if layout.head_size % 2:
            raise UnsupportedError(f"head size {layout.head_size} is not supported: RoPE needs an even one")

    def prepare_encoding(self, encoding: Encoding) -> None:
        """Called before each quantized matrix loads, so that a back end can check its kernels for that encoding."""

    def bind_thread(self) -> None:
        """Called first by each thread that will run steps."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def profile(self, weights: WeightFormat | None = None) -> DeviceProfile:
        """The device's speed, for a model whose weights are mostly in that format."""
        if self.device.type != "cpu":
            return GPU_PROFILE
        profile = cpu_profile(usable_cores(), torch.backends.cpu.get_cpu_capability() == "AVX512")
        return profile._replace(peak_flops=(weights.speedup if weights else 1) * profile.peak_flops)

    def find_format(self, name: str) -> WeightFormat:
        known = {one.name: one for one in self.formats}
        if name not in known:
            raise UnsupportedError(
                f"the {self.name} back end has no kernels for {name} weights, only for {', '.join(known)}"
            )
        return known[name]

    # Memory

    def memory(self, release_cached: bool = True) -> Memory:
        """Without `release_cached`, what torch keeps for reuse counts as taken, which shows the peak of a step."""
        if self.device.type == "cpu":
            return host_memory()
        if release_cached:
            torch.cuda.empty_cache()
        available, total = torch.cuda.mem_get_info(self.device)
        return Memory(total, available)

    @abstractmethod
    def allocate(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Device memory that lasts as long as the model, such as for weights."""

    def new_matrix(self, outputs: int, inputs: int, format_name: str = PLAIN) -> Matrix:
        stored = self.find_format(format_name)
        return Matrix(self.allocate(stored.dtype, *stored.shape(outputs, inputs)), outputs, inputs, stored)

    @abstractmethod
    def fill_matrix(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        """Convert `rows`, of `self.dtype`, to the matrix's format. They may lie at any address, aligned or not."""

    def new_quantized(self, outputs: int, inputs: int, encoding: Encoding, input_order: Tensor | None = None) -> Matrix:
        order = None if input_order is None else input_order[None]
        return self.new_stack(1, outputs, inputs, Packed(encoding), order)[0]

    @abstractmethod
    def fill_quantized(self, matrix: Matrix, first_row: int, rows: QuantizedRows) -> None:
        """Repack rows that have the matrix's encoding."""

    def new_stack(
        self, count: int, outputs: int, inputs: int, stored: WeightFormat, input_order: Tensor | None = None
    ) -> MatrixStack:
        """`stored` is one of `formats`, or `Packed`. Fill each matrix of the stack as if it stood alone."""
        data = self.allocate(stored.dtype, count, *stored.shape(outputs, inputs))
        if isinstance(stored, Packed):
            data[:, -1] = 0  # nothing else writes to the rows that pad the last panel
        order = None if input_order is None else input_order.to(self.device, torch.int32, copy=True)
        return MatrixStack(data, outputs, inputs, stored, input_order=order)

    def describe_input_rounding(self, encoding: Encoding) -> str:
        """How products with such weights round their activations, if they do. It is part of stored chunks' keys."""
        return ""

    def describe_attention_rounding(self, kv_dtype: torch.dtype) -> str:
        """Likewise, how attention over such KV rounds its queries and the softmax's weights."""
        return ""

    @abstractmethod
    def new_kv(self, layout: KVLayout, blocks: int) -> KVCache:
        """Host memory is not touched until used. A layout that the kernels can't serve is an `UnsupportedError`."""

    def new_shared_kv(self, layouts: Sequence[KVLayout], blocks: int) -> list[KVCache]:
        """A cache for each layout, all in the same memory, of which each block can serve any one of them.

        This is for kernels that see `[2, layers, slots, width]`. A block holds each layer's slots in turn, so a layer's
        blocks are `spacing` blocks apart. That needs the width to divide a token's room. Otherwise a block holds each
        token's layers in turn, `spacing` is 1, and a layer's slots are that room apart.
        """
        token_size = max(2 * layout.layers * layout.width for layout in layouts)
        data, caches = self.allocate(layouts[0].dtype, blocks * layouts[0].block_size * token_size), []
        for layout in layouts:
            spacing, layer_stride, slot_stride = (
                token_size // layout.width,
                layout.block_size * layout.width,
                layout.width,
            )
            if token_size % layout.width:
                spacing, layer_stride, slot_stride = 1, layout.width, token_size
            count = (blocks - 1) * spacing + 1
            strides = (layout.layers * layer_stride, layer_stride, slot_stride, 1)
            shape = layout.chunk_shape(count * layout.block_size)
            caches.append(KVCache(data.as_strided(shape, strides), layout, count, spacing))
        return caches

    def as_states(self, kv: KVCache, page_floats: int) -> StatePool:
        """The blocks of a cache that `new_shared_kv` has made for one layout, as pages of recurrent state."""
        size = kv.layout.block_size * kv.layout.token_bytes // kv.layout.dtype.itemsize
        blocks = kv.data.as_strided(((kv.blocks - 1) // kv.spacing + 1, size), (size, 1))
        return StatePool(blocks.view(torch.float32), page_floats)

    def prefault_kv(self, kv: KVCache, blocks: range) -> None:
        """Pay now for the first touch of these blocks, where that has a cost. Any thread may call it at any time."""

    def new_adapters(self, slots: int, max_rank: int, inputs: int, outputs: int) -> AdapterStack:
        """All slots start empty. Host memory is not touched until it is used."""
        max_rank = _padded(max_rank)
        empty = allocate_sparse if self.device.type == "cpu" else partial(torch.empty, device=self.device)
        a, b = (empty(slots, max_rank * width, dtype=self.dtype) for width in (inputs, self.adapter_outputs(outputs)))
        ranks = torch.zeros(slots, dtype=torch.int32, device=self.device)
        return AdapterStack(a, b, ranks, slots, max_rank, inputs, outputs)

    def adapter_bytes(self, slots: int, max_rank: int, inputs: int, outputs: int) -> int:
        """What `new_adapters` takes once all its slots are full."""
        return slots * _padded(max_rank) * (inputs + self.adapter_outputs(outputs)) * self.dtype.itemsize

    def fill_adapter(self, stack: AdapterStack, slot: int, pair: tuple[Tensor, Tensor] | None) -> None:
        """Put A of `[rank, inputs]` and B of `[outputs, rank]` in a slot, or empty it.

        Call it on the thread that runs steps, so that it can't overtake a step that still reads the slot.
        """
        self.fill_adapters(stack, slot, 1, (pair[0][None], pair[1][None]) if pair else None)

    def fill_adapters(self, stack: AdapterStack, first: int, count: int, pairs: tuple[Tensor, Tensor] | None) -> None:
        """`fill_adapter` for a run of slots. A and B have one more dimension in front, with an entry for each slot."""
        slots, padded = slice(first, first + count), 0
        if pairs:
            a, b = pairs
            rank, padded = a.shape[1], _padded(a.shape[1])
            fits = (a.shape, b.shape) == ((count, rank, stack.inputs), (count, stack.outputs, rank))
            if not fits or padded > stack.max_rank:
                raise ValueError(f"{list(a.shape[1:])} and {list(b.shape[1:])} are no adapter for this stack")
            for room, weights in ((stack.a, pad(a, (0, 0, 0, padded - rank))), (stack.b, pad(b, (0, padded - rank)))):
                packed = self.pack_adapter(weights).reshape(count, -1)
                room[slots, : packed.shape[1]] = packed
        stack.ranks[slots] = padded

    def adapter_outputs(self, outputs: int) -> int:
        """How many outputs B has once `pack_adapter` has padded it."""
        return outputs

    def pack_adapter(self, weights: Tensor) -> Tensor:
        """The A or the B of each of some adapters, with its elements in the order that the kernels read."""
        return weights

    def upload(self, values: npt.NDArray[Any], out: Tensor) -> None:
        """Copy to the device, after the kernels that are already queued. `values` may be reused at once."""
        out.copy_(torch.from_numpy(values))

    def download(self, values: Tensor) -> Download:
        copy = values.cpu().numpy().copy()
        return Download(None, lambda: copy)

    def pools(self) -> dict[str, DevicePool]:
        return {"scratch": self.pool, "host": self.host_pool}

    def close(self) -> None:
        for pool in self.pools().values():
            pool.drain()

    # The model's step

    def record(self, forward: Forward, buffer: BatchBuffer, decodes: bool = True) -> Program:
        """Prepare `forward` for any batch within the buffer's limits. Without `decodes`, all steps are prompts."""
        return EagerProgram(self.pool, self.activation_dtype, forward, buffer)


def _padded(size: int) -> int:
    return -(-size // RANK_STEP) * RANK_STEP
