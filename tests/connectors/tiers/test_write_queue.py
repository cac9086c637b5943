"""The write queue on its own. tests/engine/offload tests whole tiers, inside an engine."""

import asyncio
import math
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from asyncllm.connectors.objects import Kind, Label, ObjectKey
from asyncllm.connectors.registry import open_store
from asyncllm.connectors.store import StoreError
from asyncllm.connectors.tiers.breaker import CircuitBreaker
from asyncllm.connectors.tiers.call_guard import CallGuard, TierStats
from asyncllm.connectors.tiers.copier import ChunkCopy
from asyncllm.connectors.tiers.presence import PresenceCache
from asyncllm.connectors.tiers.write_queue import FIRST_SWEEP, WriteQueue
from tests.connectors.support import SPEC, fetch, key, value


class Cached:
    def __init__(self, number, freed, tenant=""):
        self.key = ObjectKey(key(number), Kind.CHUNK, 16, 1000, Label("model", tenant))
        self.is_lost, self._number, self._freed = False, number, freed

    def copy(self):
        made = Future()
        made.set_result(SimpleNamespace(view=value(self._number), release=lambda: None))
        return None if self.is_lost else ChunkCopy(self.key, made, self._freed.append)


@pytest.fixture
def stats():
    return TierStats("test", CircuitBreaker(), CircuitBreaker())


@pytest.fixture
def presence():
    return PresenceCache(60)


@pytest.fixture
def freed():
    return []


@pytest.fixture
def queue(stats, presence, freed):
    """It is full, with chunks 1 and 2."""
    queue = WriteQueue(CallGuard(stats, 1000, 30, lambda *_: None, lambda: None), presence, 2000, math.inf)
    for number in (1, 2):
        queue.add(Cached(number, freed, tenant=f"tenant {number}"))
    return queue


@pytest.fixture
def store():
    return open_store("mem://", SPEC)


async def write_all(queue, store):
    while queue:
        await queue.write_next(store)


async def test_a_stored_chunk_is_written_again_only_if_it_was_unreadable(queue, store, presence, stats):
    for number in (1, 2):
        await store.put(key(number), value(0))
    presence.unreadable.add(key(2))
    await write_all(queue, store)
    assert [await fetch(store, key(1)), await fetch(store, key(2))] == [value(0), value(2)]
    assert stats.objects["stored"] == 1
    assert key(2) not in presence.unreadable


async def test_a_chunk_that_fails_gets_one_more_try_after_the_others(queue, store, stats, freed, monkeypatch):
    async def put(name, _):
        tries.append(name)
        if name == key(1):
            raise StoreError("refused")

    tries = []
    monkeypatch.setattr(store, "put", put)
    await write_all(queue, store)
    assert tries == [key(1), key(2), key(1)]
    assert freed == [key(2), key(1)]
    assert (stats.objects["stored"], stats.objects["dropped"], stats.queued_bytes) == (1, 1, 0)


async def test_another_writer_takes_over_from_one_that_is_cancelled(queue, store, freed, monkeypatch):
    async def hang(*_):
        began.set()
        await asyncio.Event().wait()

    began = asyncio.Event()
    with monkeypatch.context() as patch:
        patch.setattr(store, "put", hang)
        writer = asyncio.create_task(queue.write_next(store))
        await began.wait()
        writer.cancel()
        await asyncio.wait([writer])
    assert not freed
    await write_all(queue, store)
    assert await store.contains([key(1), key(2)]) == [True, True]


async def test_what_finds_no_room_is_copied_later_unless_its_blocks_are_gone(queue, store, stats, freed):
    later = {number: Cached(number, freed) for number in (3, 4, 5)}
    for cached in later.values():
        queue.add(cached)
    assert (stats.queued_bytes, stats.backlog_bytes) == (2000, 3000)
    later[3].is_lost = later[4].is_lost = True
    queue.add(Cached(4, freed))  # another request has computed it again
    await write_all(queue, store)
    assert await store.contains([key(3), key(4), key(5)]) == [False, True, True]
    assert (stats.objects["dropped"], stats.queued_bytes, stats.backlog_bytes) == (1, 0, 0)


def test_lost_objects_do_not_pile_up_behind_a_stalled_store(queue, freed):
    for number in range(3, 10 * FIRST_SWEEP):
        queue.add(cached := Cached(number, freed))
        cached.is_lost = True
    assert len(queue) <= FIRST_SWEEP + 2


async def test_a_tenant_is_discarded_from_the_copies_and_from_the_backlog(queue, store, freed):
    queue.add(Cached(3, freed, tenant="tenant 2"))
    queue.add(Cached(4, freed))
    assert queue.discard(lambda key: key.label.tenant == "tenant 2") == []
    await write_all(queue, store)
    assert await store.contains([key(number) for number in (1, 2, 3, 4)]) == [True, False, False, True]
