"""What a store that hangs, never evicts or is partly down can cost, and where chunk buffers come from."""

import asyncio
import fcntl
import gc
import signal
import threading
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import httpx
import pytest

from asyncllm import AsyncLLM
from asyncllm.connectors.store import PartialOutageError
from asyncllm.connectors.stores.lmcache_tcp.store import LmcacheTcpStore
from asyncllm.connectors.stores.memory import LruCache
from asyncllm.connectors.tiers.tier import TierLimits
from tests.engine.helpers import GREEDY, PROMPT, bits, chunks, errors, random_prompt, run, until, until_idle
from tests.servers import EngineServer


@contextmanager
def hung(folder):
    """Under a write lease, opening a file blocks until the holder lets go, or for 45 s."""
    handler = signal.signal(signal.SIGIO, signal.SIG_IGN)
    try:
        with ExitStack() as files:
            for path in folder.glob("*.chunk"):
                fcntl.fcntl(files.enter_context(path.open("rb")), fcntl.F_SETLEASE, fcntl.F_WRLCK)
            yield
    finally:
        signal.signal(signal.SIGIO, handler)


@pytest.fixture
async def folder(engine, tmp_path):
    async with engine(kv_store=tmp_path.as_uri()) as llm:
        await llm.prefetch(PROMPT)
    return tmp_path


async def test_a_hung_folder_trips_the_breaker_and_leaves_no_task(engine, folder, reference, tune):
    tune(call_seconds=0.05)
    (expected,) = await reference(PROMPT)
    with hung(folder):
        async with engine(kv_store=folder.as_uri(), enable_prefix_caching=False) as llm, asyncio.timeout(20):
            (disk,) = llm._engine.offload.tiers
            while not disk.stats.reads.is_tripped:
                assert bits(await run(llm, PROMPT)) == expected
            await until(lambda: not llm._engine.offload._tasks)


async def test_sigterm_ends_a_server_whose_folder_hangs(tiny_model, folder):
    with hung(folder), EngineServer(tiny_model, "--kv-store", folder.as_uri(), "--kv-chunk-size", 16) as server:
        async with httpx.AsyncClient(base_url=server.url) as http:
            assert (await http.post("/v1/completions", json={"prompt": PROMPT})).status_code == 200
        server.process.terminate()
        assert server.process.wait(30) == 0  # the lease would hold it for 45 s


async def test_lm_has_a_write_budget_by_default(engine, stored, mock_server, tune):
    tune(lm_write_budget_bytes=4 * len(next(iter(mock_server.chunks.values()))))
    async with engine() as llm:
        await run(llm, random_prompt(100, seed=1))
        await until_idle(llm)
        assert (chunks(llm, "stored"), chunks(llm, "dropped")) == (4, 2)


async def test_a_node_that_is_down_trips_no_breaker_and_logs_no_flood(engine, monkeypatch, caplog):
    async def put(*_):
        raise PartialOutageError("one node is down")

    monkeypatch.setattr(LmcacheTcpStore, "put", put)
    async with engine() as llm:
        await run(llm, PROMPT)
        await until_idle(llm)
        assert (errors(llm), chunks(llm, "dropped"), llm._engine.offload.tiers[0].stats.writes.failures) == (6, 6, 0)
    assert not caplog.records


@pytest.mark.usefixtures("certain_hits")
async def test_chunk_buffers_are_allocated_off_the_loop_and_freed_when_idle(engine, stored, monkeypatch, tune):
    tune(idle_buffer_seconds=0.01)
    writing, put, threads = asyncio.Event(), LmcacheTcpStore.put, set()

    async def held_put(*arguments):
        await writing.wait()
        await put(*arguments)

    monkeypatch.setattr(LmcacheTcpStore, "put", held_put)
    async with engine() as llm:
        kv, stats = llm._core._executor.runner.kv, llm._core._executor.runner.ops.host_pool.stats
        take, at_rest = kv.take_buffer, stats().retained_bytes
        monkeypatch.setattr(kv, "take_idle_buffer", lambda _: None)
        monkeypatch.setattr(kv, "take_buffer", lambda size: threads.add(threading.current_thread()) or take(size))
        assert (await run(llm, PROMPT)).num_cached_tokens == 96
        await run(llm, random_prompt(400, seed=1))
        await until(lambda: stats().live_blocks == 25)
        writing.set()
        await until(lambda: (stats().live_blocks, stats().retained_bytes) == (0, at_rest))
    assert threads
    assert threading.current_thread() not in threads


def test_queued_chunks_are_written_when_the_loop_ends(tiny_model, mock_server):
    mock_server.inject("delay", on="put", seconds=0.02)
    llm = AsyncLLM(tiny_model, kv_store=mock_server.url, kv_chunk_size=16)
    try:
        asyncio.run(run(llm, PROMPT))
        mock_server.wait_until(lambda: len(mock_server.chunks) == 6)
    finally:
        llm.shutdown()


@pytest.mark.parametrize("lost", ["wake-up", "permits"])
async def test_a_tier_recovers_from_what_an_interrupt_can_lose(engine, stored, monkeypatch, tune, lost):
    tune(stuck_seconds=0.2 - TierLimits().call_seconds, queue_bytes=0, queue_chunks=2)
    async with engine(enable_prefix_caching=False) as llm, asyncio.timeout(20):
        session = llm._engine.offload.tiers[0]._loop_state()
        if lost == "wake-up":
            await asyncio.sleep(0)  # for the writer to start waiting
            monkeypatch.setattr(session.has_work, "set", lambda: None)
            while not chunks(llm, "stored"):
                await run(llm, random_prompt(100, seed=1), replace(GREEDY, skip_reading_prefix_cache=True))
        else:
            for _ in range(TierLimits().parallel_calls):
                await session.gets.acquire()
            while not chunks(llm, "loaded"):
                assert bits(await run(llm, PROMPT)) == stored


@pytest.mark.parametrize("blocking", [False, True], ids=["aclose", "shutdown"])
async def test_a_closed_engine_frees_its_memory_store(engine, monkeypatch, blocking):
    caches, put = weakref.WeakSet(), LruCache.put
    monkeypatch.setattr(LruCache, "put", lambda cache, *value: (caches.add(cache), put(cache, *value)))
    llm = engine(kv_store="mem://")
    assert (await llm.prefetch(PROMPT), len(caches)) == (6, 1)
    if blocking:
        llm.shutdown()
    else:
        await llm.aclose()
    await until(lambda: (gc.collect(), not caches)[1])
