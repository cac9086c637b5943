import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from asyncllm.ops.pool import BYPASS_VARIABLE, DevicePool, PoolStats, Reservation, allocate_host, size_class


class ManualFence:
    passed = False

    def query(self):
        return self.passed


def idle_pool(*sizes, **options):
    pool = DevicePool(**options)
    for block in [pool.get(size) for size in sizes]:
        pool.put(block)
    return pool


def test_size_classes():
    assert [size_class(size) for size in (0, 1, 31, 32, 33, 1000, 1024, 1025)] == [1, 1, 31, 32, 34, 1024, 1024, 1088]
    assert len({size_class(size) for size in range(4097, 8193)}) == 16
    assert all(size <= size_class(size) <= size * 1.0625 for size in range(1, 70000, 7))


def test_the_last_block_returned_is_the_first_reused():
    pool = DevicePool()
    first, second = pool.get(1000), pool.get(1024)
    pool.put(first)
    pool.put(second)
    assert pool.stats() == PoolStats(hits=0, misses=2, retained_bytes=2048, classes=1, live_blocks=0)
    assert pool.get(1010) is second
    assert pool.stats() == PoolStats(hits=1, misses=2, retained_bytes=1024, classes=1, live_blocks=1)


def test_borrowing_takes_the_best_fit_within_twice_the_size():
    pool = idle_pool(512, 1536, 2048, 2176)
    assert [pool.get(1024).size for _ in range(3)] == [1536, 2048, 1024]
    assert idle_pool(9).get(4).size == 4


def test_a_borrowed_block_returns_to_its_own_class_and_is_charged_to_the_borrower():
    pool = idle_pool(2048)
    pool.mark_step()
    block = pool.get(1024)
    pool.put(block)
    assert pool.step_demand() == {1024: 1}
    assert pool.get(2048) is block


def test_the_cap_and_drain_really_free_but_spare_live_blocks():
    pool = DevicePool(cap_bytes=2048)
    live, *blocks = (pool.get(1024) for _ in range(4))
    memories = [weakref.ref(block.memory) for block in blocks]
    while blocks:
        pool.put(blocks.pop(0))
    assert [memory() is not None for memory in memories] == [True, True, False]
    assert (pool.drain(), pool.drain()) == (2048, 0)
    assert not any(memory() is not None for memory in memories)
    pool.put(live)
    assert pool.get(1024) is live


def test_a_block_waits_for_its_fence():
    pool, fence = DevicePool(), ManualFence()
    block = pool.get(64)
    pool.put(block, fence)
    assert pool.drain() == 0
    assert pool.get(64) is not block
    fence.passed = True
    assert pool.get(64) is block


def test_foreign_and_repeated_returns_are_refused():
    pool = DevicePool()
    block = pool.get(8)
    with pytest.raises(ValueError, match="another pool"):
        DevicePool().put(block)
    pool.put(block)
    with pytest.raises(ValueError, match="already returned"):
        pool.put(block)


def test_demand_is_the_peak_above_the_start_and_pre_growing_meets_it_once():
    pool = DevicePool(cap_bytes=1)
    pool.get(64)
    pool.mark_step()
    for block in [pool.get(64), pool.get(64), pool.get(4096)]:
        pool.put(block)
    pool.put(pool.get(64))
    demand = pool.step_demand()
    assert demand == {64: 2, 4096: 1}
    assert (pool.pre_grow(demand), pool.pre_grow(demand)) == (3, 0)


def test_a_pin_withholds_its_blocks_from_the_pool_and_from_the_cap():
    pool = DevicePool(cap_bytes=64)
    reservation = Reservation(pool)
    small, large = reservation.get(64), reservation.get(4096)
    reservation.put(small)
    reservation.put(large)
    assert pool.get(64) is not small
    assert reservation.get(4096) is large
    reservation.release()
    assert pool.get(64) is small


def test_bypass_gives_exact_sizes_and_keeps_nothing(monkeypatch):
    monkeypatch.setenv(BYPASS_VARIABLE, "1")
    pool = idle_pool(1000)
    assert (pool.stats().retained_bytes, pool.get(1000).size) == (0, 1000)
    with pytest.raises(RuntimeError, match=BYPASS_VARIABLE):
        pool.pre_grow({1024: 1})


@pytest.mark.parametrize("method", ["get", "put", "drain", "mark_step", "step_demand", "pre_grow", "stats"])
def test_a_second_thread_cannot_enter_while_one_reclaims(method):
    """The first thread is held inside the pool by its fence. Unlocked, the second would finish meanwhile."""
    inside, proceed = threading.Event(), threading.Event()

    class HoldingFence:
        def query(self):
            inside.set()
            return proceed.wait(30)

    pool = DevicePool()
    arguments = {"get": [64], "put": [pool.get(64)], "pre_grow": [{64: 1}]}.get(method, [])
    pool.put(pool.get(64), HoldingFence())
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(pool.get, 64)
        assert inside.wait(30)
        second = threads.submit(getattr(pool, method), *arguments)
        try:
            with pytest.raises(TimeoutError):
                second.result(timeout=0.2)
        finally:
            proceed.set()
        assert first.result() is not second.result()


def test_threads_never_share_a_block():
    sizes = []
    pool = DevicePool(lambda nbytes: sizes.append(nbytes) or allocate_host(nbytes))

    def work(mark):
        for turn in range(2000):
            block = pool.get(64 + turn % 3 * 16)
            block.memory.numpy()[:] = mark
            assert (block.memory.numpy() == mark).all()
            pool.put(block)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    stats = pool.stats()
    assert (stats.hits + stats.misses, stats.retained_bytes, stats.live_blocks) == (8000, sum(sizes), 0)
