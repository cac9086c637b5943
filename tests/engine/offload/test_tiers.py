"""Several stores, and what an operator or a request may ask of them."""

import asyncio
import socket
import threading
from dataclasses import replace

import pytest

from asyncllm import AsyncEngineArgs, CacheReset, EngineDeadError, SamplingParams, StartupError, VLLMValidationError
from asyncllm.mocks import MockLmcacheServer
from tests.engine.helpers import (
    GREEDY,
    NEVER,
    PROMPT,
    bits,
    chunks,
    cold_run,
    errors,
    metric,
    random_prompt,
    run,
    run_all,
    run_and_store,
    sources,
    store_metric,
    until,
    until_idle,
)


@pytest.fixture
def near():
    with MockLmcacheServer() as server:
        yield server


@pytest.fixture
def tiered(engine, near, mock_server):
    return lambda **args: engine(kv_store=[near.url, mock_server.url], **args)


def hit_tokens(llm, *servers):
    return [store_metric(llm, "hit_tokens_total", tier=server.url) for server in servers]


@pytest.mark.usefixtures("certain_hits")
async def test_a_hit_fills_the_nearer_tier_which_then_serves_it(tiered, stored, near, mock_server):
    async with tiered() as llm:
        assert (bits(await run(llm, PROMPT)), hit_tokens(llm, near, mock_server)) == (stored, [0, 96])
    assert (near.chunks, len(mock_server.seen("put"))) == (mock_server.chunks, 6)
    near.evict(next(iter(near.chunks)))
    async with tiered() as llm:
        assert (bits(await run(llm, PROMPT)), hit_tokens(llm, near, mock_server)) == (stored, [80, 16])
    size = len(next(iter(near.chunks.values())))
    moved = [store_metric(llm, "bytes_total", tier=near.url, direction=way) for way in ("read", "write")]
    assert (moved, store_metric(llm, "call_seconds_count", tier=near.url, call="get")) == ([5 * size, size], 5)


@pytest.mark.usefixtures("certain_hits")
async def test_a_farther_tier_supplies_and_repairs_a_chunk_that_is_corrupt_in_a_nearer(tiered, near, mock_server):
    near.inject("corrupt", on="put", nth=2)
    expected = await run_and_store(tiered)
    assert near.chunks != mock_server.chunks
    assert await cold_run(tiered) == (96, expected)
    assert near.chunks == mock_server.chunks


@pytest.mark.parametrize("command", ["exist", "get"])
@pytest.mark.usefixtures("certain_hits")
async def test_a_stalled_near_tier_holds_up_no_read_of_a_farther(tiered, stored, near, mock_server, tune, command):
    await cold_run(tiered)
    tune(call_seconds=NEVER, hedge_share=1e-4)
    stall = near.inject("stall", on=command)
    async with tiered() as llm, asyncio.timeout(30):
        assert (bits(await run(llm, PROMPT)), hit_tokens(llm, near, mock_server)) == (stored, [0, 96])
        stall.clear()


async def test_a_stalled_tier_with_a_full_queue_holds_up_no_write_to_another(tiered, near, mock_server, tune):
    tune(call_seconds=NEVER, queue_bytes=0, queue_chunks=6)
    stall = near.inject("stall", on="put")
    async with tiered() as llm:
        for seed in range(3):
            await run(llm, random_prompt(100, seed))
            await until(lambda: not store_metric(llm, "queued_bytes", tier=mock_server.url))
        assert (len(mock_server.chunks), metric(llm, "asyncllm_pool_live_blocks", pool="host")) == (18, 6)
        stall.clear()
    assert near.chunks == mock_server.chunks


async def test_a_store_whose_constructor_raises_fails_no_request(engine, reference, monkeypatch):
    monkeypatch.setattr("asyncllm.connectors.stores.lmcache_tcp.store.LmcacheTcpStore.__init__", lambda *_, **__: 1 / 0)
    async with engine() as llm:
        assert [bits(await run(llm, PROMPT))] == await reference(PROMPT)
        assert errors(llm)


@pytest.mark.usefixtures("certain_hits")
async def test_the_write_budget_caps_lm_and_no_other_store(engine, stored, mock_server):
    size = len(next(iter(mock_server.chunks.values())))
    async with engine(kv_store=["mem://", mock_server.url], kv_write_budget_bytes=10 * size + 1) as llm:
        for seed in range(1, 6):
            await run(llm, random_prompt(100, seed))
            await until_idle(llm)
        assert (len(mock_server.chunks), chunks(llm, "dropped"), chunks(llm, "stored", tier="mem://")) == (16, 20, 30)
        assert (await run(llm, PROMPT)).num_cached_tokens == 96


@pytest.mark.usefixtures("certain_hits")
async def test_a_store_that_evicts_gives_plain_misses_and_its_later_chunks_are_used(engine, stored, mock_server):
    size = len(next(iter(mock_server.chunks.values())))
    async with engine(kv_store=f"mem://?max_size={4 * size}", enable_prefix_caching=False) as llm:
        await run(llm, PROMPT)
        await until_idle(llm)
        result = await run(llm, PROMPT)
    assert (result.num_cached_tokens, bits(result), errors(llm)) == (64, stored, 0)


@pytest.mark.usefixtures("certain_hits")
async def test_requests_that_arrive_together_load_their_prefix_once(engine, stored, reference, mock_server):
    prompts = [PROMPT[:96] + random_prompt(5, seed) for seed in range(1, 9)]
    async with engine() as llm:
        assert [bits(result) for result in await run_all(llm, prompts)] == await reference(*prompts)
        assert (sources(llm), len(mock_server.seen("get"))) == ((8 * 5, 7 * 96, 96), 6)


@pytest.mark.usefixtures("certain_hits")
async def test_a_producer_only_stores_and_a_consumer_only_loads(engine, stored, mock_server):
    other = random_prompt(100, seed=1)
    assert await cold_run(engine, kv_role="kv_producer") == (0, stored)
    assert await cold_run(engine, kv_role="kv_consumer") == (96, stored)
    for role, held in (("kv_consumer", 6), ("kv_producer", 12)):
        await cold_run(engine, other, kv_role=role)
        assert len(mock_server.chunks) == held


@pytest.mark.usefixtures("certain_hits")
async def test_a_request_may_skip_reading_or_writing(tiered, stored, near):
    async with tiered() as llm:
        unwritten = await run(llm, PROMPT, replace(GREEDY, skip_writing_prefix_cache=True))
        await until_idle(llm)
        assert (bits(unwritten), sources(llm), near.chunks) == (stored, (4, 0, 96), {})
        await run(llm, PROMPT)
        assert sources(llm) == (8, 0, 192)
        unread = await run(llm, PROMPT, replace(GREEDY, skip_reading_prefix_cache=True))
        assert (bits(unread), unread.num_cached_tokens) == (stored, 0)
    with pytest.raises(VLLMValidationError, match="skip_writing_prefix_cache must be True, False or None"):
        SamplingParams(skip_writing_prefix_cache="no")


@pytest.mark.usefixtures("certain_hits")
async def test_prefetch_returns_once_every_tier_has_more_chunks_than_a_queue_takes(tiered, near, mock_server, tune):
    tune(queue_bytes=0, queue_chunks=2)
    mock_server.inject("delay", on="put", seconds=0.01)
    async with tiered() as llm:
        assert (await llm.prefetch(PROMPT), len(near.chunks), len(mock_server.chunks)) == (6, 6, 6)
        before = sources(llm)
        assert (await llm.prefetch(PROMPT), await llm.prefetch(PROMPT[:15]), sources(llm)) == (6, 0, before)
        near.evict()
        assert (await llm.prefetch(PROMPT), len(near.chunks)) == (6, 6)
    assert (await cold_run(tiered))[0] == 96


async def test_prefetch_counts_only_what_every_tier_has(tiered, near, mock_server, tune):
    tune(back_off_seconds=(0.001, 0.001))
    async with tiered() as llm:
        assert await llm.prefetch(PROMPT[:32]) == 2
        near.inject("refuse", on="put")
        assert await llm.prefetch(PROMPT[:64]) == 2
        near.stop()
        assert (await llm.prefetch(PROMPT), len(mock_server.chunks)) == (0, 6)


async def test_prefetch_is_refused_where_it_can_do_nothing_and_ends_with_the_engine(engine, mock_server, tune):
    for args in ({"kv_store": None}, {"kv_role": "kv_consumer"}):
        async with engine(**args) as llm:
            with pytest.raises(VLLMValidationError, match="prefetch needs a kv_store"):
                await llm.prefetch(PROMPT)
    tune(call_seconds=NEVER)
    stall, llm = mock_server.inject("stall", on="put"), engine()
    waiting = asyncio.create_task(llm.prefetch(PROMPT))
    await mock_server.until(lambda: stall.hits)
    await llm.aclose(timeout=0)
    with pytest.raises(EngineDeadError):
        await waiting


@pytest.mark.usefixtures("certain_hits")
async def test_a_reset_says_which_tiers_it_cleared(engine, mock_server):
    async with engine(kv_store=["mem://", mock_server.url]) as llm:
        await llm.prefetch(PROMPT)
        assert await llm.reset_prefix_cache() == CacheReset(True, ("local",), ("mem://", mock_server.url))
        await run(llm, PROMPT)
        reset = await llm.reset_prefix_cache(reset_connector=True)
        assert (bool(reset), reset.cleared, reset.kept) == (False, ("local", "mem://"), (mock_server.url,))
        await run(llm, PROMPT)
        assert [store_metric(llm, "hit_tokens_total", tier=name) for name in ("mem://", mock_server.url)] == [96, 96]
    async with engine(kv_store="mem://") as llm:
        assert await llm.reset_prefix_cache(reset_connector=True)


async def test_a_password_reaches_no_log_metric_or_repr(engine, mock_server, caplog):
    url = f"redis://user:hunter2@127.0.0.1:{mock_server.port}"
    mock_server.inject("refuse", on="connect")
    async with engine(kv_store=url) as llm:
        await run(llm, PROMPT)
        seen = f"{list(llm.registry.collect())} {await llm.reset_prefix_cache()} {AsyncEngineArgs('m', kv_store=url)}"
    assert f"redis://127.0.0.1:{mock_server.port} has failed" in caplog.text
    assert "hunter2" not in seen + caplog.text


@pytest.mark.parametrize(
    "args", [{"kv_store": ["mem://", "mem://?max_size=1GB"]}, {"kv_role": "both"}, {"kv_write_budget_bytes": 0}]
)
def test_bad_settings_are_named(engine, args):
    with pytest.raises(StartupError, match=next(iter(args))):
        engine(**args)


async def test_at_start_each_tier_says_whether_it_answered(tiered, near, mock_server, tune, caplog):
    tune(connect_seconds=0.5)
    stall = near.inject("stall", on="health")
    with caplog.at_level("INFO", "asyncllm"):
        await tiered().aclose()
        stall.clear()
        mock_server.stop()
        await tiered().aclose()
    lines = [(record.levelname, record.getMessage()) for record in caplog.records if "KV store" in record.getMessage()]
    answered, unusable = (
        "answered: LMCache's TCP protocol, up to 0.5.6",
        "can't be used, so requests compute until it can",
    )
    assert lines[:3] == [
        ("WARNING", f"KV store {near.url} {unusable}: it did not answer within 0.5 s"),
        ("INFO", f"KV store {mock_server.url} {answered}"),
        ("INFO", f"KV store {near.url} {answered}"),
    ]
    assert lines[3:] == [("WARNING", lines[3][1])]
    assert f"{mock_server.url} {unusable}" in lines[3][1]
    assert "refused" in lines[3][1]


@pytest.mark.usefixtures("certain_hits")
async def test_requests_that_arrive_together_share_lookups_of_a_bounded_size(engine, stored):
    prompts = [*(random_prompt(100, seed) for seed in range(1, 12)), PROMPT]  # with six keys each
    async with engine(kv_role="kv_consumer") as llm:
        results = await run_all(llm, prompts, replace(GREEDY, skip_writing_prefix_cache=True))
        assert store_metric(llm, "call_seconds_count", call="lookup") == 2
    assert [result.num_cached_tokens for result in results] == [0] * 11 + [96]


async def test_a_name_server_that_hangs_does_not_hold_up_the_start(engine, monkeypatch, tune):
    def resolve(*_, flags=0, **__):
        if not flags:
            waits.append(resumed.wait(30))
        raise socket.gaierror

    tune(connect_seconds=0.05)
    resumed, waits = threading.Event(), []
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    llm = engine(kv_store="lm://cache.invalid:1")
    resumed.set()
    await llm.aclose()
    await until(lambda: waits)
    assert waits == [True]
