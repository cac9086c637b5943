"""The CPU back end's memory, threads and recording. Its ops are in `kernels.py`."""

from collections.abc import Sequence
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import pad

from asyncllm.ops.backend import Ops
from asyncllm.ops.batch import BatchBuffer
from asyncllm.ops.cpu.abi import DTYPES
from asyncllm.ops.cpu.kernels import CpuKernels
from asyncllm.ops.cpu.library import NativeKernels
from asyncllm.ops.cpu.recording import Recorder, Recording, Tape
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.formats.base import PANEL
from asyncllm.ops.formats.encoding import Encoding
from asyncllm.ops.formats.int8 import Int8
from asyncllm.ops.formats.packed import Packed
from asyncllm.ops.formats.plain import PlainPanels
from asyncllm.ops.formats.scaled_kv import SCALED_KV_FORMATS
from asyncllm.ops.host import Arena, allocate_huge, prefault, usable_cores
from asyncllm.ops.operands import KVCache, KVLayout, StatePool
from asyncllm.ops.pool import DevicePool, Reservation
from asyncllm.ops.program import Forward, Program, Scratch

LANES = 16  # the floats in one of the kernels' vectors, and so the tokens in a page of the KV cache
LARGEST_SCALED_HEAD = 2048  # the kernels round a head to 8 bits on their stack


class CpuOps(CpuKernels, Ops):
    """`threads` defaults to the usable cores and `isa` to the best that the CPU has. Neither changes a result."""

    name = "cpu"
    exact = True
    device = torch.device("cpu")
    activation_dtype = torch.float32

    def __init__(self, dtype: torch.dtype, threads: int | None = None, isa: str | None = None) -> None:
        if dtype not in DTYPES:
            raise UnsupportedError(f"the CPU kernels hold weights in float32, bfloat16 or float16, not {dtype}")
        kernels = NativeKernels(usable_cores() if threads is None else threads, isa)
        super().__init__(dtype, kernels, DevicePool(), Recorder(), row_count="all")
        self.formats = [PlainPanels(dtype), Int8()]
        self.host_pool = DevicePool(allocate_huge)
        self._arena = Arena()

    def prepare(self, layout: KVLayout, heads: int, beyond_llama: bool = False) -> None:
        super().prepare(layout, heads)
        if layout.block_size < LANES or layout.block_size % LANES:
            raise UnsupportedError(f"on the CPU, block_size must be a multiple of {LANES}, not {layout.block_size}")
        if layout.dtype not in (self.dtype, *SCALED_KV_FORMATS):
            raise UnsupportedError(
                f"on the CPU, KV must be {self.dtype} like the weights, or int8 or fp8, not {layout.dtype}"
            )
        if layout.is_scaled and layout.head_size > LARGEST_SCALED_HEAD:
            raise UnsupportedError(
                f"on the CPU, 8-bit KV needs a head size of at most {LARGEST_SCALED_HEAD}, not {layout.head_size}"
            )

    def allocate(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self._arena.take(dtype, *shape)

    def describe_input_rounding(self, encoding: Encoding) -> str:
        return "" if encoding.codes == "fp8" else f"8 bits, in groups of {Packed(encoding).input_group}"

    def describe_attention_rounding(self, kv_dtype: torch.dtype) -> str:
        return "8-bit queries, and 8-bit weights dithered over 256 positions" if kv_dtype == torch.int8 else ""

    def adapter_outputs(self, outputs: int) -> int:
        return -(-outputs // PANEL) * PANEL

    def pack_adapter(self, weights: Tensor) -> Tensor:
        return pad(weights, (0, 0, 0, -weights.shape[1] % PANEL)).reshape(-1, PANEL, weights.shape[2]).transpose(1, 2)

    def new_kv(self, layout: KVLayout, blocks: int) -> KVCache:
        return self.new_shared_kv([layout], blocks)[0]

    def new_shared_kv(self, layouts: Sequence[KVLayout], blocks: int) -> list[KVCache]:
        """The kernels take a block's stride from the tensor, so every layout can have the same one."""
        data = Arena().take(torch.uint8, blocks, max(map(self._block_bytes, layouts)))
        return [KVCache(data.view(layout.dtype), layout, blocks) for layout in layouts]

    def as_states(self, kv: KVCache, page_floats: int) -> StatePool:
        return StatePool(kv.data.view(torch.float32), page_floats)

    def _block_bytes(self, layout: KVLayout) -> int:
        """The larger of two sizes: the block's pages, and its bytes in a chunk, which a page of state may fill."""
        self.prepare(layout, layout.kv_heads)
        layers, heads, head_size, block_size, dtype = layout
        head_bytes = -(-head_size // LANES) * LANES * dtype.itemsize + layout.is_scaled * torch.float32.itemsize
        return block_size * max(2 * layers * heads * head_bytes, layout.token_bytes)

    def prefault_kv(self, kv: KVCache, blocks: range) -> None:
        prefault(kv.data[blocks.start : blocks.stop])

    def upload(self, values: npt.NDArray[Any], out: Tensor) -> None:
        out.numpy()[...] = values  # torch's own copy is slower, and lets go of the GIL

    def close(self) -> None:
        self.kernels.close()
        self._last_sample = None
        self._arena.close()
        super().close()

    def record(self, forward: Forward, buffer: BatchBuffer, decodes: bool = True) -> Program:
        limits = buffer.limits
        tape = Tape(limits, Reservation(self.pool), [], [])
        with self._recorder.onto(tape), Scratch(tape.reservation, self.activation_dtype, 0) as scratch:
            forward(buffer.view(limits.rows, limits.sequences, limits.logit_rows), scratch)
        return Recording(self.kernels, buffer, tape)
