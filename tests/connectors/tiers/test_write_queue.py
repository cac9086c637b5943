"""The write queue on its own. tests/engine/offload tests whole tiers, inside an engine."""

import asyncio
import math
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from asyncllm.connectors.registry import open_store
from asyncllm.connectors.store import StoreError
from asyncllm.connectors.tiers.breaker import CircuitBreaker
from asyncllm.connectors.tiers.call_guard import CallGuard, TierStats
from asyncllm.connectors.tiers.copier import ChunkCopy
from asyncllm.connectors.tiers.presence import PresenceCache
from asyncllm.connectors.tiers.write_queue import WriteQueue
from tests.connectors.support import SPEC, fetch, key, value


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
        made = Future()
        made.set_result(SimpleNamespace(view=value(number), release=lambda: None))
        queue.add(ChunkCopy(key(number), made, freed.append))
    return queue


@pytest.fixture
def store():
    return open_store("mem://", SPEC)


async def test_a_stored_chunk_is_written_again_only_if_it_was_unreadable(queue, store, presence, stats):
    for number in (1, 2):
        await store.put(key(number), value(0))
    presence.unreadable.add(key(2))
    await queue.write_all(store, 30)
    assert [await fetch(store, key(1)), await fetch(store, key(2))] == [value(0), value(2)]
    assert stats.chunks["stored"] == 1
    assert key(2) not in presence.unreadable


async def test_a_chunk_that_fails_gets_one_more_try_after_the_others(queue, store, stats, freed, monkeypatch):
    async def put(name, _):
        tries.append(name)
        if name == key(1):
            raise StoreError("refused")

    tries = []
    monkeypatch.setattr(store, "put", put)
    await queue.write_all(store, 30)
    assert tries == [key(1), key(2), key(1)]
    assert freed == [key(2), key(1)]
    assert (stats.chunks["stored"], stats.chunks["dropped"], stats.queued_bytes) == (1, 1, 0)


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
    assert not queue.has_room
    await queue.write_all(store, 30)
    assert await store.contains([key(1), key(2)]) == [True, True]
    assert queue.has_room
