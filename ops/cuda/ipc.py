"""Lets one process open some of another's GPU memory.

torch can do that too, but counts the memory's users in a file in /dev/shm, which stays there if we are killed.
"""

import ctypes
import weakref

import torch
from cuda.bindings import driver
from torch import Tensor

from asyncllm.ops.cuda.driver import DeviceMemory, call_in, checked

_HANDLE_BYTES = 64


def export_memory(tensor: Tensor) -> tuple[bytes, int]:
    """The handle of the allocation that holds the tensor, and the tensor's offset in that."""
    status, base, _ = driver.cuMemGetAddressRange(tensor.data_ptr())
    checked((status,))
    handle = checked(driver.cuIpcGetMemHandle(base))
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES), tensor.data_ptr() - int(base)


def import_memory(handle: bytes, offset: int, nbytes: int, device: torch.device) -> Tensor:
    """The bytes that another process has exported. They stay open for as long as any tensor uses them."""
    theirs = driver.CUipcMemHandle()
    ctypes.memmove(theirs.getPtr(), handle.ljust(_HANDLE_BYTES, b"\0"), _HANDLE_BYTES)
    torch.cuda.init()
    context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device.index))))
    flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
    base = call_in(context, driver.cuIpcOpenMemHandle, theirs, flags)
    memory = DeviceMemory(int(base) + offset, nbytes)
    weakref.finalize(memory, call_in, context, driver.cuIpcCloseMemHandle, base).atexit = False
    return torch.as_tensor(memory, device=device)
