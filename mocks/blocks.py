"""A client's blocks, as the server reaches them in the lmcache_driven mode: in shared memory, or on a GPU."""

import mmap
import os
from typing import Protocol

from asyncllm.connectors.chunk import ITEM_SIZE
from asyncllm.connectors.stores.lmcache_zmq import shared_memory
from asyncllm.connectors.stores.lmcache_zmq.wire import CudaDescriptor, ShmDescriptor


class Blocks(Protocol):
    """Offsets count bytes from the first block. They are unmapped when nothing refers to them any more."""

    def wait_for(self, event: bytes) -> None:
        """Make the next copies wait for the client's event."""

    def read(self, offset: int, size: int) -> bytes: ...

    def write(self, offset: int, value: bytes) -> None:
        """The copy may only have begun when this returns."""

    def copied_event(self) -> bytes:
        """The handle of an event that happens when the copies so far have ended."""


class SharedBlocks:
    """Its copies end at once, so it has no use for events."""

    def __init__(self, descriptor: ShmDescriptor) -> None:
        with (shared_memory.FOLDER / os.path.basename(descriptor.shm_name)).open("r+b") as file:
            memory = memoryview(mmap.mmap(file.fileno(), descriptor.nbytes))
        self._memory = memory[descriptor.metadata.storage_offset * ITEM_SIZE[descriptor.metadata.dtype] :]

    def wait_for(self, event: bytes) -> None:
        pass

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self._memory[offset : offset + size])

    def write(self, offset: int, value: bytes) -> None:
        self._memory[offset : offset + len(value)] = value

    def copied_event(self) -> bytes:
        return b""


def open_blocks(descriptor: ShmDescriptor | CudaDescriptor) -> Blocks:
    """Raises an OSError if they are out of this process's reach."""
    if isinstance(descriptor, ShmDescriptor):
        return SharedBlocks(descriptor)
    try:
        from asyncllm.mocks.gpu_blocks import GpuBlocks  # it needs torch and the cuda extra

        return GpuBlocks(descriptor)
    except (ImportError, RuntimeError) as error:
        raise OSError(f"can't open the blocks through CUDA IPC: {error}") from error
