import asyncio

import pytest

from asyncllm.connectors.registry import open_store
from asyncllm.connectors.store import StoreError
from tests.connectors.support import MIB, SPEC, fetch, key, turns, value


async def test_the_least_recently_used_go_once_the_cap_is_passed():
    store = open_store("mem://?max_size=3000", SPEC)
    for number in (0, 1, 1, 1, 2):
        await store.put(key(number), value(number))
    assert await fetch(store, key(0)) == value(0)
    await store.put(key(3), value(3, 2000))
    assert await store.contains([key(number) for number in range(4)]) == [True, False, False, True]


async def test_a_chunk_over_the_cap_evicts_nothing():
    store = open_store("mem://?max_size=1000", SPEC)
    await store.put(key(1), value(1))
    with pytest.raises(StoreError, match="1001 bytes is larger than max_size, 1000"):
        await store.put(key(2), value(2, 1001))
    assert await fetch(store, key(1)) == value(1)
    assert await fetch(open_store("mem://?max_size=1000", SPEC), key(1)) is None


async def test_a_get_yields_to_the_loop_and_survives_an_eviction():
    store = open_store("mem://?max_size=8MiB", SPEC)
    await store.put(key(1), value(1, 8 * MIB))
    get = asyncio.create_task(fetch(store, key(1), 8 * MIB))
    await turns(2)
    await store.put(key(2), value(2))
    assert await store.contains([key(1)]) == [False]
    assert not get.done()
    assert await get == value(1, 8 * MIB).obj
