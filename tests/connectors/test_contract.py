"""What every store promises, held against the mock, the real server and the disk."""

import asyncio
from contextlib import aclosing

import pytest

from asyncllm.connectors import chunk
from asyncllm.connectors.registry import open_store
from asyncllm.connectors.store import StoreError
from tests.connectors.support import MIB, fetch, fresh_spec, key, turns, value


@pytest.fixture(params=["mock", "real", "disk"])
def url(request, tmp_path):
    return tmp_path.as_uri() if request.param == "disk" else request.getfixturevalue(request.param).url


@pytest.fixture
def spec():
    return fresh_spec()


@pytest.fixture
async def store(url, spec):
    async with aclosing(open_store(url, spec)) as store:
        yield store


async def test_a_miss(store):
    assert await store.contains([key(1)]) == [False]
    assert await fetch(store, key(1)) is None
    assert await store.contains([]) == []


@pytest.mark.parametrize("size", [1, MIB, 6 * MIB + 24])
async def test_another_client_has_a_value_as_soon_as_put_returns(url, spec, store, size):
    await store.put(key(1), value(1, size))
    async with aclosing(open_store(url, spec)) as other:
        assert await other.contains([key(2), key(1)]) == [False, True]
        assert await fetch(other, key(1), size) == value(1, size)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
async def test_a_sealed_chunk_comes_back_sound(url, spec, dtype):
    spec = spec._replace(dtype=dtype)
    sealed = memoryview(bytearray(value(1, chunk.stored_size(spec))))
    chunk.seal(spec, key(1), sealed)
    async with aclosing(open_store(url, spec)) as store:
        await store.put(key(1), sealed)
        assert chunk.verify(spec, key(1), memoryview(await fetch(store, key(1), len(sealed))))


async def test_put_replaces(store):
    await store.put(key(1), value(1, 2000))
    await store.put(key(1), value(2))
    assert await fetch(store, key(1)) == value(2)


@pytest.mark.parametrize("size", [999, 1001])
async def test_a_value_of_another_length_is_a_miss(store, size):
    await store.put(key(1), value(1))
    assert await fetch(store, key(1), size) is None
    assert await fetch(store, key(1)) == value(1)


@pytest.mark.parametrize("change", [{"model": "a@b/\n" * 99}, {"dtype": "float16"}, {"shape": (2, 3, 8, 16)}])
async def test_another_spec_has_keys_of_its_own(url, spec, store, change):
    await store.put(key(1), value(1))
    async with aclosing(open_store(url, spec._replace(**change))) as other:
        assert await other.contains([key(1)]) == [False]
        assert await fetch(other, key(1)) is None


async def test_a_long_lookup_keeps_its_order(store):
    stored = {0, 255, 256, 599}
    for number in stored:
        await store.put(key(number), value(number))
    assert await store.contains([key(number) for number in range(600)]) == [number in stored for number in range(600)]


async def test_overlapping_calls_keep_their_values_apart(store):
    async def round_trip(number):
        await store.put(key(number), value(number, 200_000))
        assert await store.contains([key(number), key(1000)]) == [True, False]
        assert await fetch(store, key(number), 200_000) == value(number, 200_000)

    await asyncio.gather(*map(round_trip, range(24)))


async def test_a_cancelled_put_leaves_the_old_value_or_the_new(store):
    old, new = value(1, 3 * MIB), value(2, 3 * MIB)
    for count in range(6):
        await store.put(key(count), old)
        buffer = memoryview(bytearray(new))
        put = asyncio.create_task(store.put(key(count), buffer))
        await turns(count)
        put.cancel()
        await asyncio.wait([put])
        buffer[:] = bytes(len(buffer))
        assert await fetch(store, key(count), len(old)) in (old.obj, new.obj)


async def test_a_cancelled_get_lets_go_of_its_buffer(store):
    stored, blank = value(1, 3 * MIB), bytes(3 * MIB)
    await store.put(key(1), stored)
    for count in range(6):
        buffer = bytearray(blank)
        get = asyncio.create_task(store.get(key(1), memoryview(buffer)))
        await turns(count)
        get.cancel()
        await asyncio.wait([get])
        buffer[:] = blank
        assert await fetch(store, key(1), len(stored)) == stored.obj
        assert buffer == blank


async def test_calls_fail_after_close(store):
    await store.put(key(1), value(1))
    await store.aclose()
    for call in (store.contains([key(1)]), fetch(store, key(1)), store.put(key(1), value(1))):
        with pytest.raises(StoreError, match="closed"):
            await call
