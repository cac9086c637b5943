"""The ranks that run one model together, and the collectives between them: NCCL across GPUs, and otherwise gloo.

It leaves torch's default process group alone, so a program may have several engines.
"""

import math
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store, TCPStore

CONNECT_TIMEOUT = timedelta(seconds=60)
ABORT_SECONDS = 10
# Hangs are found by the leader's watchdog. Torch's own limit would also end ranks that a debugger or Ctrl-Z holds up.
NO_TIMEOUT = timedelta(days=365)


class RankGroup:
    """One rank's end. All ranks must call the same collectives in the same order, each from one thread at a time."""

    def __init__(self, rank: int = 0, size: int = 1, ranks_on_device: int = 1) -> None:
        """`ranks_on_device` is how many ranks, this one included, share its device's memory."""
        self.rank, self.size, self.ranks_on_device = rank, size, ranks_on_device
        self.waiting: Callable[[], AbstractContextManager[None]] = nullcontext  # entered for each collective
        self._store: TCPStore | None = None
        self._backend: Any = None
        self._aborter: threading.Thread | None = None  # only for NCCL
        self._device = torch.device("cpu")  # of the tensors that the backend takes
        self._stages: list[Tensor] = []  # outgrown ones are kept too, since CUDA graphs hold their addresses

    def share(self, total: int) -> range:
        """This rank's part of `total` things. If they don't divide evenly, the last rank has fewer."""
        each = -(-total // self.size)
        return range(total)[self.rank * each : (self.rank + 1) * each]

    # Joining and leaving

    def listen(self, host: str) -> int:
        """Rank 0 opens the place where the ranks meet, and returns its port. Torch would listen on every interface."""
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port: int = listener.getsockname()[1]
        self._store = TCPStore(host, port, None, True, CONNECT_TIMEOUT, master_listen_fd=listener.detach())
        return port

    def connect(self, meeting: tuple[str, int], host: str, device: torch.device) -> None:
        """Returns once all ranks have called it. `host` is this rank's own address."""
        self._store = self._store or TCPStore(*meeting, timeout=CONNECT_TIMEOUT)
        if uses_nccl(device, self.ranks_on_device):
            with _nccl_settings(host):
                options = dist.ProcessGroupNCCL.Options()
                self._backend, self._device = dist.ProcessGroupNCCL(self._store, self.rank, self.size, options), device
                self._aborter = threading.Thread(target=self._backend.abort, name="asyncllm-abort", daemon=True)
                self.minimum(0)  # NCCL connects at its first collective
        else:
            self._backend = _gloo(self._store, self.rank, self.size, host)
        self._backend._set_default_timeout(NO_TIMEOUT)

    def limit_waits(self, seconds: float) -> None:
        """Gloo can't be aborted. It stops waiting when a connection closes, but a machine that vanishes closes none."""
        if not self._aborter:
            self._backend._set_default_timeout(timedelta(seconds=seconds))

    def abort(self) -> None:
        """From any thread. It ends NCCL's kernels, which would wait forever for a rank that has gone.

        NCCL does that at once, but then waits until every CUDA graph that has used it is freed. So it gets a thread.
        """
        if aborter := self._aborter:
            with suppress(RuntimeError):  # it has been started already
                aborter.start()

    def close(self) -> None:
        self.abort()
        if self._aborter:
            self._aborter.join(ABORT_SECONDS)  # after a failed start, a traceback may still hold graphs
        self._backend = self._store = self._aborter = None
        self._stages.clear()

    # Collectives

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        """Fill `out` with every rank's `share` of its columns. `own` is this rank's, and may be a view of `out`."""
        rows, width = out.shape
        each = -(-width // self.size)
        stage = self._stage(out.dtype, self.size, rows, each)
        stage[self.rank, :, : own.shape[1]].copy_(own)
        with self.waiting():
            self._backend._allgather_base(stage.view(-1), stage[self.rank].view(-1)).wait()
        full, rest = divmod(width, each)
        out[:, : full * each].unflatten(1, (full, each)).copy_(stage[:full].transpose(0, 1))
        if rest:
            out[:, -rest:].copy_(stage[full, :, :rest])

    def all_reduce(self, x: Tensor) -> None:
        """Replace `x` by the sum of all ranks'. Every rank gets the same bits, but floats add in no fixed order."""
        with self._in_place(x) as own:
            self._backend.allreduce(own).wait()

    def broadcast(self, x: Tensor) -> None:
        """Replace `x` by rank 0's."""
        with self._in_place(x) as own:
            self._backend.broadcast(own, 0).wait()

    def minimum(self, value: int) -> int:
        """The least of all ranks' values."""
        if self.size > 1:
            with self._in_place(least := torch.tensor([value])) as own:
                self._backend.allreduce(own, dist.ReduceOp.MIN).wait()
            return int(least)
        return value

    @contextmanager
    def _in_place(self, x: Tensor) -> Iterator[Tensor]:
        own = x.to(self._device)
        with self.waiting():
            yield own
        if own is not x:
            x.copy_(own)

    def _stage(self, dtype: torch.dtype, *shape: int) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if not self._stages or len(self._stages[-1]) < nbytes:
            self._stages.append(torch.empty(1 << (nbytes - 1).bit_length(), dtype=torch.uint8, device=self._device))
        return self._stages[-1][:nbytes].view(dtype).view(shape)


ALONE = RankGroup()


def uses_nccl(device: torch.device, ranks_on_device: int) -> bool:
    """NCCL needs a GPU for each rank. Gloo goes through host memory, so no CUDA graph can capture it."""
    return device.type == "cuda" and ranks_on_device == 1


def _gloo(store: Store, rank: int, size: int, host: str) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    with ThreadPoolExecutor(1, "asyncllm-gloo", _never_preempt) as maker:  # the device's thread inherits that
        options._devices = [maker.submit(gloo.create_device, host).result()]
    options._threads, options._timeout = 1, CONNECT_TIMEOUT
    return gloo(store, rank, size, options)


def _never_preempt() -> None:
    """Gloo's socket thread spins while another thread has a connection's lock. If it has just taken that thread's core,
    it spins for a whole time slice, which is many times what a collective takes. So it must wait for its turn.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def _nccl_settings(host: str) -> Iterator[None]:
    """They can be given only as variables. Those that the user has set win, and ours don't outlast the start."""
    # By default torch ends the whole process when a collective fails, and with it the server that should report that.
    wanted = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
    if host.startswith("127.") or host == "::1":
        wanted["NCCL_SOCKET_IFNAME"] = "lo"
    os.environ.update(added := {name: value for name, value in wanted.items() if name not in os.environ})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
