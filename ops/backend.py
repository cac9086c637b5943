"""What a back end provides besides its kernels: memory, transfers and recording."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import pad

from asyncllm.ops.batch import BatchBuffer
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.host import Memory, host_memory, usable_cores
from asyncllm.ops.kernels import Kernels
from asyncllm.ops.operands import AdapterStack, KVCache, KVLayout, Matrix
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
    exact: bool
    device: torch.device
    dtype: torch.dtype  # of weights and KV
    activation_dtype: torch.dtype
    pool: DevicePool  # scratch for the model's steps
    host_pool: DevicePool  # host memory that the device can copy to and from
    quantization = ""  # how matrices are rounded, if they are. It is part of the KV's identity: never reword it
    replaced_kernels: Sequence[str] = ()  # ops that failed their check at start, and run on `reference`

    def prepare(self, layout: KVLayout, heads: int, varied: bool = False) -> None:
        """Called before the weights load, to refuse or get ready for a model. It is `varied` unless plain Llama."""
        if layout.head_size % 2:
            raise UnsupportedError(f"head size {layout.head_size} is not supported: RoPE needs an even one")

    def bind_thread(self) -> None:
        """Called first by each thread that will run steps."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def profile(self) -> DeviceProfile:
        if self.device.type == "cuda":
            return GPU_PROFILE
        return cpu_profile(usable_cores(), torch.backends.cpu.get_cpu_capability() == "AVX512")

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
    def new_matrix(self, outputs: int, inputs: int) -> Matrix: ...

    @abstractmethod
    def fill_matrix(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        """Copy in `rows`, of `self.dtype`. They may lie at any address, aligned or not."""

    @abstractmethod
    def new_kv(self, layout: KVLayout, blocks: int) -> KVCache:
        """Host memory is not touched until used. A layout that the kernels can't serve is an `UnsupportedError`."""

    def new_adapters(self, slots: int, max_rank: int, inputs: int, outputs: int) -> AdapterStack:
        """All slots start empty. Host memory is not touched until it is used."""
        max_rank = _padded(max_rank)
        a, b = (
            torch.empty(slots, max_rank * width, dtype=self.dtype, device=self.device)
            for width in (inputs, self.adapter_outputs(outputs))
        )
        ranks = torch.zeros(slots, dtype=torch.int32, device=self.device)
        return AdapterStack(a, b, ranks, slots, max_rank, inputs, outputs)

    def fill_adapter(self, stack: AdapterStack, slot: int, halves: tuple[Tensor, Tensor] | None) -> None:
        """Put `[rank, inputs]` and `[outputs, rank]` in a slot, or empty it. Call it in step order."""
        rank = _padded(len(halves[0])) if halves else 0
        if halves:
            a, b = halves
            if (a.shape[1], b.shape) != (stack.inputs, (stack.outputs, len(a))) or rank > stack.max_rank:
                raise ValueError(f"{list(a.shape)} and {list(b.shape)} are no adapter for this stack")
            for room, half in ((stack.a, pad(a, (0, 0, 0, rank - len(a)))), (stack.b, pad(b, (0, rank - len(a))))):
                packed = self.pack_adapter(half).flatten()
                room[slot, : len(packed)] = packed
        stack.ranks[slot] = rank

    def adapter_outputs(self, outputs: int) -> int:
        """With the padding that `pack_adapter` adds."""
        return outputs

    def pack_adapter(self, half: Tensor) -> Tensor:
        """One half of an adapter, with its elements in the order that the kernels read."""
        return half

    def upload(self, values: npt.NDArray[Any], out: Tensor) -> None:
        """Copy in step order; `values` may be reused at once."""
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

    def record(self, forward: Forward, buffer: BatchBuffer) -> Program:
        """Prepare `forward` to be run for any batch within the buffer's limits."""
        return EagerProgram(self.pool, self.activation_dtype, forward, buffer)


def _padded(size: int) -> int:
    return -(-size // RANK_STEP) * RANK_STEP
