"""A pool of host, pinned or device memory, which reuses blocks so that the allocator is seldom called.

Each request is rounded up to a size class. If that class has no idle block, it may borrow one of up to twice its size.
In this file and in the pool's metrics, a block is an `Allocation`. It has nothing to do with a block of KV.
"""

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Takes a number of bytes and returns a uint8 tensor, whose memory is freed with its last reference.
Allocator = Callable[[int], Tensor]
# The number of blocks that a step holds at once, by size class.
Demand = Mapping[int, int]

BYPASS_VARIABLE = "ASYNCLLM_POOL_BYPASS"
CLASSES_PER_DOUBLING = 16


class Fence(Protocol):
    """A point in a stream's work; `torch.cuda.Event` is one."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class PoolStats(NamedTuple):
    hits: int
    misses: int
    retained_bytes: int
    classes: int
    live_blocks: int


@dataclass(eq=False, slots=True)
class Allocation:
    memory: Tensor
    owner: "DevicePool"
    # The size class that its holder asked for, or 0 if nobody holds it. A borrowed block is larger than this.
    charged_class: int = 0

    @property
    def size(self) -> int:
        return self.memory.shape[0]

    def view(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self.memory[: torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)


def allocate_host(nbytes: int) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8)


def size_class(nbytes: int) -> int:
    """Round up to a size class. There are 16 from each power of two to the next, so at most 6.25% is wasted."""
    step = max((1 << nbytes.bit_length()) // (2 * CLASSES_PER_DOUBLING), 1)
    return max(-(-nbytes // step) * step, 1)


def _serving_classes(wanted: int) -> Iterator[int]:
    """The size classes whose blocks may serve `wanted`: itself, then the larger ones up to twice its size."""
    size = wanted
    for _ in range(CLASSES_PER_DOUBLING + 1):
        if size <= 2 * wanted:
            yield size
        size = size_class(size + 1)


class DevicePool:
    """Keeps returned blocks for reuse. Any thread may call it.

    A pool serves one stream. That stream runs its work in order, so it can reuse a block at once. A block that another
    stream may still be using must be returned with a fence, and is not handed out until the fence has passed.
    """

    def __init__(self, allocate: Allocator = allocate_host, *, cap_bytes: int = 0, bypass: bool | None = None) -> None:
        """`cap_bytes` limits the idle memory, and 0 means no limit.

        With `bypass`, each block has its exact size and is really freed, so that a memory checker can see misuse.
        """
        self.bypass = os.environ.get(BYPASS_VARIABLE) == "1" if bypass is None else bypass
        self._allocate = allocate
        self._cap_bytes = cap_bytes
        self._lock = threading.Lock()
        self._idle: defaultdict[int, list[Allocation]] = defaultdict(list)
        self._fenced: list[tuple[Fence, Allocation]] = []
        self._live: Counter[int] = Counter()
        self._step_start: Counter[int] = Counter()
        self._step_peak: Counter[int] = Counter()
        self._hits = self._misses = self._retained_bytes = 0

    def get(self, nbytes: int) -> Allocation:
        if block := self.get_idle(nbytes):
            return block
        # The driver may be slow, and other threads should not wait for it.
        block = Allocation(self._allocate(self._class_of(nbytes)), self)
        with self._lock:
            self._misses += 1
            return self._lend(block, block.size)

    def get_idle(self, nbytes: int) -> Allocation | None:
        """Like `get`, but returns None instead of calling the allocator."""
        wanted = self._class_of(nbytes)
        with self._lock:
            self._reclaim_fenced()
            if block := self._take_idle(wanted):
                self._hits += 1
                return self._lend(block, wanted)
        return None

    def put(self, block: Allocation, fence: Fence | None = None) -> None:
        with self._lock:
            if block.owner is not self:
                raise ValueError("this block belongs to another pool")
            if not block.charged_class:
                raise ValueError("this block was already returned")
            self._live[block.charged_class] -= 1
            block.charged_class = 0
            if fence is None:
                self._retain(block)
            else:
                self._fenced.append((fence, block))

    def drain(self) -> int:
        """Free the idle blocks and return their bytes."""
        with self._lock:
            self._reclaim_fenced()
            freed, self._retained_bytes = self._retained_bytes, 0
            self._idle.clear()
            return freed

    def trim(self, nbytes: int, keep: int) -> None:
        """Free all but `keep` of the idle blocks in the size class of `nbytes`."""
        with self._lock:
            idle = self._idle[self._class_of(nbytes)]
            freed = [idle.pop() for _ in idle[keep:]]
            self._retained_bytes -= sum(block.size for block in freed)
        freed.clear()  # outside the lock, as the driver may be slow

    def mark_step(self) -> None:
        with self._lock:
            self._step_start, self._step_peak = self._live.copy(), self._live.copy()

    def step_demand(self) -> Demand:
        """For each size class, the most blocks in use since `mark_step`, less those that were in use at that call."""
        with self._lock:
            return dict(self._step_peak - self._step_start)

    def pre_grow(self, demand: Demand) -> int:
        """Allocate until the idle blocks can meet `demand`, even beyond the cap. Return how many were allocated."""
        if self.bypass:
            raise RuntimeError(f"a bypassed pool keeps no blocks: unset {BYPASS_VARIABLE}, or use --enforce-eager")
        with self._lock:
            missing = [size for size, count in demand.items() for _ in range(count - len(self._idle[size]))]
            for size in missing:
                self._idle[size].append(Allocation(self._allocate(size), self))
                self._retained_bytes += size
            return len(missing)

    def stats(self) -> PoolStats:
        with self._lock:
            classes = sum(1 for blocks in self._idle.values() if blocks)
            return PoolStats(self._hits, self._misses, self._retained_bytes, classes, self._live.total())

    def _class_of(self, nbytes: int) -> int:
        return max(nbytes, 1) if self.bypass else size_class(nbytes)

    def _take_idle(self, wanted: int) -> Allocation | None:
        for size in _serving_classes(wanted):
            if blocks := self._idle.get(size):
                self._retained_bytes -= size
                return blocks.pop()
        return None

    def _lend(self, block: Allocation, wanted: int) -> Allocation:
        block.charged_class = wanted
        self._live[wanted] += 1
        self._step_peak[wanted] = max(self._step_peak[wanted], self._live[wanted])
        return block

    def _retain(self, block: Allocation) -> None:
        if self.bypass or 0 < self._cap_bytes < self._retained_bytes + block.size:
            return
        self._idle[block.size].append(block)
        self._retained_bytes += block.size

    def _reclaim_fenced(self) -> None:
        fenced, self._fenced = self._fenced, []
        for fence, block in fenced:
            if fence.query():
                self._retain(block)
            else:
                self._fenced.append((fence, block))


class Reservation:
    """Takes blocks from a pool for a recording, such as a CUDA graph, and returns them only on `release`.

    Each replay writes to the same addresses, so the pool must not lend those blocks to others, or free them to stay
    under its cap. Recordings that are made through one reservation share its blocks.
    """

    def __init__(self, pool: DevicePool) -> None:
        self._pool = pool
        self._held: list[Allocation] = []
        self._idle: defaultdict[int, list[Allocation]] = defaultdict(list)

    def get(self, nbytes: int) -> Allocation:
        if idle := self._idle[size_class(nbytes)]:
            return idle.pop()
        self._held.append(self._pool.get(nbytes))
        return self._held[-1]

    def put(self, block: Allocation) -> None:
        # A bypassed pool gives exact sizes, which a later request of the same class could overrun.
        if not self._pool.bypass:
            self._idle[block.charged_class].append(block)

    def release(self) -> None:
        self._idle.clear()
        while self._held:
            self._pool.put(self._held.pop())
