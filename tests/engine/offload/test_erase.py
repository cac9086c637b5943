"""Erasing one salt from a running engine."""

import asyncio
from dataclasses import replace

import pytest

from asyncllm import CacheReset, LoRARequest, VLLMValidationError
from asyncllm.connectors.store import StoreError
from asyncllm.connectors.stores.memory import MemoryStore
from asyncllm.engine.requests import input_checker
from tests.adapters import write_adapter
from tests.engine.helpers import (
    ENDLESS,
    GREEDY,
    NEVER,
    PROMPT,
    bits,
    chunks,
    gated,
    metric,
    outputs,
    run,
    store_metric,
    until,
    until_idle,
)

pytestmark = pytest.mark.usefixtures("certain_hits")


def salted(salt, prompt=PROMPT):
    return {"prompt_token_ids": prompt, "cache_salt": salt}


async def cached(llm, prompt, **options):
    """How many of its tokens any cache has. Asking changes none."""
    return (await run(llm, prompt, replace(GREEDY, skip_writing_prefix_cache=True), **options)).num_cached_tokens


@pytest.mark.parametrize("secret", [None, "a secret that is long enough"])
async def test_a_salt_goes_from_every_tier_with_its_adapters_and_others_stay(
    engine, tiny_model, tmp_path, monkeypatch, secret
):
    if secret:
        monkeypatch.setenv("ASYNCLLM_KV_SECRET", secret)
    folder, lora = (tmp_path / "kv").as_uri(), LoRARequest("a", 1, str(write_adapter(tmp_path / "a", tiny_model)))
    requests = [(prompt, adapter) for prompt in (salted("gone"), salted("other"), PROMPT) for adapter in (None, lora)]
    async with engine(kv_store=["mem://", folder], kv_chunk_size=64, enable_lora=True) as llm:
        for prompt, adapter in requests:
            await run(llm, prompt, lora_request=adapter)
        await until_idle(llm)
        assert await llm.reset_prefix_cache(cache_salt="gone") == CacheReset(True, ("local", "mem://", folder), ())
        results = [await run(llm, prompt, lora_request=adapter) for prompt, adapter in requests]
        assert [result.cached_tokens_by_tier for result in results] == [{"local": 0}] * 2 + [{"local": 96}] * 4
        await until_idle(llm)
        await llm.reset_prefix_cache()
        assert [await cached(llm, prompt, lora_request=adapter) for prompt, adapter in requests] == [96] * 6


async def test_an_erased_prompt_that_comes_again_is_stored_again(engine):
    async with engine(kv_store="mem://", kv_role="kv_producer", enable_prefix_caching=False) as llm:
        for _ in range(2):
            await run(llm, salted("gone"), replace(GREEDY, max_tokens=1))
            await until_idle(llm)
            await llm.reset_prefix_cache(cache_salt="gone")
        assert chunks(llm, "stored") == 2 * 6


async def test_a_store_that_can_t_delete_or_fails_to_is_named_and_gets_no_more(engine, mock_server, monkeypatch, tune):
    async def fail(*_):
        raise StoreError("no")

    tune(call_seconds=NEVER, queue_bytes=0, queue_chunks=2)
    monkeypatch.setattr(MemoryStore, "erase", fail)
    stall = mock_server.inject("stall", on="put")
    async with engine(kv_store=["mem://", mock_server.url]) as llm:
        for _ in range(2):
            await run(llm, salted("gone"))
        await mock_server.until(lambda: stall.hits)
        assert await llm.reset_prefix_cache(cache_salt="gone") == CacheReset(
            False, ("local",), ("mem://", mock_server.url)
        )
        stall.clear()
    assert len(mock_server.chunks) <= 1  # the one that was on its way


async def test_a_write_that_is_under_way_is_erased_too(engine, monkeypatch):
    began, resume, put = asyncio.Event(), asyncio.Event(), MemoryStore.put

    async def slow_put(*arguments):
        began.set()
        await resume.wait()
        await put(*arguments)

    monkeypatch.setattr(MemoryStore, "put", slow_put)
    async with engine(kv_store="mem://") as llm:
        await run(llm, salted("gone"))
        await began.wait()
        erasing = asyncio.create_task(llm.reset_prefix_cache(cache_salt="gone"))
        for _ in range(20):
            await asyncio.sleep(0)
        resume.set()
        assert await erasing
        await until_idle(llm)
        assert await cached(llm, salted("gone")) == 0


async def test_its_running_and_waiting_requests_end_as_usual_and_leave_nothing(engine):
    params = replace(GREEDY, max_tokens=60)
    async with engine(kv_store="mem://", kv_chunk_size=64, max_num_seqs=1) as llm:
        expected = bits(await run(llm, PROMPT, params))
        streams = [await llm.submit(salted("gone"), params) for _ in range(2)]
        await anext(streams[0])
        assert await llm.reset_prefix_cache(cache_salt="gone")
        assert [bits((await outputs(stream))[-1]) for stream in streams] == [expected] * 2
        await until_idle(llm)
        assert await cached(llm, salted("gone")) == 0


async def test_a_request_that_was_aborted_under_a_step_leaves_nothing(engine):
    async with engine(kv_store=None) as llm:
        with gated(llm._core._executor.runner._program, "run") as gate:
            stream = await llm.submit(salted("gone"), ENDLESS)
            await until(gate.reached.is_set)
            stream.close()
            assert await llm.reset_prefix_cache(cache_salt="gone") == CacheReset(True, ("local",), ())
        await until(lambda: not metric(llm, "vllm:kv_cache_usage_perc"))
        assert await cached(llm, salted("gone")) == 0


@pytest.mark.parametrize("work", ["generate", "prefetch"])
async def test_work_that_the_scheduler_has_not_seen_yet_leaves_nothing(engine, work):
    prompt = {"prompt": "a" * 600, "cache_salt": "gone"}  # long enough to be tokenized on a thread
    async with engine(kv_store="mem://") as llm:
        with gated(input_checker, "check_salt") as gate:
            working = asyncio.create_task(run(llm, prompt) if work == "generate" else llm.prefetch(prompt))
            await until(gate.reached.is_set)
            assert await llm.reset_prefix_cache(cache_salt="gone")
        await working
        await until_idle(llm)
        assert await cached(llm, prompt) == 0


async def test_a_store_with_unlabelled_chunks_is_not_reported_as_cleared(engine, tmp_path, caplog):
    async with engine(kv_store=tmp_path.as_uri()) as llm:
        await llm.prefetch(salted("gone"))
        next(tmp_path.glob("*.label")).unlink()
        assert await llm.reset_prefix_cache(cache_salt="gone") == CacheReset(False, ("local",), (tmp_path.as_uri(),))
    assert len(list(tmp_path.glob("*.chunk"))) == 1
    assert "1 objects with no label" in caplog.text


@pytest.mark.parametrize("salt", ["", 5, "\ud800"])
async def test_a_bad_salt_is_refused_and_erases_nothing(llm, salt):
    await run(llm, PROMPT)
    with pytest.raises(VLLMValidationError, match="cache_salt"):
        await llm.reset_prefix_cache(cache_salt=salt)
    assert await cached(llm, PROMPT) == 96


async def test_the_size_gauge_follows_writes_and_erasure_where_a_store_can_tell(engine, mock_server):
    async with engine(kv_store=["mem://", mock_server.url]) as llm:
        sizes = [metric(llm, "asyncllm_kv_store_size_bytes", tier=name) for name in ("mem://", mock_server.url)]
        assert sizes == [0, None]
        await run(llm, salted("gone"))
        await until_idle(llm)
        await until(lambda: store_metric(llm, "size_bytes") == sum(map(len, mock_server.chunks.values())))
        await llm.reset_prefix_cache(cache_salt="gone")
        assert store_metric(llm, "size_bytes") == 0
