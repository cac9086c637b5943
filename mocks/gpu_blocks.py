"""A client's blocks on a GPU. CUDA lets a process open only another's memory, so the mock must have its own process."""

from collections import deque

import torch

from asyncllm.connectors.stores.lmcache_zmq.wire import CudaDescriptor
from asyncllm.ops.cuda.ipc import import_memory

_KEPT_EVENTS = 64


class GpuBlocks:
    """Like LMCache, it only queues a copy to the client, who must wait for the event in the reply."""

    def __init__(self, descriptor: CudaDescriptor) -> None:
        uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
        if descriptor.metadata.device_uuid not in uuids:
            raise OSError("the client's GPU is not among ours")
        device = torch.device("cuda", uuids.index(descriptor.metadata.device_uuid))
        self.stream = torch.cuda.Stream(device)
        self._memory = import_memory(descriptor.ipc_handle, descriptor.alloc_offset, descriptor.nbytes, device)
        # An event must outlive the stream's wait for it, or the client's.
        self._events: deque[torch.cuda.Event] = deque(maxlen=_KEPT_EVENTS)

    def wait_for(self, event: bytes) -> None:
        self._events.append(torch.cuda.Event.from_ipc_handle(self.stream.device, event))
        self._events[-1].wait(self.stream)

    def read(self, offset: int, size: int) -> bytes:
        with torch.cuda.stream(self.stream):
            return self._memory[offset : offset + size].cpu().numpy().tobytes()

    def write(self, offset: int, value: bytes) -> None:
        pinned = torch.frombuffer(bytearray(value), dtype=torch.uint8).pin_memory()
        with torch.cuda.stream(self.stream):
            self._memory[offset : offset + len(value)].copy_(pinned, non_blocking=True)

    def copied_event(self) -> bytes:
        self._events.append(event := torch.cuda.Event(interprocess=True))
        event.record(self.stream)
        return bytes(event.ipc_handle())
