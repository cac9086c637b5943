"""The `Runtime` of a real GPU.

It uses the CUDA driver for memory and for our own kernels, and torch for streams, events and graphs.
"""

import ctypes
import gc
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from asyncllm.ops.cuda.nvrtc import KERNEL_FOLDER, cached_cubin
from asyncllm.ops.cuda.runtime import Argument, Direction, Grid, Macros, PackedArguments
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.pool import Fence

OLDEST_ARCH = 80


class DeviceMemory:
    """Presents a driver allocation to torch, which keeps this object for as long as any tensor uses it."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}


class DriverRuntime:
    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self._arch = properties.major * 10 + properties.minor
        if self._arch < OLDEST_ARCH:
            raise UnsupportedError(
                f"{properties.name} is sm_{self._arch}, and the CUDA kernels need sm_{OLDEST_ARCH} (Ampere) or later: "
                "pass --backend reference or --device cpu"
            )
        self.device = device
        self.multiprocessors = properties.multi_processor_count
        self.overlaps_launches = self.has_tensor_accelerator = self._arch >= 90
        torch.cuda.set_device(device)
        self._step_stream = torch.cuda.Stream(device)
        # With a high priority, a copy's short kernel can run between the thread blocks of a long step.
        self._copy_streams = {direction: torch.cuda.Stream(device, priority=-1) for direction in ("gather", "scatter")}
        handle = checked(driver.cuDeviceGet(device.index))
        most_shared = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        self.shared_memory_bytes: int = checked(driver.cuDeviceGetAttribute(most_shared, handle))
        # This is the context that torch uses too. Like torch, we keep it until the process ends.
        self._context = checked(driver.cuDevicePrimaryCtxRetain(handle))
        self._modules: dict[tuple[str, torch.dtype, Macros], Any] = {}
        self._functions: dict[tuple[str, torch.dtype, Macros], Any] = {}
        self._overlap = driver.CUlaunchAttribute()
        self._overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._overlap.value.programmaticStreamSerializationAllowed = 1

    def allocate_device(self, nbytes: int) -> Tensor:
        address = self._call(driver.cuMemAlloc, nbytes)
        memory = DeviceMemory(int(address), nbytes)
        self._release_with(memory, driver.cuMemFree, address)
        return torch.as_tensor(memory, device=self.device)

    def allocate_pinned(self, nbytes: int) -> Tensor:
        address = self._call(driver.cuMemHostAlloc, nbytes, 0)
        memory = (ctypes.c_uint8 * nbytes).from_address(int(address))
        self._release_with(memory, driver.cuMemFreeHost, address)
        return torch.frombuffer(memory, dtype=torch.uint8)

    def launch(
        self,
        kernel: str,
        dtype: torch.dtype,
        grid: Grid,
        threads: int,
        arguments: Sequence[Argument],
        macros: Macros = (),
    ) -> None:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.hStream = torch.cuda.current_stream(self.device.index).cuda_stream
        if self.overlaps_launches:
            config.attrs, config.numAttrs = [self._overlap], 1
        packed = PackedArguments(arguments)
        self._call(driver.cuLaunchKernelEx, config, self._function(kernel, dtype, macros), packed.address, 0)

    def launch_triton(self, kernel: Any, grid: Grid, arguments: Sequence[Argument], options: Mapping[str, int]) -> None:
        kernel[grid](*arguments, **options)

    def fence(self, spin: bool = False) -> Fence:
        event = torch.cuda.Event(blocking=not spin)
        event.record(torch.cuda.current_stream(self.device.index))
        return event

    def use_step_stream(self) -> None:
        self._step_stream.wait_stream(torch.cuda.default_stream(self.device))
        torch.cuda.set_stream(self._step_stream)

    @contextmanager
    def on_copy_stream(self, direction: Direction) -> Iterator[None]:
        own, stream = torch.cuda.current_stream(self.device.index), self._copy_streams[direction]
        stream.wait_stream(own)
        torch.cuda.set_stream(stream)
        try:
            yield
        finally:
            torch.cuda.set_stream(own)

    @contextmanager
    def on_capture_stream(self) -> Iterator[None]:
        self._step_stream.wait_stream(torch.cuda.current_stream(self.device.index))
        with torch.cuda.stream(self._step_stream):
            yield
        self._step_stream.synchronize()

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with _without_garbage_collection():
            # Other threads, such as another engine's, may go on using CUDA meanwhile.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launches()
            finally:
                graph.capture_end()
        return graph.replay

    def _function(self, kernel: str, dtype: torch.dtype, macros: Macros) -> Any:
        if (kernel, dtype, macros) not in self._functions:
            file, name = kernel.split(".")
            if (file, dtype, macros) not in self._modules:
                cubin = cached_cubin(KERNEL_FOLDER / f"{file}.cu", dtype, self._arch, macros)
                self._modules[file, dtype, macros] = self._call(driver.cuModuleLoadData, cubin)
                self._release_with(self, driver.cuModuleUnload, self._modules[file, dtype, macros])
            module = self._modules[file, dtype, macros]
            self._functions[kernel, dtype, macros] = self._call(driver.cuModuleGetFunction, module, name.encode())
        return self._functions[kernel, dtype, macros]

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        return call_in(self._context, function, *arguments)

    def _release_with(self, owner: object, release: Callable[..., Any], handle: object) -> None:
        weakref.finalize(owner, call_in, self._context, release, handle).atexit = False


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A collection may free device memory, a module or a graph, and on this thread that would ruin a capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def call_in(context: object, function: Callable[..., Any], *arguments: object) -> Any:
    """Call the driver with `context` current. The calling thread may have another context, or none."""
    checked(driver.cuCtxPushCurrent(context))
    try:
        return checked(function(*arguments))
    finally:
        driver.cuCtxPopCurrent()


def checked(reply: tuple[Any, ...]) -> Any:
    if reply[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("the CUDA driver is out of memory")
    if reply[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver failed: {reply[0].name}")
    return reply[-1]
