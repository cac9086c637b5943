"""A folder's labels: through crashes, beside an engine that knows none, and with a ttl."""

import asyncio
import os
import re
import time
from contextlib import aclosing

import pytest

from asyncllm.connectors import chunk
from asyncllm.connectors.catalog import Selection
from asyncllm.connectors.registry import open_catalog
from asyncllm.connectors.stores.disk import store as disk_store
from asyncllm.connectors.stores.disk.labels import FolderLabels
from asyncllm.connectors.stores.disk.names import CAP, LEDGER, PARTIAL, chunk_name, label_name
from tests.connectors.labelled import ALICE, BOB, client, labels, owned, put_all
from tests.connectors.support import SPEC, fetch, key

RELEASED_NAME = re.compile(r"asyncllm-[0-9a-f]{32}-[0-9a-f]+\.chunk")  # what an engine without tails counts and evicts


class Killed(Exception):
    """Not an OSError, so nothing cleans up after it."""


def name(number):
    return chunk_name(chunk.identity(SPEC), key(number))


def numbers(folder, suffix):
    return sorted(int(path.stem.rpartition("-")[2], 16) for path in folder.glob(f"asyncllm-*{suffix}"))


async def test_a_touch_saves_an_object_from_eviction_and_labels_go_with_their_objects(tmp_path):
    async with client(f"{tmp_path.as_uri()}?max_size=4000") as store:
        await put_all(store, [owned(number, ALICE) for number in range(4)])
        await store.touch([owned(1, ALICE), owned(0, ALICE)])
        await store.contains([owned(2, ALICE)])
        await put_all(store, [owned(number, ALICE) for number in range(4, 7)])
        assert await store.used_bytes() == 4000
    assert numbers(tmp_path, ".chunk") == numbers(tmp_path, ".label") == [0, 4, 5, 6]
    assert sum(path.stat().st_size for path in tmp_path.iterdir() if RELEASED_NAME.fullmatch(path.name)) == 4000


@pytest.mark.parametrize("dies", ["before", "after"])
async def test_a_writer_that_dies_at_its_label_leaves_nothing_that_an_erasure_misses(tmp_path, monkeypatch, dies):
    def die(*arguments):
        if dies == "after":
            write(*arguments)
        raise Killed

    write = FolderLabels.write
    async with client(tmp_path.as_uri()) as store:
        await put_all(store, [owned(0, BOB)])
        monkeypatch.setattr(FolderLabels, "write", die)
        with pytest.raises(Killed):
            await put_all(store, [owned(1, ALICE)])
        assert (tmp_path / PARTIAL).exists()
        await store.erase({ALICE.tenant})
        assert await store.used_bytes() == 1000
    assert {path.name for path in tmp_path.iterdir()} == {CAP, LEDGER, name(0), label_name(name(0))}


async def test_labels_whose_objects_another_engine_evicted_are_cleared_away(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_store, "SWEEP_AFTER_LABELS", 3)
    async with client(tmp_path.as_uri()) as store:
        await put_all(store, [owned(number, ALICE) for number in range(3)])
        (tmp_path / name(0)).unlink()
        await store.used_bytes()
        await store._sweep
        assert numbers(tmp_path, ".label") == [1, 2]
    (tmp_path / name(1)).unlink()
    async with client(tmp_path.as_uri()) as store:
        await put_all(store, [owned(3, ALICE)])
    assert numbers(tmp_path, ".label") == [2, 3]


async def test_an_object_expires_by_its_writer_s_ttl_and_an_idle_store_deletes_it(tmp_path, monkeypatch):
    url, clock, keys = tmp_path.as_uri(), time.time, [owned(0, ALICE), key(1), owned(2, BOB), owned(3, BOB)]
    async with client(f"{url}?ttl=100") as short, client(f"{url}?ttl=1000") as long, client(url) as endless:
        for store, each in zip([short, short, long, endless], keys, strict=True):
            await put_all(store, [each])
        monkeypatch.setattr(time, "time", lambda: clock() + 60)
        assert await short.touch(keys) == [True] * 4
        monkeypatch.setattr(time, "time", lambda: clock() + 120)
        for store in (short, endless):
            assert await store.contains(keys) == await store.touch(keys) == [False, False, True, True]
            assert [await fetch(store, each) is not None for each in keys] == [False, False, True, True]
        await put_all(endless, [key(1)])
        await endless.used_bytes()
        await endless._sweep
        assert numbers(tmp_path, ".chunk") == numbers(tmp_path, ".label") == [1, 2, 3]
        assert await endless.used_bytes() == 3000


async def test_deleting_everything_spares_what_is_not_ours(tmp_path):
    (folder := tmp_path / "kv").mkdir()
    (folder / name(1)).mkdir()
    alike = [name(2) + ".bak", "copy of " + name(2), name(2) + "\n", name(2).replace("02.", "."), "a.label"]
    files = [tmp_path / "mine", folder / name(1) / name(3), *(folder / each for each in alike)]
    for path in files:
        path.write_text("mine")
    links = [folder / name(4), folder / label_name(name(5)), folder / label_name(name(6))]
    async with client(folder.as_uri()) as store:
        await put_all(store, [owned(6, ALICE), owned(7, ALICE)])
    for number in (6, 7):
        (folder / label_name(name(number))).unlink()
    for link in links:
        link.symlink_to(files[0])
    os.mkfifo(pipe := folder / label_name(name(7)))
    assert await labels(folder.as_uri()) == [None, None]
    async with aclosing(open_catalog(folder.as_uri())) as catalog:
        assert len([entry async for entry in catalog.delete(Selection().matches)]) == 2
    assert all(path.read_text() == "mine" for path in (*files, *links))
    assert pipe.exists()


async def test_erasing_beside_a_writer_keeps_the_ledger_right(tmp_path):
    async with client(tmp_path.as_uri()) as writer, client(tmp_path.as_uri()) as eraser:
        keys = [owned(number, (ALICE, BOB)[number % 2]) for number in range(200)]
        writing = asyncio.create_task(put_all(writer, keys))
        while not writing.done():
            await eraser.erase({ALICE.tenant})
        await writing
        await eraser.erase({ALICE.tenant})
        assert await writer.used_bytes() == 100_000
    assert numbers(tmp_path, ".chunk") == numbers(tmp_path, ".label") == list(range(1, 200, 2))


async def test_only_a_write_creates_the_folder(tmp_path):
    async with client(f"{(tmp_path / 'kv').as_uri()}?max_size=2GiB&ttl=60") as store:
        assert await store.connect() == "a new folder, capped at 2 GiB, ttl 60 s"
        assert (await store.used_bytes(), await store.touch([owned(1, ALICE)])) == (0, [False])
        assert await store.erase({ALICE.tenant}) == 0
        assert not list(tmp_path.iterdir())
        await put_all(store, [owned(1, ALICE, 2048)])
    async with client((tmp_path / "kv").as_uri()) as store:
        assert await store.connect() == "a folder, 2 KiB of 2 GiB used"


@pytest.mark.parametrize("damage", [b"", bytes(130), b'{"tenant": "a'])
async def test_a_use_repairs_a_damaged_label(tmp_path, monkeypatch, damage):
    url, clock, keys = tmp_path.as_uri(), time.time, [owned(number, ALICE) for number in range(3)]
    async with client(url) as endless, client(f"{url}?ttl=100") as store:
        await put_all(endless, keys)
        for path in tmp_path.glob("*.label"):
            path.write_bytes(damage)
        assert await store.erase({ALICE.tenant}) == 3
        await store.touch(keys[:1])
        await fetch(store, keys[1])
        assert await labels(url) == [ALICE, ALICE, None]
        monkeypatch.setattr(time, "time", lambda: clock() + 120)
        assert await store.contains(keys) == [False, False, True]
        assert await store.erase({ALICE.tenant}) == 1


async def test_a_use_names_the_owner_of_an_object_that_had_only_a_ttl(tmp_path, monkeypatch):
    url, clock = tmp_path.as_uri(), time.time
    async with client(url) as endless, client(f"{url}?ttl=100") as store:
        await put_all(store, [key(0)])
        await endless.touch([owned(0, ALICE)])
        assert await labels(url) == [ALICE]
        monkeypatch.setattr(time, "time", lambda: clock() + 120)
        assert await store.contains([key(0)]) == [False]
