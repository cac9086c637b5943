"""Our staging memory: who may use which part, and that none of it outlives us."""

import asyncio
import errno
import json
import os
import stat
import subprocess
import sys
from contextlib import aclosing
from types import SimpleNamespace

import pytest
from msgspec.msgpack import encode

from asyncllm.connectors import chunk
from asyncllm.connectors.contract import cancel_after, holds, sealed
from asyncllm.connectors.registry import open_store, parse_url
from asyncllm.connectors.store import StoreError
from asyncllm.connectors.stores.lmcache_zmq import registration, shared_memory
from asyncllm.connectors.stores.lmcache_zmq.cuda_ipc import CudaStaging
from asyncllm.connectors.stores.lmcache_zmq.layout import row_layout
from asyncllm.connectors.stores.lmcache_zmq.lmcache_driven import LmcacheDrivenTransport
from asyncllm.connectors.stores.lmcache_zmq.shared_memory import FOLDER, StagingSegment
from asyncllm.connectors.stores.lmcache_zmq.staging import Slots
from asyncllm.connectors.stores.lmcache_zmq.transport import SpoiledError
from tests.connectors.stores.lmcache_zmq.support import NOTHING, client, elsewhere, open_segments, settles
from tests.connectors.support import SPEC, fetch, fresh_spec, key, tail_key, turns, value
from tests.lmcache_server import VENV

WIDE = SPEC._replace(shape=(2, 3, 256, 64))


async def test_slots_of_different_sizes_never_overlap_and_a_lost_one_is_not_reused():
    slots = Slots(range(100, 180))

    async def take(size):
        async with slots.take(size) as slot:
            return slot

    async with slots.take(25) as tail, slots.take(40) as whole:
        assert (tail, whole, await take(10)) == (range(100, 125), range(140, 180), range(130, 140))
        waiter = asyncio.create_task(take(40))
        await turns(3)
        assert not waiter.done()
    assert await waiter == range(100, 140)
    with pytest.raises(TimeoutError):
        async with slots.take(25) as lost, slots.lend_to_server(lost):
            raise TimeoutError
    with pytest.raises(SpoiledError):
        await take(25)
    assert slots.close() == [lost]


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
async def test_a_late_get_does_not_reach_the_next_one(mock_driven, ending):
    async with client(mock_driven, WIDE, timeout=0.3 if ending == "timeout" else 30) as store:
        await store.put(key(1), sealed(WIDE, 1))
        await store.put(tail := tail_key(2, 128, spec=WIDE), value(2, tail.size))
        late = mock_driven.inject("stall", on="get", nth=1)
        first = asyncio.create_task(holds(store, 1, sealed(WIDE, 1)))
        await mock_driven.until(lambda: late.hits)
        if ending == "cancel":
            await cancel_after(0, first)
        else:
            with pytest.raises(StoreError, match="stalled"):
                await first
        halfway = mock_driven.inject("stall", on="get", nth=1, at=0.5)
        second = asyncio.create_task(fetch(store, tail, tail.size))
        await mock_driven.until(lambda: halfway.hits)
        late.clear()
        await store.contains([key(3)])  # By the time that the mock has answered this, it has made the late copy.
        halfway.clear()
        assert await second == value(2, tail.size)


async def test_a_late_put_still_stores_its_own_value(mock_driven):
    async with client(mock_driven, WIDE, timeout=0.3) as store:
        late = mock_driven.inject("stall", on="put", nth=1)
        with pytest.raises(StoreError, match="stalled"):
            await store.put(key(1), sealed(WIDE, 1))
        await store.put(key(2), sealed(WIDE, 2))
        late.clear()
        await mock_driven.until(lambda: len(mock_driven.chunks) == 2)
    assert list(mock_driven.chunks.values()) == [sealed(WIDE, 2), sealed(WIDE, 1)]


@pytest.mark.parametrize(
    ("then", "is_freed"), [("renewal", True), ("close", True), ("no answer", False), ("no room", False)]
)
async def test_the_pages_of_an_unanswered_copy_are_freed_once_that_is_safe(mock_driven, monkeypatch, then, is_freed):
    async with client(mock_driven, WIDE, timeout=0.3) as store:
        await store.connect()
        (name,) = open_segments()
        with (FOLDER / name).open() as segment:
            late = mock_driven.inject("stall", on="put", nth=1)
            with pytest.raises(StoreError, match="stalled"):
                await store.put(key(1), sealed(WIDE, 1))
            if then == "no answer":
                mock_driven.stop()
            else:
                await store.connect()
            assert os.fstat(segment.fileno()).st_blocks
            if then == "no room":
                monkeypatch.setattr(os, "fstatvfs", lambda _: SimpleNamespace(f_bavail=1000, f_frsize=1))
            if then == "renewal":
                monkeypatch.setattr(registration, "LATE_COPY_SECONDS", 0)
                await store.connect()
            else:
                await store.aclose()
            assert (os.fstat(segment.fileno()).st_blocks == 0) == is_freed
            late.clear()


async def test_a_server_that_dies_in_mid_copy_costs_that_call_and_leaves_no_segment(mock_driven):
    async with client(mock_driven, WIDE) as store:
        await store.put(key(1), sealed(WIDE, 1))
        (old,) = open_segments()
        stall = mock_driven.inject("stall", on="get", nth=1, at=0.5)
        get = asyncio.create_task(holds(store, 1, sealed(WIDE, 1)))
        await mock_driven.until(lambda: stall.hits)
        mock_driven.stop()
        with pytest.raises(StoreError):
            await get
        mock_driven.start()
        await store.put(key(1), sealed(WIDE, 1))
        assert await holds(store, 1, sealed(WIDE, 1))
        (new,) = open_segments().keys() - {old}
        assert not (FOLDER / old).exists()
        mock_driven.stop()
    assert not (FOLDER / new).exists()


async def test_a_close_frees_the_memory_although_the_server_keeps_it_mapped(real_default):
    async with aclosing(open_store(real_default.url, fresh_spec()._replace(shape=WIDE.shape))) as store:
        await store.connect()
        (name,) = open_segments()
        on_server = open_segments(real_default.process.pid)[name]
        assert stat.S_IMODE(on_server.stat().st_mode) == 0o600
        assert on_server.stat().st_blocks * 512 >= 2 * chunk.stored_size(WIDE)
    assert not (FOLDER / name).exists()
    assert on_server.stat().st_blocks == 0
    await settles(real_default, NOTHING)


def test_the_next_client_frees_what_a_killed_one_left_and_nothing_else(mock_driven, monkeypatch, tmp_path):
    code = f"""
import asyncio, pathlib
from asyncllm.connectors.stores.lmcache_zmq import registration, shared_memory
shared_memory.FOLDER = pathlib.Path({str(tmp_path)!r})
asyncio.run((segment := shared_memory.StagingSegment(100_000)).reserve())
print(flush=True)
input()
"""

    async def start():
        async with client(mock_driven) as store:
            await store.connect()

    elsewhere(monkeypatch, tmp_path)
    (foreign := tmp_path / "asyncllm-staging-notes").write_text("text")
    (link := tmp_path / f"asyncllm-staging-{'0' * 32}").symlink_to(foreign)
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        (segment,) = set(tmp_path.iterdir()) - {foreign, link}
        asyncio.run(start())
        assert segment.stat().st_blocks
        child.kill()
    (tmp_path / f"asyncllm-staging-{'1' * 32}").touch()  # as after a kill just as it was made
    with segment.open() as still_mapped:
        asyncio.run(start())
        assert os.fstat(still_mapped.fileno()).st_blocks == 0
    assert set(tmp_path.iterdir()) == {foreign, link}
    assert foreign.read_text() == "text"


async def test_a_small_dev_shm_gives_one_slot(mock_driven, monkeypatch):
    size = chunk.stored_size(WIDE)
    monkeypatch.setattr(os, "fstatvfs", lambda _: SimpleNamespace(f_bavail=size + 1000, f_frsize=1))
    async with client(mock_driven, WIDE) as store:
        await store.put(key(1), sealed(WIDE, 1))
        assert all(await asyncio.gather(*(holds(store, 1, sealed(WIDE, 1)) for _ in range(4))))
        (segment,) = open_segments().values()
        assert segment.stat().st_blocks * 512 < 1.1 * size


async def test_a_full_dev_shm_is_named_or_done_without(mock_driven, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(StagingSegment, "write", full)
    async with client(mock_driven, WIDE) as store:
        with pytest.raises(StoreError, match=r"/dev/shm has no room for 0.4 MiB.*--shm-size"):
            await store.connect()
        assert mock_driven.held == NOTHING
        mock_driven.transfer_mode = "auto"
        assert await store.connect() == "engine_driven, over TCP"


@pytest.mark.parametrize("restarts", [False, True])
def test_an_opener_carries_what_was_set_up_to_the_next_loop_until_it_is_closed(mock_driven, restarts):
    async def use(call):
        async with aclosing(opener(WIDE)) as store:
            await call(store)

    async def close_on_a_loop():
        opener.close()

    opener = parse_url(mock_driven.url)
    asyncio.run(use(lambda store: store.put(key(1), sealed(WIDE, 1))))
    assert mock_driven.held == NOTHING, "nobody closes an opener whose stores never connect"
    asyncio.run(use(lambda store: store.connect()))
    (name,) = open_segments()
    if restarts:
        mock_driven.stop()
        mock_driven.start()
    asyncio.run(use(lambda store: store.put(key(2), sealed(WIDE, 2))))
    assert list(open_segments()) == [name]
    asyncio.run(close_on_a_loop())
    assert not (FOLDER / name).exists()
    assert mock_driven.held == NOTHING


def test_a_forked_child_leaves_its_parents_segment_alone(monkeypatch, tmp_path):
    elsewhere(monkeypatch, tmp_path)
    segment = StagingSegment(1000)
    with monkeypatch.context() as forked:
        forked.setattr(shared_memory.os, "getpid", lambda: 0)
        segment.close(())
    assert len(list(tmp_path.iterdir())) == 1
    with pytest.raises(OSError, match="closed"):
        segment.read(0, memoryview(bytearray(1)))


@pytest.mark.usefixtures("real_default")
def test_lmcache_decodes_our_cuda_descriptor_to_the_blocks_that_we_use():
    area = object.__new__(CudaStaging)  # as it would be on a GPU
    area.span, area.device, area._handle, area._offset = range(1792, 1792 + 2 * 1560), "uuid", bytes(range(64)), 512
    code = """
import json, sys
from lmcache.v1.multiprocess.custom_types import KVCache, get_customized_decoder
(blocks,) = get_customized_decoder(KVCache).decode(sys.stdin.buffer.read())
print(json.dumps([blocks.device_type, blocks._ipc_handle_reserved.hex(), blocks._alloc_offset, blocks.shape]))
"""
    message = encode([LmcacheDrivenTransport(256, area)._blocks(row_layout(SPEC, 408))])
    settings = {"PYTHONPATH": str(VENV / "0.5.7.post1"), "LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"}
    output = subprocess.check_output([VENV / "bin/python", "-P", "-c", code], input=message, env=os.environ | settings)
    assert json.loads(output.splitlines()[-1]) == ["cuda", area._handle.hex(), 512 + 1792 - 408, [8, 1, 102]]
