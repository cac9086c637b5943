import asyncio
import errno
import fcntl
import os
import signal
import subprocess
import sys
import threading
from contextlib import aclosing, contextmanager

import pytest

from asyncllm.connectors.store import StoreError
from asyncllm.connectors.stores.disk.names import CAP, LEDGER, PARTIAL, chunk_name
from asyncllm.connectors.stores.disk.reader import FolderReader
from asyncllm.connectors.stores.disk.store import DiskStore
from asyncllm.connectors.stores.disk.writer import FolderWriter
from tests.connectors.support import SPEC, fetch, key, turns, value

CHILD = """
import asyncio, os, resource, signal, sys
from pathlib import Path
from asyncllm.connectors.stores.disk.store import DiskStore
from tests.connectors.support import SPEC, key, value

store = DiskStore(Path(sys.argv[1]), 10_000, SPEC, timeout=60)

async def fill(numbers):
    for number in numbers:
        await store.put(key(number), value(number))

def put(numbers):
    asyncio.run(fill(numbers))
"""


@pytest.fixture
def spawn(tmp_path, pytestconfig):
    def spawn(code):
        command = [sys.executable, "-c", CHILD + code, tmp_path]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(command, cwd=pytestconfig.rootpath, text=True, **pipes)

    return spawn


@pytest.fixture
async def store(tmp_path):
    """Has room for ten values."""
    async with aclosing(DiskStore(tmp_path, 10_000, SPEC)) as store:
        yield store


async def fill(store, numbers):
    for number in numbers:
        await store.put(key(number), value(number))


def held(folder):
    return sorted(int(path.stem.rpartition("-")[2], 16) for path in folder.glob("asyncllm-*.chunk"))


@contextmanager
def ledger_locked(folder):
    with open(folder / LEDGER, "a") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        yield


async def test_the_least_recently_used_go_first(tmp_path, store):
    await fill(store, range(11))
    async with aclosing(DiskStore(tmp_path, 10_000, SPEC)) as other:
        assert await fetch(other, key(1)) == value(1)
    await fill(store, [11, 12])
    assert held(tmp_path) == [1, *range(4, 13)]


async def test_replacing_a_value_takes_no_more_room(tmp_path, store):
    await fill(store, [0, *[1] * 20, *range(2, 10)])
    assert held(tmp_path) == list(range(10))


async def test_a_smaller_cap_applies_to_the_chunks_of_every_model(tmp_path, store):
    await fill(store, range(10))
    async with aclosing(DiskStore(tmp_path, 3000, SPEC._replace(model="other"))) as other:
        await fill(other, [10])
    assert held(tmp_path) == [8, 9, 10]


async def test_a_writer_that_is_told_no_cap_keeps_the_folders(tmp_path, store):
    await fill(store, range(8))
    async with aclosing(DiskStore(tmp_path, None, SPEC, default_cap=3000)) as other:
        await fill(other, range(8, 11))
    assert held(tmp_path) == list(range(1, 11))


@pytest.mark.parametrize(("found", "kept"), [(2, range(3, 6)), (8, range(1, 12))])
async def test_a_folder_with_no_recorded_cap_is_never_cut_down(tmp_path, store, found, kept):
    await fill(store, range(found))
    (tmp_path / CAP).unlink()
    async with aclosing(DiskStore(tmp_path, None, SPEC, default_cap=3000)) as other:
        await fill(other, range(found, found + 4))
    assert held(tmp_path) == list(kept)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
async def test_a_full_disk_evicts(tmp_path, store, monkeypatch, code):
    def replace_on_a_disk_of_four(folder, *arguments):
        if len(held(tmp_path)) >= 4:
            raise OSError(code, os.strerror(code))
        return replace(folder, *arguments)

    replace = FolderWriter._replace
    monkeypatch.setattr(FolderWriter, "_replace", replace_on_a_disk_of_four)
    await fill(store, range(7))
    assert held(tmp_path) == [3, 4, 5, 6]
    assert int((tmp_path / LEDGER).read_text()) == 4000


async def test_a_disk_that_stays_full_does_not_empty_the_folder(tmp_path, store, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    await fill(store, range(5))
    monkeypatch.setattr(FolderWriter, "_replace", refuse)
    for number in range(5, 9):
        with pytest.raises(StoreError):
            await fill(store, [number])
    assert held(tmp_path) == [3, 4]


async def test_the_folder_is_scanned_once_a_turnover(store, monkeypatch):
    scans, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or scandir(path))
    await fill(store, range(100))
    assert len(scans) == 10


def test_two_processes_keep_to_one_cap(tmp_path, spawn):
    code = "print(flush=True); input(); put(range({}, 1000, 2))"
    with spawn(code.format(0)) as even, spawn(code.format(1)) as odd:
        children = (even, odd)
        for child in children:
            child.stdout.readline()
        for child in children:
            print(file=child.stdin, flush=True)
        while any(child.poll() is None for child in children):
            with ledger_locked(tmp_path):
                assert len(held(tmp_path)) <= 10
            threading.Event().wait(0.002)
        assert [child.stderr.read() for child in children] == ["", ""]
    assert len(held(tmp_path)) == 10
    assert int((tmp_path / LEDGER).read_text()) == 10_000


async def test_a_killed_writer_leaves_the_old_value_and_is_cleaned_up_after(tmp_path, store, spawn):
    await store.put(key(0), value(99))
    with spawn("os.utime = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL); put([0])") as child:
        assert child.wait() == -signal.SIGKILL
    assert (tmp_path / PARTIAL).exists()
    assert await fetch(store, key(0)) == value(99)
    await fill(store, [1])
    assert not (tmp_path / PARTIAL).exists()
    assert int((tmp_path / LEDGER).read_text()) == 2000


async def test_other_files_are_neither_counted_nor_deleted(tmp_path, store):
    ours = [chunk_name(bytes(16), key(number)) for number in (100, 101, 102)]
    files = [tmp_path / name for name in ("notes.txt", "a.chunk", ours[0] + ".bak", "copy of " + ours[0])]
    for path in files:
        path.write_bytes(bytes(20_000))
    (tmp_path / ours[1]).mkdir()
    (tmp_path / ours[2]).symlink_to(files[0])
    await fill(store, range(30))
    assert all(path.exists() for path in files)
    assert held(tmp_path) == [*range(20, 30), 101, 102]


@pytest.mark.parametrize("name", [CAP, LEDGER, PARTIAL])
async def test_a_link_in_the_place_of_a_working_file_is_not_written_through(tmp_path, store, name):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / name).symlink_to("notes.txt")
    await asyncio.gather(fill(store, [1]), return_exceptions=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("damage", [b"", b"0", b"rubbish" * 9, b"9" * 20])
async def test_a_damaged_ledger_is_rebuilt(tmp_path, store, damage):
    await fill(store, range(10))
    (tmp_path / LEDGER).write_bytes(damage)
    await fill(store, [10])
    assert held(tmp_path) == list(range(1, 11))


async def test_the_folder_is_private_and_may_be_deleted_at_any_time(tmp_path):
    folder = tmp_path / "a" / "b"
    async with aclosing(DiskStore(folder, 10_000, SPEC)) as store:
        for number in (1, 2):
            assert await fetch(store, key(1)) is None
            await fill(store, [number])
            assert held(folder) == [number]
            assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))
            for path in folder.iterdir():
                path.unlink()
            folder.rmdir()


def test_a_write_that_runs_out_of_room_is_an_error_and_leaves_nothing(tmp_path, spawn):
    with spawn("put([0]); resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)); put([1])") as child:
        assert "StoreError: chunk folder" in child.stderr.read().splitlines()[-1]
    assert held(tmp_path) == [0]
    assert not (tmp_path / PARTIAL).exists()
    assert int((tmp_path / LEDGER).read_text()) == 1000


async def test_a_read_only_disk_serves_gets_and_fails_puts(store, monkeypatch):
    def read_only(*_, **__):  # permissions wouldn't stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    await fill(store, [1])
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", read_only)
        patch.setattr(os, "utime", read_only)
        with pytest.raises(StoreError, match="Read-only file system"):
            await fill(store, [2])
        assert await fetch(store, key(1)) == value(1)


async def test_a_writer_that_keeps_the_lock_holds_up_neither_gets_nor_a_close(tmp_path, store):
    await fill(store, [1])
    with ledger_locked(tmp_path):
        async with aclosing(DiskStore(tmp_path, 10_000, SPEC, timeout=0.05)) as impatient:
            with pytest.raises(StoreError, match="another process"):
                await fill(impatient, [2])
        async with asyncio.timeout(10), aclosing(DiskStore(tmp_path, 10_000, SPEC, timeout=20)) as patient:
            puts = asyncio.gather(fill(patient, [2]), fill(patient, [3]), return_exceptions=True)
            assert await fetch(patient, key(1)) == value(1)
        assert [type(error) for error in await puts] == [StoreError, StoreError]


async def test_a_cancelled_get_does_not_wait_for_a_hung_read_which_then_leaves_the_buffer_alone(store, monkeypatch):
    loop, entered, release, ended = asyncio.get_running_loop(), asyncio.Event(), threading.Event(), asyncio.Event()

    def hung_read(*arguments):
        loop.call_soon_threadsafe(entered.set)
        release.wait(10)
        try:
            return read(*arguments)
        finally:
            loop.call_soon_threadsafe(ended.set)

    read = FolderReader.read
    await fill(store, [1])
    monkeypatch.setattr(FolderReader, "read", hung_read)
    buffer = bytearray(1000)
    get = asyncio.create_task(store.get(key(1), memoryview(buffer)))
    await entered.wait()
    get.cancel()
    await turns(5)
    assert get.cancelled()
    release.set()
    await ended.wait()
    assert not any(buffer)


async def test_a_chunk_that_the_kernel_has_not_cached_is_read_all_the_same(store, monkeypatch):
    def would_block(*_):
        raise BlockingIOError

    await fill(store, [1])
    monkeypatch.setattr(os, "preadv", would_block)
    assert await store.get(key(1), buffer := memoryview(bytearray(1000)))
    assert buffer == value(1)


async def test_a_put_that_is_cancelled_in_mid_write_stores_nothing(tmp_path, store, monkeypatch):
    loop, entered, release = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
    monkeypatch.setattr(os, "utime", lambda *_, **__: (loop.call_soon_threadsafe(entered.set), release.wait(10)))
    put = asyncio.create_task(store.put(key(1), value(1)))
    await entered.wait()
    put.cancel()
    await asyncio.wait([put])
    release.set()
    await fill(store, [2])
    assert held(tmp_path) == [2]
