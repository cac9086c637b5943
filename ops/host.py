"""Finds how many cores and how much memory this process may use, and allocates host memory in huge pages."""

import contextlib
import ctypes
import math
import mmap
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.pool import allocate_host

HUGE_PAGE = 2 << 20
SLAB = 64 << 20
CACHE_LINE = 64
_MADV_POPULATE_WRITE = 23  # since Linux 5.14


class Memory(NamedTuple):
    total: int
    available: int  # what this process can still take


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that we may run on, or fewer if a cgroup's quota would throttle that many."""
    if share := _count("ASYNCLLM_NUM_THREADS"):  # set when several engines share a machine
        return share
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min([cores, *map(math.floor, _quotas(root))]), 1)


def host_memory(root: Path = Path("/")) -> Memory:
    """The tightest of the machine's memory, our cgroups' limits and our rlimits."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    machine, process = _counters(root / "proc/meminfo"), _counters(root / "proc/self/status")
    bounds = [Memory(machine.get("MemTotal", physical), machine.get("MemAvailable", physical))]
    bounds += _cgroup_memory(root)
    # Engines that share a machine get equal parts. Another engine's KV pool looks available until it is written to.
    if engines := _count("ASYNCLLM_NUM_ENGINES"):
        share = min(one.total for one in bounds) // engines
        bounds.append(Memory(share, share - process.get("RssAnon", 0)))
    for kind, counter in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            bounds.append(Memory(limit, limit - process.get(counter, 0)))
    return Memory(min(one.total for one in bounds), max(min(one.available for one in bounds), 0))


def _count(variable: str) -> int | None:
    if not (text := os.environ.get(variable)):
        return None
    if not text.isdecimal() or int(text) < 1:
        raise UnsupportedError(f"{variable} must be a positive integer, not {text!r}")
    return int(text)


def _cgroup_memory(root: Path) -> Iterator[Memory]:
    for folder, is_v2 in _cgroups(root, "memory"):
        # A cgroup's usage includes cached files, such as the checkpoint. The kernel can drop those at any time.
        stat, prefix = _counters(folder / "memory.stat"), "" if is_v2 else "total_"
        page_cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
        usage = _integers(folder, "memory.current" if is_v2 else "memory.usage_in_bytes")
        for name in ("memory.max", "memory.high") if is_v2 else ("memory.limit_in_bytes",):
            for limit in _integers(folder, name):
                yield Memory(limit, limit - max(sum(usage) - page_cache, 0))


def _quotas(root: Path) -> Iterator[float]:
    for folder, is_v2 in _cgroups(root, "cpu"):
        match _integers(folder, "cpu.max") if is_v2 else _integers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                yield quota / period


def _cgroups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's cgroup and of its ancestors, each with whether it is a cgroup v2 folder."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            # A parent's limit applies too. In a container, the cgroup's own folder is the mount point itself.
            own = Path(group.lstrip("/"))
            yield from ((mount / folder, not controllers) for folder in (own, *own.parents))


def _integers(folder: Path, *names: str) -> list[int]:
    """The numbers in these files. The list is empty if a file is missing or says "max", which means no limit."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []


def _counters(file: Path) -> dict[str, int]:
    """The lines of the form `name 123` or `Name: 123 kB`, in bytes."""
    try:
        lines = re.findall(r"^(\w+):?[ \t]+(\d+)( kB)?$", file.read_text(errors="replace"), re.MULTILINE)
    except OSError:
        return {}
    return {name: int(count) * (1024 if unit else 1) for name, count, unit in lines}


def allocate_huge(nbytes: int) -> Tensor:
    """Allocate a KV chunk's buffer in huge pages. With 4 KiB pages, the page faults take longer than the transfer."""
    return Arena(slab_bytes=0).take(torch.uint8, nbytes) if nbytes >= HUGE_PAGE else allocate_host(nbytes)


def allocate_sparse(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """For a tensor of which little may ever be written. A huge page would make 2 MiB resident at the first byte."""
    if (nbytes := rows * width * dtype.itemsize) < HUGE_PAGE:
        return torch.empty(rows, width, dtype=dtype)
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(rows, width)


def prefault(memory: Tensor) -> None:
    """Make the tensor's pages resident, if the system can. It changes no byte, so other threads may be writing."""
    skipped = memory.data_ptr() % mmap.PAGESIZE
    start, length = ctypes.c_void_p(memory.data_ptr() - skipped), ctypes.c_size_t(memory.nbytes + skipped)
    ctypes.CDLL(None).madvise(start, length, _MADV_POPULATE_WRITE)  # `mmap.madvise` would hold the GIL


class Arena:
    """Hands out zeroed tensors, whose memory becomes resident only as it is used.

    Tensors are cut from large mappings (slabs), so that small ones get huge pages too. A slab is unmapped when its last
    tensor is freed.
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
            with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
                self._slab.madvise(mmap.MADV_HUGEPAGE)
        tensor = torch.frombuffer(self._slab, dtype=dtype, count=math.prod(shape), offset=self._used)
        self._used += -(-nbytes // CACHE_LINE) * CACHE_LINE
        return tensor.view(shape)

    def close(self) -> None:
        self._slab = None
