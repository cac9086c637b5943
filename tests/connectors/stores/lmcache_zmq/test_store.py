"""The lmcache:// client: what it leaves on the server, and what it does when the server misbehaves."""

import asyncio
import socket
import tracemalloc
from contextlib import closing

import pytest
from msgspec.msgpack import encode

from asyncllm.connectors import chunk
from asyncllm.connectors.contract import cancel_after, holds, sealed
from asyncllm.connectors.store import ProtocolError, StoreError
from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.lmcache_zmq import rpc, zmtp
from asyncllm.connectors.stores.lmcache_zmq.session import MAX_VERSIONS
from asyncllm.connectors.stores.lmcache_zmq.wire import Op, framing
from tests.connectors.stores.lmcache_zmq.support import IDLE, NOTHING, client, elsewhere, settles
from tests.connectors.support import MIB, SPEC, fresh_spec, key
from tests.lmcache_server import real_zmq_server

LARGE = (2, 16, 256, 1024)  # more than the sockets can buffer


@pytest.fixture(params=["mock_zmq", "mock_driven"])
def mock(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["mock_zmq", "real_zmq"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def store(mock):
    async with client(mock) as store:
        await store.put(key(1), sealed(SPEC, 1))
        await settles(mock, IDLE)
        yield store


def call(store, command, spec=SPEC):
    if command == "put":
        return store.put(key(2), sealed(spec, 2))
    return store.contains([key(1)]) if command == "exist" else holds(store, 1, sealed(spec, 1))


async def test_calls_leave_only_the_registration_and_a_close_leaves_nothing(server):
    async with client(server, spec := fresh_spec()) as store:
        for seed in range(3):
            await store.put(key(1), sealed(spec, 1, seed))
        assert await store.contains([key(1), key(2), key(1)]) == [True, False, True]
        assert await holds(store, 1, sealed(spec, 1, seed=2))
        assert not await holds(store, 2, sealed(spec, 2))
        await settles(server, IDLE)
    await settles(server, NOTHING)


async def test_calls_cancelled_at_any_point_leave_nothing(server):
    spec = fresh_spec()._replace(shape=(2, 3, 256, 768))
    value, into = sealed(spec, 1), sealed(spec, 2)
    async with client(server, spec) as store:
        await store.put(key(1), value)
        for turns in (2**power for power in range(12)):
            for each in (store.contains([key(1)]), store.get(key(1), into), store.put(key(turns), value)):
                await cancel_after(turns, asyncio.create_task(each))
        await settles(server, IDLE)
        get = asyncio.create_task(store.get(key(1), into))
        await cancel_after(5, get)
    await settles(server, NOTHING)


@pytest.mark.parametrize(("command", "at"), [("exist", 0), ("get", 0), ("get", 0.5), ("put", 0.1)])
async def test_a_cancelled_call_returns_at_once_and_lets_go_of_its_buffer(mock, command, at):
    spec = SPEC._replace(shape=LARGE)
    async with client(mock, spec) as store:
        await store.put(key(1), buffer := sealed(spec, 1))
        stall = mock.inject("stall", on=command, at=at, nth=1)
        task = asyncio.create_task(store.put(key(2), buffer) if command == "put" else store.get(key(1), buffer))
        await mock.until(lambda: stall.hits)
        await cancel_after(100, task)
        buffer[:] = bytes(len(buffer))
        stall.clear()
        await settles(mock, IDLE)
        assert await store.contains([key(1)]) == [True]
        assert all(value == sealed(spec, 1) for value in mock.chunks.values())
        assert buffer.obj.count(0) == len(buffer)


async def test_a_broken_get_frees_no_lock_of_another_reader(mock, store):
    stall = mock.inject("stall", on="exist", nth=1)
    other = asyncio.create_task(call(store, "get"))
    await mock.until(lambda: stall.hits)
    mock.inject("cut", on="get", nth=1)
    with pytest.raises(StoreError):
        await call(store, "get")
    await mock.until(lambda: mock.held["sessions"] == 1)
    stall.clear()
    assert await other


@pytest.mark.parametrize("command", ["exist", "get", "put"])
@pytest.mark.parametrize("kind", ["stall", "cut", "refuse"])
async def test_a_broken_call_is_an_error_and_its_session_is_ended(mock, store, kind, command):
    async with client(mock, timeout=0.3 if kind == "stall" else 30) as other:
        fault = mock.inject(kind, on=command)
        with pytest.raises(StoreError, match=f"127.0.0.1:{mock.port}"):
            await call(other, command)
        fault.clear()
    await settles(mock, IDLE)
    assert await call(store, "get")


async def test_sessions_are_ended_once_the_server_can_be_reached_again(mock, store):
    faults = [mock.inject("cut", on="exist"), mock.inject("refuse", on="connect")]
    with pytest.raises(StoreError):
        await call(store, "exist")
    await mock.until(lambda: faults[1].hits)
    assert mock.held["locks"] == 1
    for fault in faults:
        fault.clear()
    assert await call(store, "get")
    await settles(mock, IDLE)


async def test_a_garbled_reply_is_an_error(mock, store):
    mock.inject("corrupt", on="exist", nth=1)
    with pytest.raises(StoreError, match="not made"):
        await call(store, "exist")


async def test_a_put_that_the_server_drops_is_an_error(mock, store):
    mock.inject("evict", on="put")
    with pytest.raises(StoreError, match="did not keep"):
        await call(store, "put")


async def test_a_chunk_evicted_after_its_lookup_is_a_miss(mock, store):
    mock.inject("evict", on="get")
    assert not await call(store, "get")
    await settles(mock, IDLE)


async def test_a_put_wins_over_versions_that_eviction_had_hidden(mock, store):
    await store.put(key(1), sealed(SPEC, 1, seed=1))
    mock.evict(next(iter(mock.chunks)))
    await store.put(key(1), sealed(SPEC, 1, seed=2))
    assert await holds(store, 1, sealed(SPEC, 1, seed=2))


async def test_versions_are_bounded(server):
    async with client(server, spec := fresh_spec()) as store:
        for seed in range(MAX_VERSIONS):
            await store.put(key(1), sealed(spec, 1, seed))
        with pytest.raises(StoreError, match="until it is evicted"):
            await store.put(key(1), sealed(spec, 1, seed=-1))
        assert await holds(store, 1, sealed(spec, 1, MAX_VERSIONS - 1))


@pytest.mark.parametrize("change", [{"dtype": "float16"}, {"shape": (2, 3, 16, 9)}])
async def test_a_chunk_of_another_dtype_or_shape_is_a_miss_and_is_repaired(real_zmq, monkeypatch, tmp_path, change):
    monkeypatch.setattr(chunk, "identity", lambda spec: spec.model.encode())
    elsewhere(monkeypatch, tmp_path)
    spec = fresh_spec()
    async with client(real_zmq, foreign := spec._replace(**change)) as store:
        await store.put(key(1), sealed(foreign, 1))
    async with client(real_zmq, spec) as store:
        assert await store.contains([key(1)]) == [True]
        assert not await store.get(key(1), sealed(spec, 1))
        await store.put(key(1), sealed(spec, 1))
        assert await call(store, "get", spec)


def test_a_restart_loses_no_call(server):
    async def main():
        async with client(server, spec := fresh_spec()) as store:
            await asyncio.gather(*(store.put(key(1), sealed(spec, 1)) for _ in range(3)), call(store, "exist"))
            server.stop()
            server.start()
            assert await call(store, "exist") == [False]
            await store.put(key(1), sealed(spec, 1))
            assert await call(store, "get", spec)
        await settles(server, NOTHING)

    asyncio.run(main())


async def test_an_idle_client_renews_a_registration_that_the_server_dropped(mock):
    async with client(mock, renew_seconds=0.05) as store:
        await store.put(key(1), sealed(SPEC, 1))
        mock._state.registrations.clear()
        await mock.until(lambda: mock.held == IDLE, timeout=10)
        assert await call(store, "get")


async def test_closing_on_a_stalled_server_fails_the_calls_and_ends(mock):
    async with client(mock, close_seconds=0.05) as store:
        await store.put(key(1), sealed(SPEC, 1))
        stall = mock.inject("stall", on="get")
        gets = asyncio.gather(*(call(store, "get") for _ in range(6)), return_exceptions=True)
        await mock.until(lambda: stall.hits == (4 if mock.transfer_mode == "engine_driven" else 1))
        await asyncio.wait_for(store.aclose(), 10)
    assert all(isinstance(error, StoreError) and "closed" in str(error) for error in await gets)


@pytest.mark.parametrize("is_remote", [False, True])
async def test_values_are_not_copied(real_zmq, monkeypatch, tmp_path, is_remote):
    if is_remote:
        elsewhere(monkeypatch, tmp_path)
    spec = fresh_spec()._replace(shape=LARGE)
    sent, received = sealed(spec, 1), sealed(spec, 2)
    async with client(real_zmq, spec) as store:
        await store.connect()
        tracemalloc.start()
        await store.put(key(1), sent)
        await store.get(key(1), received)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert received.obj == sent.obj
    assert peak < MIB // 4


@pytest.mark.parametrize("frames", [[], [encode(0), encode(Op.RETRIEVE)]])
async def test_a_huge_announced_length_is_neither_allocated_nor_awaited(frames):
    with socket.create_server(("127.0.0.1", 0)) as listener, closing(TcpConnection(socket.AF_INET, 5)) as connection:
        await connection.connect(listener.getsockname())
        with listener.accept()[0] as peer:
            peer.sendall(zmtp.message(frames, more=True) + zmtp.header(1 << 60, more=False))
            with pytest.raises(ProtocolError, match=f"announced.* {1 << 60} bytes"):
                await rpc.await_tensor(connection, [framing("float16", (1, 1, 8))])


async def test_the_other_protocols_server_is_named(real_tcp):
    async with client(real_tcp, timeout=0.2) as store:
        with pytest.raises(StoreError, match="use lm://"):
            await call(store, "exist")


def test_an_old_server_gets_a_message_that_says_what_to_run():
    async def main():
        async with client(server) as store:
            with pytest.raises(StoreError, match=r"pickles.*0.5.7.post1.*--supported-transfer-mode auto"):
                await call(store, "get")

    with real_zmq_server(release="0.5.6") as server:
        asyncio.run(main())
        assert server.held == NOTHING
