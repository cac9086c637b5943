"""How the transfer mode is picked, and what each mode can read of the others' objects."""

import asyncio
import os
from contextlib import aclosing, closing
from hashlib import sha256
from socket import AF_INET
from unittest.mock import Mock

import pytest

from asyncllm.connectors import chunk
from asyncllm.connectors.contract import holds, sealed
from asyncllm.connectors.formats.vllm import VllmFormat
from asyncllm.connectors.store import ProtocolError, StoreError
from asyncllm.connectors.stores.connection import TcpConnection
from asyncllm.connectors.stores.lmcache_zmq import cuda_ipc, engine_driven, rpc, shared_memory
from asyncllm.connectors.stores.lmcache_zmq.layout import Layout
from asyncllm.connectors.stores.lmcache_zmq.lmcache_driven import LmcacheDrivenTransport
from asyncllm.connectors.stores.lmcache_zmq.wire import (
    CacheKey,
    EngineContext,
    Op,
    PoolContext,
    PoolReply,
    PoolSlot,
    framing,
)
from asyncllm.mocks import lmcache_zmq as mock_protocol
from tests.connectors.stores.lmcache_zmq.support import NOTHING, client, elsewhere, open_segments, settles
from tests.connectors.support import MIB, SPEC, fetch, fresh_spec, key, tail_key, value
from tests.promises import stored

STAGED, INLINE = "lmcache_driven, through shared memory", "engine_driven, over TCP"
POOLED = "engine_driven, through the server's shared memory"
WORDS = {"lmcache_driven": STAGED, "auto": STAGED, "engine_driven": INLINE}
REMEDY = "--supported-transfer-mode auto"


def objects(spec):
    """A chunk, and a tail of each size. Only the tail of 4 tokens has a size that `connect` doesn't register."""
    tails = [tail_key(tokens, tokens, spec=spec) for tokens in (4, 16, 32, 64, 128)]
    return {key(1): sealed(spec, 1)} | {each: value(each.tokens, each.size) for each in tails}


async def assert_holds(store, values):
    assert await store.contains([*values, key(2)]) == [True] * len(values) + [False]
    found = await asyncio.gather(*(fetch(store, each, len(values[each])) for each in values))
    assert found == [bytes(each) for each in values.values()]


@pytest.mark.parametrize(("name", "words"), [("real_default", STAGED), ("real_zmq", STAGED), ("real_pool", POOLED)])
async def test_every_mode_keeps_chunks_and_tails(request, name, words):
    server, spec = request.getfixturevalue(name), fresh_spec()._replace(shape=(2, 3, 256, 100))
    async with client(server, spec) as store:
        assert await store.connect() == words
        await asyncio.gather(*(store.put(*each) for each in objects(spec).items()))
    async with client(server, spec) as store:
        await assert_holds(store, objects(spec))
    await settles(server, NOTHING)


@pytest.mark.parametrize("remote_writes", [False, True])
async def test_engines_near_and_far_share_a_server_in_auto_mode(real_zmq, monkeypatch, tmp_path, remote_writes):
    spec = fresh_spec()._replace(shape=(2, 3, 256, 100))
    async with client(real_zmq, spec) as near, client(real_zmq, spec) as far:
        assert await near.connect() == STAGED
        await near.contains([*objects(spec)])
        elsewhere(monkeypatch, tmp_path)
        assert await far.connect() == INLINE
        writer, reader = (far, near) if remote_writes else (near, far)
        for each in objects(spec).items():
            await writer.put(*each)
        await assert_holds(reader, objects(spec))
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("certain_hits")
async def test_released_chunks_hit_on_a_server_in_auto_mode(real_zmq, tmp_path, caplog):
    """They are stored with the messages that the release sent."""
    with closing(TcpConnection(AF_INET, 30)) as connection:
        await connection.connect(("127.0.0.1", real_zmq.port))
        await rpc.shake_hands(connection)
        for file in (stored.FOLDER / "bfloat16" / "disk").iterdir():
            (model, _, digest), data = file.stem.rpartition("-"), file.read_bytes()
            context = EngineContext(7, model, 1, 1, len(data) // 2, "bfloat16", True, 1, 1)
            await rpc.call(connection, [(Op.REGISTER, context)])
            address = CacheKey(model, sha256(bytes.fromhex(digest)).digest().ljust(4 * 64, b"\0"), 0, 64, digest, 0)
            await rpc.begin_store(connection, address, 7, framing("bfloat16", context.shape))
            await connection.send(data)
            await rpc.end_store(connection)
            await rpc.call(connection, [(Op.END_SESSION, digest)])
        await rpc.call(connection, [(Op.UNREGISTER, 7)])
    with caplog.at_level("INFO"):
        output = await stored.ask(stored.write_checkpoint(tmp_path), "bfloat16", real_zmq.url)
    assert output.num_cached_tokens == stored.STORED_TOKENS
    assert STAGED in caplog.text


async def test_overlapping_gets_keep_their_values_apart_on_a_server_with_several_workers(real_zmq):
    spec = fresh_spec()._replace(shape=(2, 4, 256, 256))
    values = [sealed(spec, number) for number in range(4)]
    async with client(real_zmq, spec) as store:
        for number, each in enumerate(values):
            await store.put(key(number), each)
        found = await asyncio.gather(*(fetch(store, key(turn % 4), len(values[0])) for turn in range(40)))
    assert [each == values[turn % 4].obj for turn, each in enumerate(found)] == [True] * 40


async def test_a_tail_takes_only_its_own_size_on_the_server(real_zmq):
    def used():
        return real_zmq.status["storage_manager"]["l1_manager"]["memory_used_bytes"]

    spec, before = fresh_spec()._replace(shape=(2, 16, 256, 256)), used()
    async with client(real_zmq, spec) as store:
        await store.put(tail := tail_key(1, 16, spec=spec), value(1, tail.size))
    assert tail.size <= used() - before < 1.1 * tail.size


async def test_a_lookup_of_mixed_sizes_takes_two_round_trips_and_its_get_one(mock_driven, monkeypatch):
    spec, calls, call = SPEC._replace(shape=(2, 3, 256, 8)), [], rpc.call

    async def record(connection, requests):
        calls.extend(operation for operation, *_ in requests[:1])
        return await call(connection, requests)

    async with client(mock_driven, spec, keep_seconds=60) as store:
        await store.connect()
        await store.put(key(1), sealed(spec, 1))
        monkeypatch.setattr(rpc, "call", record)
        await store.touch([key(1), *(tail_key(tokens, tokens, spec=spec) for tokens in (16, 32, 64, 128))])
        assert calls == [Op.LOOKUP, Op.WAIT_FOR_LOOKUP]
        assert await holds(store, 1, sealed(spec, 1))
        assert calls[2:] == [Op.RETRIEVE_BLOCK]
    assert mock_driven.held == NOTHING


async def test_a_session_that_has_stored_is_not_used_for_another_key(real_zmq, monkeypatch):
    async with client(real_zmq, spec := fresh_spec(), keep_seconds=60) as store:
        with monkeypatch.context() as unconfirmed:  # as on a server that is slow to publish
            unconfirmed.setattr(LmcacheDrivenTransport, "confirm_delays", ())
            with pytest.raises(StoreError, match="did not keep"):
                await store.put(key(1), sealed(spec, 1))
        await store.put(key(2), sealed(spec, 2))
        assert await holds(store, 2, sealed(spec, 2))


async def test_a_session_that_is_kept_never_gives_an_older_value(real_zmq):
    async with client(real_zmq, spec := fresh_spec(), keep_seconds=60) as store:
        for seed in range(3):
            for number in (1, 2):
                await store.contains([key(number)])
                await store.put(key(number), sealed(spec, number, seed))
                assert await holds(store, number, sealed(spec, number, seed))
        await store.contains([key(1)])
        assert await holds(store, 1, sealed(spec, 1, 2))


async def test_a_put_skips_its_lookup_after_a_miss_but_not_after_a_get(mock_driven):
    async with client(mock_driven, keep_seconds=60) as store, client(mock_driven) as other:
        await store.contains([key(1), key(2)])
        await store.put(key(1), sealed(SPEC, 1))
        assert len(mock_driven.seen("exist")) == 3
        await other.put(key(2), damaged := sealed(SPEC, 3))
        assert await holds(store, 2, damaged)
        await store.put(key(2), sealed(SPEC, 2))
        assert await holds(store, 2, sealed(SPEC, 2))


def test_a_touched_object_outlives_newer_ones_in_a_full_server(real_default):
    spec = fresh_spec()._replace(shape=(2, 16, 256, 512))  # 8 MiB, so that 26 fill the server
    hot, cold = tail_key(1, 64, spec=spec), tail_key(2, 64, spec=spec)

    async def main():
        async with client(real_default, spec) as store:
            for seed in (3, 2, 1):  # The current version must be refreshed too, and not only the first.
                await store.put(hot, value(seed, hot.size))
            await store.put(cold, value(2, cold.size))
            filler = memoryview(bytes(chunk.stored_size(spec)))
            for number in range(10, 60):
                while True:
                    assert await store.touch([hot]) == [True]
                    try:
                        await store.put(key(number), filler)
                        break
                    except StoreError as error:  # It evicts only once a second.
                        if "may be full" not in str(error):
                            raise
            assert await fetch(store, cold, cold.size) is None
            assert await fetch(store, hot, hot.size) == value(1, hot.size)

    asyncio.run(main())


@pytest.mark.parametrize("first", WORDS)
@pytest.mark.parametrize("second", WORDS)
async def test_the_mode_is_picked_again_after_a_restart(mock_zmq, first, second):
    mock_zmq.transfer_mode = first
    async with client(mock_zmq) as store:
        assert await store.connect() == WORDS[first]
        await store.put(key(1), sealed(SPEC, 1))
        mock_zmq.stop()
        mock_zmq.transfer_mode = second
        mock_zmq.start()
        await store.put(key(2), sealed(SPEC, 2))
        assert await holds(store, 2, sealed(SPEC, 2))
        assert bool(open_segments()) == (WORDS[second] == STAGED)
    assert mock_zmq.held == NOTHING


@pytest.mark.parametrize(
    ("name", "cause"),
    [("real_default", "lmcache_driven mode.*another host"), ("real_pool", "--shm-name pool")],
)
async def test_a_server_that_cannot_be_used_from_afar_says_what_to_run(request, monkeypatch, tmp_path, name, cause):
    server = request.getfixturevalue(name)
    elsewhere(monkeypatch, tmp_path)
    async with client(server) as store:
        buffer = sealed(SPEC, 1)
        for call in (store.connect(), store.contains([key(1)]), store.get(key(1), buffer), store.put(key(1), buffer)):
            with pytest.raises(StoreError, match=f"{cause}.*{REMEDY}"):
                await call
        assert not list(tmp_path.iterdir())
        await settles(server, NOTHING)


async def test_a_server_that_takes_our_memory_but_cannot_copy_is_not_trusted(mock_driven, monkeypatch):
    """So does a real one on a GPU."""
    copy = mock_protocol._copy_block

    async def raise_if_registered(peer, state, operation, arguments):
        if await copy(peer, state, operation, arguments):
            raise ValueError
        return False

    monkeypatch.setattr(mock_protocol, "_copy_block", raise_if_registered)
    async with client(mock_driven) as store:
        with pytest.raises(StoreError, match=f"only it has a GPU.*{REMEDY}"):
            await store.connect()
        mock_driven.transfer_mode = "auto"
        assert await store.connect() == INLINE


async def test_shared_memory_stands_in_for_cuda_ipc_that_fails(mock_driven, monkeypatch):
    monkeypatch.setattr(cuda_ipc, "engine_has_gpu", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", Mock(side_effect=RuntimeError("CUDA error")))
    async with client(mock_driven) as store:
        assert await store.connect() == STAGED


async def test_sharing_with_vllm_takes_only_a_mode_that_checks_the_layout(real_default, real_pool):
    shared = VllmFormat(SPEC._replace(shape=(2, 3, 256, 8)), "org/model", "sha256")
    async with aclosing(shared.source(real_default.url).open()) as store:
        with pytest.raises(StoreError, match=f"can't check the dtype or layout.*{REMEDY}"):
            await store.connect()
    async with aclosing(shared.source(real_pool.url).open()) as store:
        chunk_key = shared.keys([5] * 256, None).of(range(256))
        await store.put(chunk_key, sent := value(1, chunk_key.size))
        assert (await fetch(store, chunk_key, chunk_key.size))[: -chunk.TRAILER_SIZE] == sent[: -chunk.TRAILER_SIZE]


async def test_another_servers_pool_of_the_same_name_is_not_read(real_pool, monkeypatch, tmp_path):
    elsewhere(monkeypatch, tmp_path)
    (tmp_path / real_pool.pool.name).touch()
    os.truncate(tmp_path / real_pool.pool.name, real_pool.pool.stat().st_size)
    async with client(real_pool) as store:
        with pytest.raises(StoreError, match="another server's"):
            await store.connect()


@pytest.mark.parametrize(
    "name", ["private", "lmcache_l1_pool_dir/../private", "lmcache_l1_pool_link", "lmcache_l1_pool_pipe"]
)
def test_only_a_plain_file_with_a_pools_name_is_opened(monkeypatch, tmp_path, name):
    elsewhere(monkeypatch, tmp_path)
    (tmp_path / "private").write_text("text")
    (tmp_path / "lmcache_l1_pool_dir").mkdir()
    (tmp_path / "lmcache_l1_pool_link").symlink_to("private")
    os.mkfifo(tmp_path / "lmcache_l1_pool_pipe")
    with pytest.raises(OSError, match=r"not a|symbolic"):
        shared_memory.ServerPool(name)


@pytest.mark.parametrize("places", [[(-1, 16)], [(MIB - 15, 16)], [(0, 15)], [(0, 1 << 60)], [], [(0, 16)] * 2])
def test_a_place_outside_the_pool_is_an_error(places):
    layout = Layout("model", "float16", (1, 1, 8))

    def offset(places):
        slots = tuple(PoolSlot(*place, layout.shape, layout.dtype) for place in places)
        return engine_driven._offset_in_pool(PoolReply(True, PoolContext(slots)), layout, MIB)

    assert offset([(MIB - 16, 16)]) == MIB - 16
    with pytest.raises(ProtocolError):
        offset(places)
