"""Lets another process open some of our GPU memory.

torch can do that too, but counts the memory's users in a file in /dev/shm, which stays there if we are killed.
"""

import ctypes

from cuda.bindings import driver
from torch import Tensor

from asyncllm.ops.cuda.driver import checked

_HANDLE_BYTES = 64


def export_memory(tensor: Tensor) -> tuple[bytes, int]:
    """The handle of the allocation that holds the tensor, and the tensor's offset in that."""
    status, base, _ = driver.cuMemGetAddressRange(tensor.data_ptr())
    checked((status,))
    handle = checked(driver.cuIpcGetMemHandle(base))
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES), tensor.data_ptr() - int(base)
