"""A staging area on the engine's GPU, which the server opens through CUDA IPC. A server on a GPU takes no other."""

import asyncio
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec.structs import replace

from asyncllm.connectors.chunk import ITEM_SIZE
from asyncllm.connectors.stores.lmcache_zmq.staging import CHUNKS
from asyncllm.connectors.stores.lmcache_zmq.wire import CudaDescriptor, TensorView

if TYPE_CHECKING:
    import torch

_ALIGNMENT = 256
_POLL_SECONDS = 0.0002

# Memory that the server may yet copy to or from. If it were freed, the engine's next tensor could be overwritten.
_never_freed: list["torch.Tensor"] = []


def engine_has_gpu() -> bool:
    """It imports nothing, so that a process without a model need not load torch."""
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()


class CudaStaging:
    """A `StagingArea`. Our own copies have ended when `read` or `write` returns, so the server never waits for us."""

    kind = "CUDA IPC"

    def __init__(self, chunk_bytes: int) -> None:
        import torch

        self.has_failed = False
        start = chunk_bytes + -chunk_bytes % _ALIGNMENT
        self.span = range(start, start + CHUNKS * chunk_bytes)
        with self._cuda_errors():
            from asyncllm.ops.cuda.ipc import export_memory

            self._index = max(range(torch.cuda.device_count()), key=torch.cuda.memory_allocated)
            self.device = str(torch.cuda.get_device_properties(self._index).uuid)
            self._stream = torch.cuda.Stream(self._index)  # On the engine's stream, a copy would wait for its step.
            with torch.cuda.stream(self._stream):
                self._memory: torch.Tensor | None = torch.zeros(self.span.stop, dtype=torch.uint8, device=self._index)
                self._event = torch.cuda.Event(interprocess=True)
                self._event.record(self._stream)
                self._stream.synchronize()
                self.event = bytes(self._event.ipc_handle())
                self._handle, self._offset = export_memory(self._memory)

    def descriptor(self, view: TensorView) -> CudaDescriptor:
        start = view.storage_offset * ITEM_SIZE[view.dtype]
        size = self.span.stop - start
        return CudaDescriptor(replace(view, storage_offset=0), self._handle, self._offset + start, size)

    async def reserve(self) -> None:
        """The memory had to be taken before it could be described."""

    async def wait_for(self, event: bytes) -> None:
        import torch

        if not event:  # The server did not know us, and began no copy.
            return
        with self._cuda_errors():
            copied = torch.cuda.Event.from_ipc_handle(self._index, event)
            while not copied.query():
                await asyncio.sleep(_POLL_SECONDS)

    def read(self, offset: int, into: memoryview) -> None:
        import torch

        with self._cuda_errors(), torch.cuda.stream(self._stream):
            torch.frombuffer(into, dtype=torch.uint8).copy_(self._part(offset, len(into)))

    def write(self, offset: int, value: memoryview) -> None:
        import torch

        writable = bytearray(value) if value.readonly else value  # torch warns of any other buffer
        with self._cuda_errors(), torch.cuda.stream(self._stream):
            self._part(offset, len(value)).copy_(torch.frombuffer(writable, dtype=torch.uint8))
            self._stream.synchronize()

    def close(self, in_use: Sequence[range]) -> None:
        if in_use and self._memory is not None:
            _never_freed.append(self._memory)
        self._memory = None

    def free_rest(self) -> None:
        """It stays, since a late copy could overwrite a tensor of the engine's, and no checksum covers those."""

    def _part(self, offset: int, size: int) -> "torch.Tensor":
        if self._memory is None:
            raise OSError("the staging area has been closed")
        return self._memory[offset : offset + size]

    @contextmanager
    def _cuda_errors(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ImportError) as error:
            self.has_failed = True
            first_line, _, _ = str(error).partition("\n")
            raise OSError(f"CUDA IPC failed: {first_line}") from error
