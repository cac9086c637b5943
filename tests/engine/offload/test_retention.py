"""Nothing sound is dropped: a full queue only delays a write, and a local hit keeps a prompt in the store."""

import asyncio
from dataclasses import replace
from functools import partial

import pytest

from asyncllm import AsyncLLM
from asyncllm.connectors.tiers import refresh_queue
from tests.engine.helpers import (
    GREEDY,
    NEVER,
    PROMPT,
    chunks,
    cold_run,
    random_prompt,
    run,
    store_metric,
    until,
    until_idle,
)

pytestmark = pytest.mark.usefixtures("certain_hits")

HOT = random_prompt(120)  # in chunks of 64: one chunk, and tails of 32 and 16
ONE_TOKEN = replace(GREEDY, max_tokens=1)


@pytest.mark.parametrize("ending", ["idle", "aclose", "shutdown"])
async def test_a_long_prompt_reaches_a_slow_store_whole(engine, reference, mock_server, tune, ending):
    tune(call_seconds=NEVER, queue_bytes=0, queue_chunks=2)
    prompt, stall = random_prompt(40 * 32 + 20), mock_server.inject("stall", on="put")
    llm = engine(kv_chunk_size=32)
    await run(llm, prompt, ONE_TOKEN)
    stall.clear()
    if ending == "idle":
        await until_idle(llm)
        assert len(mock_server.chunks) == 41
    await llm.aclose() if ending != "shutdown" else llm.shutdown()
    assert await cold_run(engine, prompt, kv_chunk_size=32) == (40 * 32 + 16, *await reference(prompt))


@pytest.mark.parametrize("prefix_caching", [True, False])
async def test_blocks_that_were_reused_meanwhile_are_not_written(engine, reference, mock_server, tune, prefix_caching):
    tune(call_seconds=NEVER, queue_bytes=0, queue_chunks=2)
    stall = mock_server.inject("stall", on="put")
    async with engine(num_gpu_blocks_override=7, enable_prefix_caching=prefix_caching) as llm:
        await run(llm, PROMPT)
        await run(llm, random_prompt(100, seed=1), replace(GREEDY, skip_writing_prefix_cache=True))
        stall.clear()
        await until_idle(llm)
        assert (chunks(llm, "stored"), chunks(llm, "dropped")) == (2, 4)
    assert await cold_run(engine) == (32, *await reference(PROMPT))


async def test_an_object_that_has_lost_only_its_last_block_is_not_written(engine, mock_server, tune):
    tune(call_seconds=NEVER, queue_bytes=0, queue_chunks=1)
    stall = mock_server.inject("stall", on="put")
    async with engine(num_gpu_blocks_override=7, kv_chunk_size=48) as llm:
        await run(llm, PROMPT)
        await run(llm, random_prompt(20, seed=1), replace(GREEDY, skip_writing_prefix_cache=True))
        stall.clear()
        await until_idle(llm)
        assert (chunks(llm, "stored"), chunks(llm, "dropped")) == (1, 1)


async def test_with_no_prefix_cache_the_backlog_is_written_while_the_request_runs(engine, mock_server, tune):
    tune(queue_bytes=0, queue_chunks=2)
    async with engine(enable_prefix_caching=False) as llm:
        await llm.submit(PROMPT, replace(GREEDY, max_tokens=None))
        await mock_server.until(lambda: len(mock_server.chunks) >= 6)
    assert (await cold_run(engine))[0] == 96


@pytest.fixture
async def room_for(engine, tmp_path_factory):
    """The URL option for a store that takes that many prompts like HOT."""
    async with engine(kv_store=tmp_path_factory.mktemp("size").as_uri(), kv_chunk_size=64) as llm:
        await run(llm, HOT)
    return lambda prompts: f"?max_size={int(prompts * store_metric(llm, 'bytes_total', direction='write'))}"


@pytest.mark.parametrize("settle", [True, False], ids=["one at a time", "in a rush"])
async def test_a_hot_prompt_outlasts_one_offs_in_a_store_with_room_for_two(engine, tmp_path, room_for, settle):
    args = {"kv_store": tmp_path.as_uri() + room_for(2), "kv_chunk_size": 64}
    async with engine(**args) as llm:
        for seed in range(1, 5):
            for prompt in (HOT, random_prompt(120, seed)):
                await run(llm, prompt)
                if settle:
                    await until_idle(llm)
        if settle:
            assert chunks(llm, "stored") == 5 * 3  # it was kept, and not evicted and restored
    assert (await cold_run(engine, HOT, **args))[0] == 112


async def test_a_hit_counts_as_newer_than_the_writes_that_were_queued_before_it(engine, room_for, monkeypatch, tune):
    tune(call_seconds=NEVER)
    async with engine(kv_store="mem://" + room_for(2), kv_chunk_size=64) as llm:
        await run(llm, HOT)
        await until_idle(llm)
        store, turns = llm._engine.offload.tiers[0]._loop_state().store, asyncio.Semaphore(0)
        put = store.put

        async def slow_put(*arguments):
            await turns.acquire()
            await put(*arguments)

        monkeypatch.setattr(store, "put", slow_put)
        for prompt in (*(random_prompt(120, seed) for seed in range(1, 5)), HOT):
            await run(llm, prompt)
        for _ in range(100):
            turns.release()
        await until_idle(llm)
        await llm.reset_prefix_cache()
        assert (await run(llm, HOT)).num_cached_tokens == 112


async def test_a_local_hit_restores_what_the_store_has_lost_and_writes_nothing_else(engine, mock_server):
    async with engine(kv_chunk_size=64) as llm:
        await run(llm, HOT)
        await until_idle(llm)
        sound = mock_server.chunks
        for key in sound:
            mock_server.evict(key)
            await run(llm, HOT)
            await until_idle(llm)
            assert mock_server.chunks == sound
        assert chunks(llm, "stored") == 2 * 3


async def test_a_hit_in_a_near_tier_refreshes_a_far_one(engine, tmp_path, room_for):
    args = {"kv_store": ["mem://", far := tmp_path.as_uri() + room_for(2)], "kv_chunk_size": 64}
    async with engine(**args, enable_prefix_caching=False) as llm:
        for prompt in (HOT, random_prompt(120, seed=1), HOT, random_prompt(120, seed=2)):
            await run(llm, prompt)
            await until_idle(llm)
    assert (await cold_run(engine, HOT, kv_store=far, kv_chunk_size=64))[0] == 112


async def test_a_consumers_local_hit_refreshes_and_restores_nothing(engine, stored, mock_server):
    async with engine(kv_role="kv_consumer") as llm:
        await run(llm, PROMPT)
        asked = len(mock_server.seen("exist"))
        mock_server.evict()
        await run(llm, PROMPT)
        await until(lambda: len(mock_server.seen("exist")) == asked + 6)
    assert not mock_server.chunks


async def test_hits_that_come_while_a_store_is_busy_are_merged(engine, mock_server, tune):
    tune(call_seconds=NEVER)
    async with engine() as llm:
        await run(llm, PROMPT)
        await until_idle(llm)
        asked, stall = len(mock_server.seen("exist")), mock_server.inject("stall", on="exist")
        for _ in range(10):
            await run(llm, PROMPT)
        stall.clear()
    assert len(mock_server.seen("exist")) - asked <= 2 * 6


async def test_a_prompt_that_is_computed_again_is_stored_whole_though_it_was_there_a_moment_ago(engine, mock_server):
    async with engine(kv_chunk_size=64) as llm:
        for _ in range(2):
            mock_server.evict()
            await run(llm, HOT)
            await until_idle(llm)
            await llm.reset_prefix_cache()
    assert (await cold_run(engine, HOT, kv_chunk_size=64))[0] == 112


async def test_a_prefetch_ends_though_its_prefix_is_hit_again_during_every_refresh(engine, monkeypatch):
    monkeypatch.setattr(refresh_queue, "PAUSE_FACTOR", 0)
    async with engine(kv_store="mem://") as llm:
        await llm.prefetch(PROMPT[:32])
        store = llm._engine.offload.tiers[0]._loop_state().store
        touch = store.touch

        async def touch_and_hit(keys):
            await run(llm, PROMPT[:33], ONE_TOKEN)
            return await touch(keys)

        with monkeypatch.context() as patch:
            patch.setattr(store, "touch", touch_and_hit)
            async with asyncio.timeout(20):
                assert await llm.prefetch(PROMPT) == 6


@pytest.mark.parametrize("loop_ends", [True, False])
def test_a_stream_may_be_closed_while_no_loop_runs(tiny_model, tmp_path, loop_ends):
    async def begin():
        stream = await llm.submit(PROMPT[:10], replace(GREEDY, max_tokens=200))
        while len((output := await anext(stream)).outputs[0].token_ids) < 40:
            pass
        return stream, output.prompt_token_ids + output.outputs[0].token_ids

    engine = partial(AsyncLLM, tiny_model, kv_store=tmp_path.as_uri())
    llm = engine()
    with asyncio.Runner() as runner:
        stream, tokens = asyncio.run(begin()) if loop_ends else runner.run(begin())
        stream.close()
        assert not llm.errored
        llm.shutdown()
    assert asyncio.run(cold_run(engine, tokens + [5] * 200))[0] >= 48
