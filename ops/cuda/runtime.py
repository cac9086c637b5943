"""What the back end needs of a GPU. `DriverRuntime` is the real one; the tests have one that runs on the host."""

import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.pool import Fence

WARP = 32
PACK_BYTES = 16  # what one access moves
PACK = 8  # that many bytes of 16-bit elements
MAX_THREADS = 1024  # in a thread block
USE_REFERENCE = "pass --backend reference or --device cpu"  # the remedy for what our kernels can't serve

# In that order, a kernel receives these as a pointer, a null pointer, an i64 and a float.
Argument = Tensor | None | int | float
Grid = tuple[int, int]
Macros = tuple[str, ...]  # each is "NAME=value"
Direction = Literal["gather", "scatter"]


class Runtime(Protocol):
    """Work goes to the calling thread's current stream."""

    device: torch.device
    multiprocessors: int
    shared_memory_bytes: int  # the most that one thread block may have
    has_tensor_accelerator: bool  # Hopper's Tensor Memory Accelerator (TMA)
    overlaps_launches: bool  # a kernel may start before the previous one ends: see `wait_for_previous_kernel`

    def allocate_device(self, nbytes: int) -> Tensor: ...

    def allocate_pinned(self, nbytes: int) -> Tensor: ...

    def launch(
        self,
        kernel: str,
        dtype: torch.dtype,
        grid: Grid,
        threads: int,
        arguments: Sequence[Argument],
        macros: Macros = (),
    ) -> None:
        """`kernel` is "file.function", where file.cu is in the kernels folder. It is compiled with `macros`."""

    def launch_triton(self, kernel: Any, grid: Grid, arguments: Sequence[Argument], options: Mapping[str, int]) -> None:
        """`options` holds the kernel's constants and the compiler's options."""

    def fence(self, spin: bool = False) -> Fence:
        """A fence that passes when the work queued so far is done. A wait on it sleeps, or with `spin` busy-waits."""

    def use_step_stream(self) -> None:
        """From now on, send this thread's work to the stream that runs the model's steps."""

    def on_copy_stream(self, direction: Direction) -> AbstractContextManager[None]:
        """Work in this context may overlap with the steps. It starts after what this thread has queued so far."""

    def on_capture_stream(self) -> AbstractContextManager[None]:
        """Work in this context may be captured as a graph. Leaving the context waits for the work to end."""

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Record `launches` without running them; the result replays them."""


class PackedArguments:
    """The `void**` that a launch takes, in `address`; valid while this object lives."""

    def __init__(self, arguments: Sequence[Argument]) -> None:
        self._values = array("q", map(_as_word, arguments))
        first = self._values.buffer_info()[0]
        self._pointers = array("q", range(first, first + 8 * len(arguments), 8))
        self.address = self._pointers.buffer_info()[0]


def whole_warps(threads: int) -> int:
    return -(-threads // WARP) * WARP


def whole_packs(width: int, name: str = "a width") -> int:
    if width % PACK:
        raise UnsupportedError(f"{name} of {width} is not a multiple of {PACK}: {USE_REFERENCE}")
    return width // PACK


def _as_word(argument: Argument) -> int:
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<f", argument), "little")
    return argument.data_ptr() if isinstance(argument, Tensor) else argument or 0
