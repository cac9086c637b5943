"""What every store promises, as tests. They need pytest and pytest-asyncio. To run them on a store of your own:

from asyncllm.connectors.contract import StoreContract

class TestMyStore(StoreContract):
    @pytest.fixture
    def url(self):
        return "mine://127.0.0.1:1234"

Each test uses a new model name, so the store need not start empty. They write about 100 MB, and remove nothing.
"""

import asyncio
import random
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import pytest
import pytest_asyncio

from asyncllm.connectors import chunk
from asyncllm.connectors.registry import parse_url
from asyncllm.connectors.store import ChunkSpec, Opener, Store, StoreError

__all__ = ["StoreContract"]

_LARGE = pytest.mark.parametrize("shape", [(2, 3, 256, 768)], ids=["large"])  # takes several socket reads or writes


def key(number: int) -> bytes:
    return number.to_bytes(32)


def sealed(spec: ChunkSpec, number: int, seed: int = 0) -> memoryview:
    """A valid chunk of random bits for `key(number)`."""
    buffer = memoryview(bytearray(random.Random(f"{number} {seed}").randbytes(chunk.stored_size(spec))))
    chunk.seal(spec, key(number), buffer)
    return buffer


async def holds(store: Store, number: int, *values: memoryview) -> bool:
    """Whether a get returns one of `values`."""
    into = bytearray(len(values[0]))
    return await store.get(key(number), memoryview(into)) and any(into == value for value in values)


async def cancel_after(turns: int, call: asyncio.Task[Any]) -> None:
    """Cancel the call after that many turns of the event loop. If it has failed by then, raise its error."""
    for _ in range(turns):
        await asyncio.sleep(0)
    call.cancel()
    await asyncio.wait([call])
    if not call.cancelled():
        call.result()


@pytest.mark.asyncio
class StoreContract:
    @pytest.fixture
    def opener(self, url: str) -> Opener:
        """Override this, in place of `url`, to test a store that has no entry point yet."""
        return parse_url(url)

    @pytest.fixture
    def shape(self) -> tuple[int, int, int, int]:
        return (2, 3, 16, 8)

    @pytest.fixture
    def spec(self, shape: tuple[int, int, int, int]) -> ChunkSpec:
        return ChunkSpec(uuid.uuid4().hex, "bfloat16", shape)

    @pytest_asyncio.fixture
    async def store(self, opener: Opener, spec: ChunkSpec) -> AsyncIterator[Store]:
        async with aclosing(opener(spec)) as store:
            yield store

    async def test_a_miss(self, store: Store, spec: ChunkSpec) -> None:
        assert await store.contains([key(1)]) == [False]
        assert await store.get(key(1), sealed(spec, 1)) is False
        assert await store.contains([]) == []

    @pytest.mark.parametrize("shape", [(2, 1, 1, 1), (2, 1, 4, 65535), (2, 30, 256, 192)], ids=str)
    async def test_another_client_has_a_value_as_soon_as_put_returns(
        self, opener: Opener, store: Store, spec: ChunkSpec
    ) -> None:
        await store.put(key(1), value := sealed(spec, 1))
        async with aclosing(opener(spec)) as other:
            assert await other.contains([key(2), key(1)]) == [False, True]
            assert await holds(other, 1, value)

    @pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int8", "float8_e4m3fn"])
    async def test_a_chunk_outlives_its_client_bit_for_bit(self, opener: Opener, spec: ChunkSpec, dtype: str) -> None:
        spec = spec._replace(dtype=dtype)
        async with aclosing(opener(spec)) as store:
            await store.put(key(1), sealed(spec, 1))
        async with aclosing(opener(spec)) as store:
            assert await holds(store, 1, sealed(spec, 1))

    @_LARGE
    async def test_a_put_repairs_a_bad_chunk_for_every_client(
        self, opener: Opener, store: Store, spec: ChunkSpec
    ) -> None:
        await store.put(key(1), memoryview(bytes(chunk.stored_size(spec))))
        await store.put(key(1), value := sealed(spec, 1))
        async with aclosing(opener(spec)) as other:
            assert await holds(other, 1, value)

    async def test_a_chunk_may_be_stored_again_and_again(self, store: Store, spec: ChunkSpec) -> None:
        for _ in range(20):
            await store.put(key(1), sealed(spec, 1))
        assert await holds(store, 1, sealed(spec, 1))

    @pytest.mark.parametrize("excess", [-1, 1])
    async def test_a_value_of_another_length_is_a_miss(self, store: Store, spec: ChunkSpec, excess: int) -> None:
        await store.put(key(1), value := sealed(spec, 1))
        assert await store.get(key(1), memoryview(bytearray(len(value) + excess))) is False
        assert await holds(store, 1, value)

    @pytest.mark.parametrize(
        "change", [{"model": "a@b/\n" * 99}, {"dtype": "float16"}, {"shape": (2, 3, 8, 16)}], ids=lambda c: min(c)
    )
    async def test_another_spec_has_keys_of_its_own(
        self, opener: Opener, store: Store, spec: ChunkSpec, change: dict[str, Any]
    ) -> None:
        await store.put(key(1), sealed(spec, 1))
        async with aclosing(opener(spec._replace(**change))) as other:
            assert await other.contains([key(1)]) == [False]
            assert await other.get(key(1), sealed(spec, 1)) is False

    async def test_a_long_lookup_keeps_its_order(self, store: Store, spec: ChunkSpec) -> None:
        stored, numbers = {0, 255, 256, 299}, range(300)
        for number in stored:
            await store.put(key(number), sealed(spec, number))
        assert await store.contains([key(number) for number in numbers]) == [number in stored for number in numbers]

    @pytest.mark.parametrize("shape", [(2, 3, 256, 64)], ids=str)
    async def test_overlapping_calls_keep_their_values_apart(self, store: Store, spec: ChunkSpec) -> None:
        async def round_trip(number: int) -> None:
            await store.put(key(number), value := sealed(spec, number))
            assert await store.contains([key(number), key(1000)]) == [True, False]
            assert await holds(store, number, value)

        await asyncio.gather(*map(round_trip, range(24)))

    @_LARGE
    async def test_a_cancelled_put_leaves_the_old_value_or_the_new(self, store: Store, spec: ChunkSpec) -> None:
        old, new = sealed(spec, 0, seed=1), sealed(spec, 0, seed=2)
        for turns in (0, 1, 2, 3, 5, 20, 200, 2000):
            await store.put(key(turns), old)
            buffer = bytearray(new)
            await cancel_after(turns, asyncio.create_task(store.put(key(turns), memoryview(buffer))))
            buffer[:] = bytes(len(buffer))
            assert await holds(store, turns, old, new)

    @_LARGE
    async def test_a_cancelled_get_lets_go_of_its_buffer(self, store: Store, spec: ChunkSpec) -> None:
        await store.put(key(1), value := sealed(spec, 1))
        for turns in (0, 1, 2, 3, 5, 20, 200, 2000):
            buffer = bytearray(len(value))
            await cancel_after(turns, asyncio.create_task(store.get(key(1), memoryview(buffer))))
            buffer[:] = bytes(len(buffer))
            assert await holds(store, 1, value)
            assert buffer.count(0) == len(buffer)

    async def test_calls_fail_after_close(self, store: Store, spec: ChunkSpec) -> None:
        await store.put(key(1), value := sealed(spec, 1))
        await store.aclose()
        for call in (store.contains([key(1)]), store.get(key(1), value), store.put(key(1), value)):
            with pytest.raises(StoreError, match="closed"):
                await call
