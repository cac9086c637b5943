"""Whatever the store does, it costs a recompute and nothing else."""

import asyncio
import os
import random
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from asyncllm import AsyncLLM
from asyncllm.connectors import health, offloader
from asyncllm.connectors.lm import LmStore
from tests.checkpoints import write_tiny_llama
from tests.engine.helpers import (
    ENDLESS,
    GREEDY,
    bits,
    gated,
    metric,
    outputs,
    random_prompt,
    run,
    run_all,
    sources,
    until,
    until_idle,
)

PROMPT = random_prompt(100)  # six chunks, and with its answer still six
NEVER = 1000.0


@pytest.fixture
def engine(tiny_model, mock_server):
    """Makes a cold engine on the mock."""
    return lambda model=tiny_model, **args: AsyncLLM(
        model, **({"kv_store": mock_server.url, "kv_chunk_size": 16} | args)
    )


@pytest.fixture
def reference(tiny_model):
    async def compute(*prompts, params=GREEDY):
        async with AsyncLLM(tiny_model, enable_prefix_caching=False) as llm:
            return [bits(await run(llm, prompt, params)) for prompt in prompts]

    return compute


@pytest.fixture
async def stored(engine):
    """Fills the store with PROMPT, and gives the bits of its cold run."""
    async with engine() as llm:
        result = await run(llm, PROMPT)
        await until_idle(llm)
    return bits(result)


def chunks(llm, outcome):
    return metric(llm, "asyncllm:kv_store_chunks_total", outcome=outcome)


def errors(llm):
    return metric(llm, "asyncllm:kv_store_errors_total")


async def cold_run(engine, prompt=PROMPT, **args):
    async with engine(**args) as llm:
        result = await run(llm, prompt)
    return result.num_cached_tokens, bits(result)


async def test_a_hit_is_counted_and_not_stored_again(engine, stored, mock_server):
    async with engine() as llm:
        assert bits(await run(llm, PROMPT)) == stored
    assert (sources(llm), chunks(llm, "loaded"), len(mock_server.seen("put"))) == ((4, 0, 96), 6, 6)
    assert [metric(llm, f"vllm:external_prefix_cache_{kind}_total") for kind in ("queries", "hits")] == [100, 96]


async def test_generated_tokens_are_stored_too(engine, reference):
    async with engine() as llm:
        first = await run(llm, PROMPT[:10], replace(GREEDY, max_tokens=60))
    follow_up = PROMPT[:10] + first.outputs[0].token_ids
    assert await cold_run(engine, follow_up) == (64, *await reference(follow_up))


async def test_prompt_logprobs_bypass_the_store(engine, stored):
    async with engine() as llm:
        result = await run(llm, PROMPT, replace(GREEDY, prompt_logprobs=0))
    assert (result.num_cached_tokens, len(result.prompt_logprobs)) == (0, 100)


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


async def test_an_engine_may_start_before_its_store(engine, stored, mock_server):
    mock_server.stop()
    async with engine(enable_prefix_caching=False) as llm:
        assert [bits(result) for result in await run_all(llm, [PROMPT] * 3)] == [stored] * 3
        await until_idle(llm)
        assert errors(llm) > 0
        mock_server.start()
        await run(llm, PROMPT)
        await until_idle(llm)
        await until(lambda: not llm._remote.offloader.health.reads.wait_seconds)
        assert (await run(llm, PROMPT)).num_cached_tokens == 96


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


async def test_a_failed_store_is_left_alone_for_a_while(engine, stored, mock_server, monkeypatch):
    monkeypatch.setattr(health, "BACK_OFF_SECONDS", (NEVER, NEVER))
    refusal = mock_server.inject("refuse", on="exist")
    async with engine(enable_prefix_caching=False) as llm:
        assert [bits(await run(llm, PROMPT)) for _ in range(4)] == [stored] * 4
        await until(lambda: errors(llm) >= 2)
        assert errors(llm) == 2  # a read and a write
        refusal.clear()


async def test_a_store_that_takes_nothing_still_serves_what_it_has(engine, stored, mock_server, monkeypatch):
    monkeypatch.setattr(health, "BACK_OFF_SECONDS", (NEVER, NEVER))
    mock_server.inject("refuse", on="put")
    async with engine() as llm:
        await run(llm, random_prompt(40, seed=1))
        await until(lambda: errors(llm))
        assert (await run(llm, PROMPT)).num_cached_tokens == 96


@pytest.mark.parametrize("method", ["take_buffer", "gather", "scatter"])
async def test_a_failure_of_our_own_copying_fails_no_request(engine, stored, monkeypatch, method):
    def fail(*_):
        raise RuntimeError("out of memory")

    async with engine() as llm:
        monkeypatch.setattr(llm._core._runner.kv, method, fail)
        assert bits((await run_all(llm, [PROMPT, random_prompt(40, seed=1)]))[0]) == stored
        await until_idle(llm)


@pytest.mark.parametrize("kind", ["cut", "corrupt", "evict", "stall"])
async def test_the_chunks_before_a_bad_one_are_kept(engine, stored, mock_server, monkeypatch, kind):
    monkeypatch.setattr(offloader, "PARALLEL_LOADS", 1)
    monkeypatch.setattr(health, "CALL_SECONDS", 1.0)
    mock_server.inject(kind, on="get", nth=3, at=0.5)
    assert await cold_run(engine) == (32, stored)
    assert mock_server.seen("put").count(mock_server.seen("get")[2]) > 1  # in case its key is poisoned
    assert await cold_run(engine) == (96, stored)


@pytest.mark.parametrize("method", ["contains", "get", "put"])
async def test_every_call_has_a_deadline_whatever_the_store(engine, stored, monkeypatch, method):
    monkeypatch.setattr(health, "CALL_SECONDS", 0.1)
    monkeypatch.setattr(LmStore, method, lambda *_: asyncio.Event().wait())
    async with engine() as llm:
        assert bits((await run_all(llm, [PROMPT, random_prompt(40, seed=1)]))[0]) == stored
        await until_idle(llm)
        assert errors(llm) > 0


async def test_a_load_never_writes_to_a_shared_block(engine, monkeypatch):
    await cold_run(engine, kv_chunk_size=48)
    async with engine(kv_chunk_size=48) as llm:
        await run(llm, PROMPT[:17])
        kv, written = llm._core._runner.kv, []
        monkeypatch.setattr(kv, "scatter", lambda blocks, _: written.append([block >= 0 for block in blocks]))
        await run(llm, PROMPT)
    assert sorted(written) == [[False, True, True], [True, True, True]]


async def test_a_chunk_that_was_stored_corrupt_is_repaired(engine, mock_server):
    mock_server.inject("corrupt", on="put", nth=3)
    _, expected = await cold_run(engine)
    async with engine() as llm:
        result = await run(llm, PROMPT)
    assert (result.num_cached_tokens, bits(result), chunks(llm, "corrupt")) == (32, expected, 1)
    assert await cold_run(engine) == (96, expected)


async def test_a_chunk_that_the_store_evicted_is_stored_again(engine, mock_server):
    async with engine(enable_prefix_caching=False) as llm:
        await run(llm, PROMPT)
        await until_idle(llm)
        mock_server.evict(list(mock_server.chunks)[4])
        assert (await run(llm, PROMPT)).num_cached_tokens == 64
    assert (await cold_run(engine))[0] == 96


async def test_a_note_that_the_store_has_a_chunk_expires(engine, mock_server, monkeypatch):
    monkeypatch.setattr(health, "NOTE_SECONDS", 0)
    async with engine() as llm:
        for _ in range(2):
            mock_server.evict()
            await run(llm, PROMPT)
            await until_idle(llm)
            assert len(mock_server.chunks) == 6


async def test_a_stalled_load_holds_up_no_other_request(engine, stored, mock_server, monkeypatch):
    monkeypatch.setattr(health, "CALL_SECONDS", NEVER)
    stall = mock_server.inject("stall", on="get")
    async with engine() as llm:
        waiting = asyncio.create_task(run(llm, PROMPT))
        await mock_server.until(lambda: stall.hits == offloader.PARALLEL_LOADS)
        assert (await run(llm, random_prompt(50, seed=1))).finished
        assert not waiting.done()
        stall.clear()
        assert ((await waiting).num_cached_tokens, bits(await waiting)) == (96, stored)


async def test_aborts_during_a_load_that_never_ends_free_every_block(engine, stored, mock_server, monkeypatch):
    monkeypatch.setattr(health, "CALL_SECONDS", NEVER)
    stall = mock_server.inject("stall", on="get", at=0.5)
    async with engine(num_gpu_blocks_override=7) as llm:
        for round_ in range(1, 51):
            stream = await llm.add_request(PROMPT, GREEDY)
            await mock_server.until(lambda round_=round_: stall.hits == round_ * offloader.PARALLEL_LOADS)
            stream.close()
            assert (await outputs(stream))[-1].outputs[0].finish_reason == "abort"
            assert errors(llm) == 0
        await until_idle(llm)
        stall.clear()
        assert bits(await run(llm, PROMPT)) == stored


async def test_an_aborted_load_keeps_its_blocks_until_its_scatter_is_over(engine, stored, monkeypatch):
    monkeypatch.setattr(offloader, "PARALLEL_LOADS", 1)
    async with engine() as llm:
        loop, order = asyncio.get_running_loop(), []
        kv, pool = llm._core._runner.kv, llm._core.scheduler.blocks
        released, release = threading.Event(), pool.release

        def scatter(*_):
            loop.call_soon_threadsafe(stream.close)
            order.append("released under the scatter" if released.wait(0.5) else "scattered")

        monkeypatch.setattr(kv, "scatter", scatter)
        monkeypatch.setattr(pool, "release", lambda blocks: (released.set(), release(blocks)))
        stream = await llm.add_request(PROMPT, GREEDY)
        await until(lambda: order and released.is_set())
    assert order == ["scattered"]


async def test_blocks_are_not_reused_before_their_copy_is_made(engine, reference):
    other = random_prompt(100, seed=1)
    async with engine(num_gpu_blocks_override=7) as llm:
        with gated(llm._core._runner.kv, "gather"):
            await run(llm, PROMPT)
            second = await llm.add_request(other, GREEDY)
            await asyncio.sleep(0)
            assert metric(llm, "vllm:num_requests_waiting") == 1
        await outputs(second)
    assert [await cold_run(engine, prompt) for prompt in (PROMPT, other)] == [
        (96, expected) for expected in await reference(PROMPT, other)
    ]


async def test_slow_stores_hold_no_blocks(engine, reference, mock_server, monkeypatch):
    monkeypatch.setattr(health, "CALL_SECONDS", NEVER)
    prompts = [random_prompt(50, seed) for seed in range(6)]
    stall = mock_server.inject("stall", on="put")
    async with engine(num_gpu_blocks_override=8) as llm:
        await run_all(llm, prompts)
        stall.clear()
    async with engine() as llm:
        assert [bits(result) for result in await run_all(llm, prompts)] == await reference(*prompts)
        assert sources(llm)[2] == 6 * 48


async def test_a_full_queue_drops_and_a_stuck_store_cannot_stop_shutdown(engine, mock_server, monkeypatch):
    monkeypatch.setattr(health, "CALL_SECONDS", NEVER)
    monkeypatch.setattr(offloader, "QUEUE_BYTES", 0)
    monkeypatch.setattr(offloader, "QUEUE_CHUNKS", 2)
    mock_server.inject("stall", on="put")
    for on_the_loop in (True, False):
        llm = engine()
        await run(llm, PROMPT)
        assert chunks(llm, "dropped") == 4
        if on_the_loop:
            await llm.aclose(timeout=0.05)
        else:
            llm.shutdown(timeout=0.05)
        assert (chunks(llm, "dropped"), metric(llm, "asyncllm:kv_store_queued_bytes")) == (6, 0)


async def test_chunks_that_found_no_room_are_stored_as_the_answer_grows(engine, mock_server, monkeypatch):
    monkeypatch.setattr(offloader, "QUEUE_BYTES", 0)
    monkeypatch.setattr(offloader, "QUEUE_CHUNKS", 2)
    async with engine() as llm:
        await llm.add_request(PROMPT, ENDLESS)
        await mock_server.until(lambda: len(mock_server.chunks) >= 6)
    assert (await cold_run(engine))[0] == 96


@pytest.mark.parametrize("how", ["aclose", "shutdown"])
async def test_closing_flushes_past_a_put_that_is_stuck(engine, mock_server, monkeypatch, how):
    monkeypatch.setattr(health, "CALL_SECONDS", NEVER)
    stall = mock_server.inject("stall", on="put", nth=1, at=0.5)
    llm = engine()
    expected = bits(await run(llm, PROMPT))
    await mock_server.until(lambda: stall.hits)
    if how == "aclose":
        await llm.aclose()
    else:
        llm.shutdown()
    assert await cold_run(engine) == (96, expected)


async def test_prompt_tokens_are_counted_once_across_preemptions(engine, reference):
    prompts, params = [random_prompt(40, seed) for seed in range(6)], replace(GREEDY, max_tokens=100)
    async with engine(num_gpu_blocks_override=16, enable_prefix_caching=False) as llm:
        results = await run_all(llm, prompts, params)
        assert min(metric(llm, "vllm:num_preemptions_total"), chunks(llm, "loaded")) > 0
        assert (sources(llm), metric(llm, "vllm:prompt_tokens_total")) == ((240, 0, 0), 240)
    assert [bits(result) for result in results] == await reference(*prompts, params=params)


async def test_nothing_is_left_after_many_requests_aborts_and_faults(engine, reference, mock_server, monkeypatch):
    monkeypatch.setattr(health, "BACK_OFF_SECONDS", (0.001, 0.001))
    rng = random.Random(0)
    prompts = [random_prompt(length, seed) for seed in range(6) for length in (20, 48, 75)]
    expected = await reference(*prompts)
    for kind in ("cut", "corrupt", "evict", "refuse"):
        mock_server.inject(kind, on=("get", "put"), nth=set(rng.sample(range(1, 2000), 40)))

    async def client(plan):
        for index, aborts_after in plan:
            stream = await llm.add_request(prompts[index], GREEDY)
            if aborts_after is None:
                assert bits((await outputs(stream))[-1]) == expected[index]
            else:
                await asyncio.sleep(aborts_after)
                stream.close()

    def plan():
        return [(rng.randrange(len(prompts)), rng.random() / 100 if rng.random() < 0.1 else None) for _ in range(50)]

    async with engine(num_gpu_blocks_override=20) as llm:
        await asyncio.gather(*(client(plan()) for _ in range(8)))
        await until_idle(llm)
        assert min(*sources(llm), errors(llm), chunks(llm, "corrupt")) > 0
        await until(lambda: not metric(llm, "asyncllm:pool_live_blocks", pool="host"))
        core, remote = llm._core, llm._remote
        assert not any((core._requests, core._answers, llm._tokenizing, remote._progress, remote._loads))
