"""Whole engines for models with windows, on prompts far past them. Freed blocks are NaN throughout."""

import asyncio
import json
import logging
from dataclasses import replace
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from asyncllm import AsyncLLM
from asyncllm.cli.main import app
from asyncllm.connectors.stores.disk.store import DiskStore
from asyncllm.types.errors import StartupError, VLLMValidationError
from tests.engine.helpers import (
    GREEDY,
    bits,
    chunks,
    metric,
    random_prompt,
    run,
    run_all,
    store_metric,
    until,
    until_idle,
)
from tests.engine.scheduling.test_speculation import drafts, foretell
from tests.servers import CLOSED_ADDRESS
from tests.windowed import poison, write_model

pytestmark = pytest.mark.usefixtures("certain_hits")
every_model = pytest.mark.parametrize("name", ["gemma3", "mistral", "gemma4"])

CHUNK = 64
DOCUMENT = random_prompt(340)  # five chunks, a tail of one block, and four tokens
STORED = 336
FULL, WINDOW = 0, 1  # the parts


@pytest.fixture
def name():
    return "gemma3"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def engine(name, tmp_path, folder, tune):
    usual = write_model(tmp_path / "model", name) | {"kv_store": folder.as_uri(), "kv_chunk_size": CHUNK}
    return lambda **args: poison(AsyncLLM(**usual | {"_tuning": tune.tuning} | args))


async def cold(engine, prompt=DOCUMENT, **args):
    """How many tokens a new engine loads. Its answer must be that of one with no cache."""
    async with engine(**args) as llm:
        result = await run(llm, prompt)
        await until_idle(llm)
        uncached = replace(GREEDY, skip_reading_prefix_cache=True, skip_writing_prefix_cache=True)
        assert bits(result) == bits(await run(llm, prompt, uncached))
        assert store_metric(llm, "hit_tokens_total") == result.num_cached_tokens
    return result.num_cached_tokens


def file_of(llm, folder, part, index):
    offload = llm._engine.offload
    key = offload.format.keys(DOCUMENT, None).of(range(index * CHUNK, (index + 1) * CHUNK), offload.layout.parts[part])
    (path,) = folder.glob(f"*{key.hex()}.chunk")
    return path


@every_model
async def test_the_same_bits_alone_batched_chunked_preempted_speculated_and_from_the_local_cache(engine):
    params = replace(GREEDY, max_tokens=90)
    prompts = [DOCUMENT, *(random_prompt(length, length) for length in (1, 16, 41, 42, 120))]
    async with engine(kv_store=None, max_num_seqs=1, speculation=False, enable_prefix_caching=False) as llm:
        alone = await run_all(llm, prompts, params)
    expected = [*map(bits, alone)]
    assert all(one.logprob < 0 for result in alone for row in result.outputs[0].logprobs for one in row.values())

    async with engine(kv_store=None) as llm:
        for cached in 0, STORED:
            results = await run_all(llm, prompts, params)
            assert ([*map(bits, results)], results[0].num_cached_tokens) == (expected, cached)

    # The pool could not hold all of the document.
    for args in {"kv_store": None, "enable_prefix_caching": False}, {"kv_chunk_size": 16}:
        async with engine(max_num_batched_tokens=23, num_gpu_blocks_override=14, **args) as llm:
            foretell(llm, alone)
            assert [*map(bits, await run_all(llm, prompts, params))] == expected
            drafted, accepted = drafts(llm)
            assert drafted > accepted > 0
            assert metric(llm, "vllm:num_preemptions_total") > 0
            await until_idle(llm)


@every_model
async def test_the_reference_back_end_serves_groups_and_their_objects(name, tmp_path, folder):
    args = write_model(tmp_path, name) | {"dtype": "float32", "kv_store": folder.as_uri(), "kv_chunk_size": CHUNK}
    results = []
    for backend, store in ("auto", None), ("reference", args["kv_store"]), ("reference", args["kv_store"]):
        async with AsyncLLM(**args | {"kv_store": store}, backend=backend, num_gpu_blocks_override=20) as llm:
            results.append(await run(llm, DOCUMENT))
    assert [result.num_cached_tokens for result in results] == [0, 0, STORED]
    for result in results:
        assert result.outputs[0].cumulative_logprob == pytest.approx(results[0].outputs[0].cumulative_logprob, abs=1e-4)


@every_model
async def test_the_usual_returns_hit(engine):
    async with engine() as llm:
        answer = (await run(llm, DOCUMENT, replace(GREEDY, max_tokens=100))).outputs[0].token_ids
    assert await cold(engine) == STORED
    assert await cold(engine, DOCUMENT[:200] + random_prompt(9, 1)) == 192
    next_turn = DOCUMENT + answer + random_prompt(20, 2)  # it fills a chunk that it has loaded only the start of
    assert await cold(engine, next_turn) == 432
    assert await cold(engine, next_turn + random_prompt(20, 3)) == 448


async def test_a_window_that_is_shorter_than_a_chunk_is_kept_until_an_answer_fills_that(engine):
    async with engine(kv_chunk_size=256, enable_prefix_caching=False) as llm:
        answer = (await run(llm, DOCUMENT[:200], replace(GREEDY, max_tokens=60))).outputs[0].token_ids
    assert await cold(engine, DOCUMENT[:200] + answer, kv_chunk_size=256) == 256


async def test_the_same_bits_from_each_store(engine, each_store):
    kept = 320 if each_store == "plain://" else STORED
    assert [await cold(engine, kv_store=each_store) for _ in range(2)] == [0, kept]


async def test_the_same_bits_from_a_store_that_is_shared_with_vllm(engine, mock_server):
    args = {"kv_store": mock_server.url, "kv_share_with_vllm": True, "kv_hash_algorithm": "sha256"}
    assert [await cold(engine, **args) for _ in range(2)] == [0, 320]


@pytest.mark.parametrize("name", ["gemma4"])
async def test_layers_of_different_shapes_go_to_a_store_of_whole_chunks_but_not_to_vllm(engine, plain_store):
    assert [await cold(engine, kv_store=plain_store.url) for _ in range(2)] == [0, 320]
    with pytest.raises(StartupError, match=r"differ in their KV's shape.*kv_share_with_vllm"):
        engine(kv_store=f"lm://{CLOSED_ADDRESS}", kv_share_with_vllm=True, kv_hash_algorithm="sha256")


@pytest.mark.parametrize(("name", "length"), [("gemma3", 340), ("gemma3", 308), ("mistral", 340)])
async def test_a_hit_fills_a_nearer_tier_with_all_that_the_next_hit_needs(engine, folder, length):
    """At 308 tokens the last window lies within the tails."""
    await cold(engine, prompt := DOCUMENT[:length])
    async with engine(kv_store=["mem://", folder.as_uri()]) as llm:
        first = await run(llm, prompt)
        await until_idle(llm)
        await llm.reset_prefix_cache()
        read = store_metric(llm, "bytes_total", direction="read", tier=folder.as_uri())
        second = await run(llm, prompt)
        assert (second.cached_tokens_by_tier, bits(second)) == ({"local": 0, "mem://": length - 4}, bits(first))
        assert store_metric(llm, "bytes_total", direction="read", tier=folder.as_uri()) == read > 0
        assert chunks(llm, "dropped") == 0


@pytest.mark.parametrize("fault", ["missing", "corrupt"])
@pytest.mark.parametrize(("part", "index", "loaded"), [(WINDOW, 4, 272), (WINDOW, 2, STORED), (FULL, 2, 272)])
async def test_a_lost_object_is_computed_from_the_window_before_it(engine, folder, fault, part, index, loaded):
    async with engine() as llm:
        await llm.prefetch(DOCUMENT)
        path = file_of(llm, folder, part, index)
    path.unlink() if fault == "missing" else path.write_bytes(path.read_bytes()[::-1])
    assert [await cold(engine) for _ in range(2)] == [loaded, STORED]


async def test_a_damaged_window_comes_from_the_next_tier(engine, folder, mock_server):
    async with engine(kv_store=[folder.as_uri(), mock_server.url]) as llm:
        await llm.prefetch(DOCUMENT)
        path = file_of(llm, folder, WINDOW, 4)
    path.write_bytes(path.read_bytes()[::-1])
    assert await cold(engine, kv_store=[folder.as_uri(), mock_server.url]) == STORED


async def test_a_stalled_store_holds_no_block_and_an_aborted_load_leaks_none(engine, mock_server, tune):
    tune(queue_bytes=0, queue_chunks=1, call_seconds=1000)
    await cold(engine, kv_store=mock_server.url)
    mock_server.inject("stall", on="put")
    mock_server.inject("stall", on="get", nth=3)
    async with engine(kv_store=mock_server.url, num_gpu_blocks_override=14) as llm:
        await run(llm, random_prompt(400, 1))
        assert store_metric(llm, "backlog_bytes") > 0
        loading = asyncio.create_task(run(llm, DOCUMENT))
        await until(lambda: chunks(llm, "loaded") >= 6)
        loading.cancel()
        await until(lambda: not metric(llm, "vllm:kv_cache_usage_perc"))
        await llm.aclose(timeout=0)


async def test_a_slow_store_gets_no_block_that_was_reused_after_it_left_the_window(engine, tune):
    """The queue has room for one object, and its first put waits until the prompt is computed."""
    tune(queue_bytes=0, queue_chunks=0, call_seconds=1000)
    computed, put = asyncio.Event(), DiskStore.put

    async def slow_put(*args):
        await computed.wait()
        await put(*args)

    with patch.object(DiskStore, "put", slow_put):
        async with engine(num_gpu_blocks_override=14, max_num_batched_tokens=32) as llm:
            async for _ in llm.generate(DOCUMENT, replace(GREEDY, max_tokens=150)):
                computed.set()
            await until_idle(llm)
            assert chunks(llm, "dropped") > 0
    assert await cold(engine, DOCUMENT[:200]) < 192


async def test_prefetch_mends_the_last_window_and_fills_a_store_of_whole_chunks(engine, folder, plain_store):
    async with engine() as llm:
        assert await llm.prefetch(DOCUMENT) == 5
        sound = (path := file_of(llm, folder, WINDOW, 4)).read_bytes()
        path.write_bytes(sound[::-1])
        assert (await llm.prefetch(DOCUMENT), path.read_bytes()) == (5, sound)
    async with engine(kv_store=[folder.as_uri(), plain_store.url]) as llm:
        assert await llm.prefetch(DOCUMENT) == 5
    assert await cold(engine, kv_store=plain_store.url) == 320


async def test_the_catalog_counts_a_token_once_and_a_salt_is_erased_from_every_part(engine, folder):
    prompt = {"prompt_token_ids": DOCUMENT, "cache_salt": "hers"}
    async with engine() as llm:
        await llm.prefetch(prompt)
        listed = await asyncio.to_thread(CliRunner().invoke, app, ["cache", "ls", folder.as_uri(), "--json"])
        assert [json.loads(listed.output)["total"][field] for field in ("objects", "tokens")] == [12, STORED]
        assert await llm.reset_prefix_cache(cache_salt="hers")
        assert (list(folder.glob("*.chunk")), llm._core.scheduler.blocks._index) == ([], {})


async def test_the_limit_on_a_prompt_the_log_and_the_metrics_say_what_the_pool_can_hold(engine, caplog):
    """Two full layers and five with a window make four groups, and a window takes four blocks."""
    with caplog.at_level(logging.INFO):
        llm = engine(kv_store=None, num_gpu_blocks_override=10)
    async with llm:
        assert "for 160 tokens" in caplog.text
        assert "5 of the 7 layers with KV free it as it leaves their window, so a sequence may have 448" in caplog.text
        (info,) = (one for one in llm.registry.collect() if one.name == "vllm:cache_config_info")
        assert info.samples[0].labels["num_gpu_blocks"] == "10"
        assert len((await run(llm, random_prompt(446))).outputs[0].token_ids) == 3
        with pytest.raises(VLLMValidationError, match="holds 448"):
            await run(llm, random_prompt(449))


async def test_gemma_3s_windows_at_16384_tokens_take_under_30_percent_of_the_memory_and_of_a_hits_bytes(tmp_path):
    pattern = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "sliding_window": 1024}
    args = write_model(tmp_path, "gemma3", max_position_embeddings=32768, **pattern)
    prompt, results, shares = random_prompt(16384), [], {}
    whole_bytes = 16384 * 6 * 2 * 16 * 2  # layers, keys and values, their width, and bfloat16
    async with AsyncLLM(**args, kv_store=(store := (tmp_path / "kv").as_uri())) as llm:
        await llm.prefetch(prompt)  # not measured, since how long a copy holds its blocks depends on the threads
    for run_name, kv_store in ("computed", None), ("loaded", store):
        async with AsyncLLM(**args, kv_store=kv_store) as llm:
            pool, peak = poison(llm)._core.scheduler.blocks, [0]

            def take(*args, take=pool.take, pool=pool, peak=peak, **options):
                blocks = take(*args, **options)
                peak[0] = max(peak[0], pool.held)
                return blocks

            pool.take = take
            results.append(await run(llm, prompt))
            await until_idle(llm)
            shares[run_name] = peak[0] * llm._core._executor.runner.kv.layout.block_bytes / whole_bytes
            shares["read"] = store_metric(llm, "bytes_total", direction="read") / whole_bytes
    assert (bits(results[1]), results[1].num_cached_tokens) == (bits(results[0]), 16383)
    assert all(1 / 6 < share <= 0.3 for share in shares.values()), shares
