"""Whatever the store does, it costs a recompute and nothing else."""

import asyncio
import errno
import os
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from asyncllm.connectors.store import StoreError
from asyncllm.connectors.stores.disk.writer import FolderWriter
from asyncllm.connectors.stores.lmcache_tcp.store import LmcacheTcpStore
from asyncllm.connectors.tiers.breaker import TRIP_FAILURES
from asyncllm.connectors.tiers.tier import TierLimits
from asyncllm.mocks.state import StoredValue
from tests.engine.helpers import (
    GREEDY,
    NEVER,
    PROMPT,
    bits,
    chunks,
    cold_run,
    errors,
    gated,
    metric,
    outputs,
    random_prompt,
    run,
    run_all,
    run_and_store,
    sources,
    store_metric,
    until,
    until_idle,
)
from tests.tiny_models import write_tiny_llama


@pytest.mark.usefixtures("certain_hits")
async def test_a_hit_is_counted_and_not_stored_again(engine, stored, mock_server):
    async with engine() as llm:
        assert bits(await run(llm, PROMPT)) == stored
    assert (sources(llm), chunks(llm, "loaded"), len(mock_server.seen("put"))) == ((4, 0, 96), 6, 6)
    assert [metric(llm, f"vllm:external_prefix_cache_{kind}_total") for kind in ("queries", "hits")] == [100, 96]


@pytest.mark.usefixtures("certain_hits")
async def test_generated_tokens_are_stored_too(engine, reference):
    async with engine() as llm:
        first = await run(llm, PROMPT[:10], replace(GREEDY, max_tokens=60))
    follow_up = PROMPT[:10] + first.outputs[0].token_ids
    assert await cold_run(engine, follow_up) == (64, *await reference(follow_up))


async def test_prompt_logprobs_bypass_the_store(engine, stored):
    async with engine() as llm:
        result = await run(llm, PROMPT, replace(GREEDY, prompt_logprobs=0))
    assert (result.num_cached_tokens, len(result.prompt_logprobs)) == (0, 100)


@pytest.mark.usefixtures("certain_hits")
async def test_a_key_covers_all_that_shapes_the_kv_and_nothing_else(engine, stored, tmp_path):
    for args in (
        {"dtype": "float16"},
        {"kv_chunk_size": 32},
        {"model": str(write_tiny_llama(tmp_path / "weights", seed=1))},
        {"model": str(write_tiny_llama(tmp_path / "config", rope_theta=500.0))},
        {"prompt": {"prompt_token_ids": PROMPT, "cache_salt": "tenant"}},
        {"prompt": [0, *PROMPT[1:]]},
    ):
        assert (await cold_run(engine, **args))[0] == 0, args
    moved = str(write_tiny_llama(tmp_path / "moved"))
    assert await cold_run(engine, model=moved, kv_chunk_size=32, block_size=32) == (96, stored)


@pytest.mark.usefixtures("certain_hits")
async def test_another_process_stores_and_a_shutdown_after_its_loop_flushes(engine, tiny_model, mock_server):
    code = """
import sys, uvloop
from asyncllm import AsyncLLM
llm = AsyncLLM(sys.argv[1], kv_store=sys.argv[2], kv_chunk_size=16)
async def main():
    async for _ in llm.generate({"prompt": "a" * 100, "cache_salt": "tenant"}):
        pass
uvloop.run(main())
llm.shutdown()
"""
    mock_server.inject("stall", on="put", nth=1)
    command = [sys.executable, "-c", code, tiny_model, mock_server.url]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": "123"})
    assert (await cold_run(engine, {"prompt": "a" * 100, "cache_salt": "tenant"}))[0] == 96


@pytest.mark.usefixtures("certain_hits")
async def test_an_engine_may_start_before_its_store(engine, stored, mock_server):
    mock_server.stop()
    async with engine(enable_prefix_caching=False) as llm:
        assert [bits(result) for result in await run_all(llm, [PROMPT] * 3)] == [stored] * 3
        await until_idle(llm)
        assert errors(llm) > 0
        mock_server.start()
        await run(llm, PROMPT)
        await until_idle(llm)
        await until(lambda: store_metric(llm, "breaker_state", direction="read") < 2)
        assert (await run(llm, PROMPT)).num_cached_tokens == 96


@pytest.mark.usefixtures("certain_hits")
async def test_after_an_error_a_local_hit_is_stored_again(engine, mock_server):
    async with engine() as llm:
        await run(llm, PROMPT)
        await until_idle(llm)
        mock_server.stop()
        await run(llm, random_prompt(40, seed=1))
        await until_idle(llm)
        mock_server.start()
        assert (await run(llm, PROMPT)).num_cached_tokens == 96
    assert (await cold_run(engine))[0] == 96


@pytest.mark.usefixtures("certain_hits")
async def test_a_store_that_keeps_failing_is_left_alone_for_a_while(engine, stored, mock_server, tune):
    tune(back_off_seconds=(NEVER, NEVER))
    mock_server.inject("refuse", on="exist")
    async with engine(enable_prefix_caching=False, kv_role="kv_consumer") as llm:
        assert [bits(await run(llm, PROMPT)) for _ in range(6)] == [stored] * 6
        assert errors(llm) == TRIP_FAILURES
        assert [store_metric(llm, "breaker_state", direction=side) for side in ("read", "write")] == [2, 0]


async def test_one_failed_put_costs_no_chunk_and_a_chunk_that_always_fails_no_other(engine, mock_server, monkeypatch):
    put, keys = LmcacheTcpStore.put, []

    async def failing(store, key, value):
        keys.append(key)
        if key == keys[0] or len(keys) == 3:
            raise StoreError("no")
        await put(store, key, value)

    monkeypatch.setattr(LmcacheTcpStore, "put", failing)
    async with engine() as llm:
        await run(llm, PROMPT)
        await until_idle(llm)
        assert (chunks(llm, "stored"), chunks(llm, "dropped"), len(mock_server.chunks)) == (5, 1, 5)


@pytest.mark.usefixtures("certain_hits")
async def test_a_read_only_disk_drops_stores_and_nothing_else(engine, tmp_path, monkeypatch):
    _, expected = await cold_run(engine, kv_store=tmp_path.as_uri())

    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(FolderWriter, "write", refuse)
    async with engine(kv_store=tmp_path.as_uri()) as llm:
        await run(llm, random_prompt(100, seed=1))
        await until_idle(llm)
        result = await run(llm, PROMPT)
    assert (result.num_cached_tokens, bits(result), chunks(llm, "dropped")) == (96, expected, 6)


@pytest.mark.usefixtures("certain_hits")
async def test_a_value_of_the_wrong_length_is_a_counted_miss_and_is_repaired(engine, stored, mock_server):
    state, key = mock_server._state, list(mock_server.chunks)[2]
    layout, value = state.entries[key]
    state.store(key, StoredValue(layout._replace(length=len(value) - 2), value[:-2]))
    async with engine() as llm:
        result = await run(llm, PROMPT)
    assert (result.num_cached_tokens, bits(result), chunks(llm, "missing")) == (80, stored, 1)
    assert await cold_run(engine) == (96, stored)


@pytest.mark.usefixtures("certain_hits")
async def test_a_reply_that_comes_after_its_deadline_is_never_taken_for_another(engine, stored, mock_server, tune):
    tune(parallel_calls=1, call_seconds=1.0)
    stall = mock_server.inject("stall", on="get", nth=1)
    later = mock_server.inject("stall", on="get", nth=2)
    async with engine() as llm:
        request = asyncio.create_task(run(llm, PROMPT))
        await mock_server.until(lambda: later.hits)
        stall.clear()
        later.clear()
        assert ((await request).num_cached_tokens, bits(await request), chunks(llm, "corrupt")) == (80, stored, 0)


@pytest.mark.usefixtures("certain_hits")
async def test_a_store_that_takes_nothing_still_serves_what_it_has(engine, stored, mock_server, tune):
    tune(back_off_seconds=(NEVER, NEVER))
    mock_server.inject("refuse", on="put")
    async with engine() as llm:
        await run(llm, random_prompt(40, seed=1))
        await until(lambda: store_metric(llm, "breaker_state", direction="write") == 2)
        assert (await run(llm, PROMPT)).num_cached_tokens == 96


@pytest.mark.parametrize("method", ["take_buffer", "gather", "scatter"])
async def test_a_failure_of_our_own_copying_fails_no_request(engine, stored, monkeypatch, method):
    def fail(*_):
        raise RuntimeError("out of memory")

    async with engine() as llm:
        monkeypatch.setattr(llm._core._executor.runner.kv, "take_idle_buffer", lambda _: None)
        monkeypatch.setattr(llm._core._executor.runner.kv, method, fail)
        assert bits((await run_all(llm, [PROMPT, random_prompt(40, seed=1)]))[0]) == stored
        await until_idle(llm)


@pytest.mark.parametrize("kind", ["cut", "corrupt", "evict", "stall"])
@pytest.mark.usefixtures("certain_hits")
async def test_the_chunks_on_both_sides_of_a_bad_one_are_kept(engine, stored, mock_server, tune, kind):
    tune(parallel_calls=1, call_seconds=1.0)
    mock_server.inject(kind, on="get", nth=3, at=0.5)
    assert await cold_run(engine) == (80, stored)
    assert mock_server.seen("put").count(mock_server.seen("get")[2]) > 1  # in case its key is poisoned
    assert await cold_run(engine) == (96, stored)


@pytest.mark.parametrize("method", ["contains", "get", "put"])
@pytest.mark.usefixtures("certain_hits")
async def test_every_call_has_a_deadline_whatever_the_store(engine, stored, monkeypatch, tune, method):
    tune(call_seconds=0.1)
    monkeypatch.setattr(LmcacheTcpStore, method, lambda *_: asyncio.Event().wait())
    async with engine() as llm:
        assert bits((await run_all(llm, [PROMPT, random_prompt(40, seed=1)]))[0]) == stored
        await until_idle(llm)
        assert errors(llm) > 0


@pytest.mark.usefixtures("certain_hits")
async def test_a_load_never_writes_to_a_shared_block(engine, monkeypatch):
    await cold_run(engine, kv_chunk_size=48)
    async with engine(kv_chunk_size=48) as llm:
        await run(llm, PROMPT[:17])
        kv, written = llm._core._executor.runner.kv, []
        monkeypatch.setattr(kv, "scatter", lambda blocks, *_: written.append([block >= 0 for block in blocks]))
        await run(llm, PROMPT)
    assert sorted(written) == [[False, True, True], [True, True, True]]


@pytest.mark.usefixtures("certain_hits")
async def test_a_chunk_that_was_stored_corrupt_is_repaired(engine, mock_server):
    mock_server.inject("corrupt", on="put", nth=3)
    expected = await run_and_store(engine)
    async with engine() as llm:
        result = await run(llm, PROMPT)
    assert (result.num_cached_tokens, bits(result), chunks(llm, "corrupt")) == (80, expected, 1)
    assert await cold_run(engine) == (96, expected)


@pytest.mark.usefixtures("certain_hits")
async def test_a_chunk_that_the_store_evicted_is_stored_again(engine, mock_server):
    async with engine(enable_prefix_caching=False) as llm:
        await run(llm, PROMPT)
        await until_idle(llm)
        mock_server.evict(list(mock_server.chunks)[4])
        assert (await run(llm, PROMPT)).num_cached_tokens == 80
    assert (await cold_run(engine))[0] == 96


async def test_a_note_that_the_store_has_a_chunk_expires(engine, mock_server, tune):
    tune(presence_ttl_seconds=0)
    async with engine() as llm:
        for _ in range(2):
            mock_server.evict()
            await run(llm, PROMPT)
            await until_idle(llm)
            assert len(mock_server.chunks) == 6


@pytest.mark.usefixtures("certain_hits")
async def test_a_stalled_load_holds_up_no_other_request(engine, stored, mock_server, tune):
    tune(call_seconds=NEVER)
    stall = mock_server.inject("stall", on="get")
    async with engine() as llm:
        waiting = asyncio.create_task(run(llm, PROMPT))
        await mock_server.until(lambda: stall.hits == TierLimits().parallel_calls)
        assert (await run(llm, random_prompt(50, seed=1))).finished
        assert not waiting.done()
        stall.clear()
        assert ((await waiting).num_cached_tokens, bits(await waiting)) == (96, stored)


@pytest.mark.usefixtures("certain_hits")
async def test_aborts_during_a_load_that_never_ends_free_every_block(engine, stored, mock_server, tune):
    tune(call_seconds=NEVER)
    stall = mock_server.inject("stall", on="get", at=0.5)
    async with engine(num_gpu_blocks_override=7) as llm:
        for _ in range(50):
            stream = await llm.submit(PROMPT, GREEDY)
            await mock_server.until(lambda: stall.hits == TierLimits().parallel_calls)
            await until(lambda: metric(llm, "vllm:num_requests_running"))
            stream.close()
            assert (await outputs(stream))[-1].outputs[0].finish_reason == "abort"
            assert errors(llm) == 0
        await until_idle(llm)
        stall.clear()
        assert bits(await run(llm, PROMPT)) == stored


@pytest.mark.usefixtures("certain_hits")
async def test_an_aborted_load_keeps_its_blocks_until_its_scatter_is_over(engine, stored, monkeypatch, tune):
    tune(parallel_calls=1)
    async with engine() as llm:
        loop, order = asyncio.get_running_loop(), []
        kv, pool = llm._core._executor.runner.kv, llm._core.scheduler.blocks
        released, release = threading.Event(), pool.release

        def scatter(*_):
            loop.call_soon_threadsafe(stream.close)
            order.append("released under the scatter" if released.wait(0.5) else "scattered")

        monkeypatch.setattr(kv, "scatter", scatter)
        monkeypatch.setattr(pool, "release", lambda blocks: (release(blocks), pool.held or released.set()))
        stream = await llm.submit(PROMPT, GREEDY)
        await until(lambda: order and released.is_set())
    assert order == ["scattered"]


@pytest.mark.usefixtures("certain_hits")
async def test_blocks_are_not_reused_before_their_copy_is_made(engine, reference):
    other = random_prompt(100, seed=1)
    async with engine(num_gpu_blocks_override=7) as llm:
        with gated(llm._core._executor.runner.kv, "gather"):
            await run(llm, PROMPT)
            second = await llm.submit(other, GREEDY)
            await asyncio.sleep(0)
            assert metric(llm, "vllm:num_requests_waiting") == 1
        await outputs(second)
    assert [await cold_run(engine, prompt) for prompt in (PROMPT, other)] == [
        (96, expected) for expected in await reference(PROMPT, other)
    ]


@pytest.mark.usefixtures("certain_hits")
async def test_slow_stores_hold_no_blocks(engine, reference, mock_server, tune):
    tune(call_seconds=NEVER)
    prompts = [random_prompt(50, seed) for seed in range(6)]
    stall = mock_server.inject("stall", on="put")
    async with engine(num_gpu_blocks_override=8) as llm:
        await run_all(llm, prompts)
        stall.clear()
    async with engine() as llm:
        assert [bits(result) for result in await run_all(llm, prompts)] == await reference(*prompts)
        assert sources(llm)[2] == 6 * 48


async def test_a_stuck_store_cannot_stop_shutdown(engine, mock_server, tune):
    tune(call_seconds=NEVER, queue_bytes=0, queue_chunks=2)
    mock_server.inject("stall", on="put")
    for on_the_loop in (True, False):
        llm = engine()
        await run(llm, PROMPT)
        assert store_metric(llm, "backlog_bytes") == 2 * store_metric(llm, "queued_bytes") > 0
        if on_the_loop:
            await llm.aclose(timeout=0.05)
        else:
            llm.shutdown(timeout=0.05)
        assert [chunks(llm, "dropped"), *(store_metric(llm, f"{n}_bytes") for n in ("queued", "backlog"))] == [6, 0, 0]


@pytest.mark.parametrize("how", ["aclose", "shutdown"])
@pytest.mark.usefixtures("certain_hits")
async def test_closing_flushes_past_a_put_that_is_stuck(engine, mock_server, tune, how):
    tune(call_seconds=NEVER)
    stall = mock_server.inject("stall", on="put", nth=1, at=0.5)
    llm = engine()
    expected = bits(await run(llm, PROMPT))
    await mock_server.until(lambda: stall.hits)
    if how == "aclose":
        await llm.aclose()
    else:
        llm.shutdown()
    assert await cold_run(engine) == (96, expected)


@pytest.mark.usefixtures("certain_hits")
async def test_prompt_tokens_are_counted_once_across_preemptions(engine, reference):
    prompts, params = [random_prompt(40, seed) for seed in range(6)], replace(GREEDY, max_tokens=100)
    async with engine(num_gpu_blocks_override=16, enable_prefix_caching=False) as llm:
        results = await run_all(llm, prompts, params)
        assert min(metric(llm, "vllm:num_preemptions_total"), chunks(llm, "loaded")) > 0
        assert (sources(llm), metric(llm, "vllm:prompt_tokens_total")) == ((240, 0, 0), 240)
    assert [bits(result) for result in results] == await reference(*prompts, params=params)
