"""What this machine gives us: cores, and memory in huge pages."""

import contextlib
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from asyncllm.ops.interface import UnsupportedError
from asyncllm.ops.pool import allocate_host

HUGE_PAGE = 2 << 20
SLAB = 64 << 20
CACHE_LINE = 64


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that we may run on, or fewer if a cgroup's quota would throttle that many."""
    if share := os.environ.get("ASYNCLLM_NUM_THREADS"):  # for engines that divide a machine
        if not share.isdecimal() or int(share) < 1:
            raise UnsupportedError(f"ASYNCLLM_NUM_THREADS must be a positive integer, not {share!r}")
        return int(share)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min([cores, *map(math.floor, _quotas(root))]), 1)


def _quotas(root: Path) -> Iterator[float]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A parent's quota binds too, and in a container the group's own folder is the mount itself.
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                words = " ".join((root / mount / folder / name).read_text() for name in files).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield quota / period


def allocate_huge(nbytes: int) -> Tensor:
    """For chunk buffers, which are filled at once: faulting 4 KiB pages in takes longer than the transfer."""
    return Arena(slab_bytes=0).take(torch.uint8, nbytes) if nbytes >= HUGE_PAGE else allocate_host(nbytes)


class Arena:
    """Zeroed memory that is touched only as it is used. Tensors share slabs, so small ones get huge pages too.

    A slab is unmapped with its last tensor.
    """

    def __init__(self, slab_bytes: int = SLAB) -> None:
        self._slab_bytes = slab_bytes
        self._slab: mmap.mmap | None = None
        self._used = 0

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if self._slab is None or self._used + nbytes > len(self._slab):
            self._slab = mmap.mmap(-1, max(nbytes, self._slab_bytes) + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            self._used = -torch.frombuffer(self._slab, dtype=torch.uint8).data_ptr() % HUGE_PAGE
            with contextlib.suppress(AttributeError, OSError):  # not every system has them
                self._slab.madvise(mmap.MADV_HUGEPAGE)
        tensor = torch.frombuffer(self._slab, dtype=dtype, count=math.prod(shape), offset=self._used)
        self._used += -(-nbytes // CACHE_LINE) * CACHE_LINE
        return tensor.view(shape)

    def close(self) -> None:
        self._slab = None
