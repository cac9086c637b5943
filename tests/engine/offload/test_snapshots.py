"""Hybrid models and their stores: every tier, every way to lose a part of a hit, and the tools around them."""

import asyncio
import json
import logging
from dataclasses import replace
from unittest.mock import Mock, patch

import pytest
import torch
from typer.testing import CliRunner

from asyncllm import AsyncLLM, LoRARequest
from asyncllm.cli.main import app
from asyncllm.connectors.chunk import TRAILER_SIZE
from asyncllm.connectors.objects import Kind
from asyncllm.connectors.stores.disk.store import DiskStore
from asyncllm.models.spec import ModelSpec
from asyncllm.models.stored import find_model
from asyncllm.ops.host import Memory
from asyncllm.types.errors import StartupError, VLLMValidationError
from asyncllm.worker.memory import PoolSettings, count_blocks
from tests.engine.helpers import (
    GREEDY,
    bits,
    chunks,
    gated,
    metric,
    random_prompt,
    run,
    store_metric,
    until,
    until_idle,
)
from tests.engine.offload.hybrids import TOKEN_BYTES, UNCACHED, checked_run, loaded_by, start
from tests.lmcache_server import real_tcp_server, real_zmq_server
from tests.promises.stored import write_adapter
from tests.servers import CLOSED_ADDRESS

pytestmark = pytest.mark.usefixtures("certain_hits")
both_models = pytest.mark.parametrize("name", ["qwen3_5", "lfm2"])

CHUNK = 64
DOCUMENT = random_prompt(360)
SNAPSHOT = 336  # five chunks and a tail lead up to it
EARLIER = 176  # the snapshot of the document's first 200 tokens, which no rule would lead a reader to
STATE_BYTES, PIECE_TOKENS = 16896, [64, 64, 64, 64, 16]  # of Qwen3.5


@pytest.fixture
def name():
    return "qwen3_5"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def engine(hybrids, name, folder, tune):
    usual = {"kv_store": folder.as_uri(), "kv_chunk_size": CHUNK}
    return lambda **args: start(hybrids[name], **usual | {"_tuning": tune.tuning} | args)


async def cold(engine, prompt=DOCUMENT, **args):
    return await loaded_by(engine(**args), prompt)


async def store_both_snapshots(engine):
    """Returns the engine, closed."""
    async with engine() as llm:
        for prompt in DOCUMENT[:200], DOCUMENT:
            await run(llm, prompt)
    return llm


def file_of(llm, folder, span, part=None):
    (path,) = folder.glob(f"*{llm._engine.offload.format.keys(DOCUMENT, None).of(span, part).hex()}.chunk")
    return path


def piece_files(llm, folder, position=SNAPSHOT):
    offload = llm._engine.offload
    pieces = offload.layout.pieces(offload.grid, keeps_tails=True)
    return [file_of(llm, folder, range(position - 16, position), piece) for piece in pieces]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.chunk")}


def damage(path):
    path.write_bytes(path.read_bytes()[::-1])


async def cache_command(*words):
    result = await asyncio.to_thread(CliRunner().invoke, app, ["cache", *map(str, words)])
    assert result.exit_code == 0, result.output
    return result.output


# Tiers


@both_models
async def test_the_same_bits_from_each_store(engine, each_store):
    kept = 320 if each_store == "plain://" else SNAPSHOT
    assert [await cold(engine, kv_store=each_store) for _ in range(2)] == [0, kept]


@pytest.mark.parametrize("server", [real_tcp_server, real_zmq_server])
async def test_the_same_bits_from_a_real_lmcache_server(hybrids, server):
    with server() as running:
        for name in "qwen3_5", "lfm2":
            engines = (start(hybrids[name], kv_store=running.url, kv_chunk_size=CHUNK) for _ in range(2))
            assert [await loaded_by(llm, DOCUMENT) for llm in engines] == [0, SNAPSHOT]


@both_models
async def test_a_hit_fills_a_nearer_tier_with_all_that_the_next_hit_needs(engine, folder):
    await cold(engine)
    async with engine(kv_store=["mem://", folder.as_uri()]) as llm:
        first = await checked_run(llm, DOCUMENT)
        await until_idle(llm)
        await llm.reset_prefix_cache()
        second = await run(llm, DOCUMENT)
        assert first.cached_tokens_by_tier == {"local": 0, folder.as_uri(): SNAPSHOT}
        assert (second.cached_tokens_by_tier, bits(second)) == ({"local": 0, "mem://": SNAPSHOT}, bits(first))


async def test_a_hit_asks_for_few_snapshots_fetches_one_and_writes_nothing(engine):
    await store_both_snapshots(engine)
    asked, touch = [], DiskStore.touch

    async def record(store, keys):
        asked.extend(key for key in keys if key.kind is Kind.SNAPSHOT)
        return await touch(store, keys)

    async with engine() as llm:
        with patch.object(DiskStore, "touch", record):
            assert (await run(llm, DOCUMENT)).num_cached_tokens == SNAPSHOT
            await until_idle(llm)
        read = (SNAPSHOT + sum(PIECE_TOKENS)) * TOKEN_BYTES + 11 * TRAILER_SIZE
        assert (store_metric(llm, "bytes_total", direction="read"), chunks(llm, "stored")) == (read, 0)
        assert len(set(asked)) == 4 + 4  # four positions, and the other pieces of the one that is refreshed


async def test_a_local_hit_writes_again_what_the_store_has_lost(engine, folder):
    async with engine() as llm:
        await checked_run(llm, DOCUMENT)
        for path in folder.glob("*.chunk"):
            path.unlink()
        assert (await checked_run(llm, DOCUMENT)).cached_tokens_by_tier == {"local": SNAPSHOT}
    assert await cold(engine) == SNAPSHOT


@both_models
@pytest.mark.parametrize("prefix_caching", [True, False])
async def test_a_next_turn_that_keeps_the_answer_resumes_behind_it(engine, prefix_caching):
    async with engine(enable_prefix_caching=prefix_caching) as llm:
        answer = (await run(llm, DOCUMENT, replace(GREEDY, max_tokens=100))).outputs[0].token_ids
    for prompt, loaded in (DOCUMENT + answer + random_prompt(20, 1), 448), (DOCUMENT, SNAPSHOT):
        assert await cold(engine, prompt, enable_prefix_caching=prefix_caching) == loaded


async def test_a_shutdown_flushes_the_snapshots_of_a_prompt_and_of_the_answer_that_it_cuts_short(engine, tune):
    """The queue has room for one object, and no put gets through before the shutdown."""
    tune(queue_bytes=0, queue_chunks=0, call_seconds=1000)
    llm = engine()
    with patch.object(DiskStore, "put", lambda *_: asyncio.Event().wait()):
        stream = llm.generate(DOCUMENT, replace(GREEDY, max_tokens=1500))
        while len((await anext(stream)).outputs[0].token_ids) < 50:
            pass
    sequence = llm._core.scheduler.running[0]
    await llm.aclose()
    assert await cold(engine) == SNAPSHOT
    assert await cold(engine, sequence.tokens + random_prompt(20, 1)) >= 400


async def test_each_role_does_only_its_half(engine, folder):
    assert (await cold(engine, kv_role="kv_consumer"), contents(folder)) == (0, {})
    assert [await cold(engine, kv_role="kv_producer") for _ in range(2)] == [0, 0]
    stored = contents(folder)
    assert await cold(engine, DOCUMENT + random_prompt(100, 1), kv_role="kv_consumer") == SNAPSHOT
    assert contents(folder) == stored


async def test_a_snapshot_that_a_cap_or_a_budget_cuts_short_is_a_miss(engine, folder, mock_server):
    room = 3 * (CHUNK * TOKEN_BYTES + TRAILER_SIZE)
    prompt = DOCUMENT[:90]
    for args in (
        {"kv_store": f"{folder.as_uri()}?max_size={room}"},
        {"kv_store": mock_server.url, "kv_write_budget_bytes": room},
    ):
        assert await cold(engine, prompt, **args) == 0
        assert await cold(engine, prompt, **args | {"kv_role": "kv_consumer"}) == 0
    assert 0 < sum(map(len, contents(folder).values())) <= room
    assert 0 < sum(len(entry.value) for entry in mock_server._state.entries.values()) <= room


# Faults


def lose_snapshot(pieces, kv):
    for path in pieces:
        path.unlink()


def swap_pieces(pieces, kv):
    first, second = (path.read_bytes() for path in pieces[:2])
    pieces[0].write_bytes(second)
    pieces[1].write_bytes(first)


FAULTS = {
    "kv without its snapshot": lose_snapshot,
    "a snapshot without the kv just before it": lambda pieces, kv: kv.unlink(),
    "damaged kv": lambda pieces, kv: damage(kv),
    "a missing first piece": lambda pieces, kv: pieces[0].unlink(),
    "a missing last piece": lambda pieces, kv: pieces[-1].unlink(),
    "a damaged piece": lambda pieces, kv: damage(pieces[2]),
    "more damaged pieces than are fetched at once": lambda pieces, kv: [*map(damage, pieces)],
    "a short piece": lambda pieces, kv: pieces[2].write_bytes(pieces[2].read_bytes()[:-1]),
    "pieces under each other's keys": swap_pieces,
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_hit_falls_back_to_the_latest_whole_point_and_heals_the_store(engine, folder, fault):
    llm = await store_both_snapshots(engine)
    sound = contents(folder)
    FAULTS[fault](piece_files(llm, folder), file_of(llm, folder, range(320, SNAPSHOT)))
    assert await cold(engine) == EARLIER
    assert sound.items() <= contents(folder).items()
    assert await cold(engine) == SNAPSHOT


async def test_a_piece_of_another_snapshot_is_a_miss(engine, folder):
    llm = await store_both_snapshots(engine)
    piece_files(llm, folder)[1].write_bytes(piece_files(llm, folder, EARLIER)[1].read_bytes())
    assert [await cold(engine) for _ in range(2)] == [EARLIER, SNAPSHOT]


async def test_a_damaged_snapshot_is_made_again_by_a_prompt_that_only_passes_it(engine, folder):
    llm = await store_both_snapshots(engine)
    damage(piece_files(llm, folder, EARLIER)[0])
    assert await cold(engine, DOCUMENT[:260] + random_prompt(100, 1)) == 0
    assert await cold(engine, DOCUMENT[:200]) == EARLIER


async def test_a_gap_in_the_kv_is_computed_from_the_snapshot_before_it(engine, folder):
    llm = await store_both_snapshots(engine)
    file_of(llm, folder, range(192, 256)).unlink()
    assert [await cold(engine) for _ in range(2)] == [SNAPSHOT - (256 - EARLIER), SNAPSHOT]


async def test_a_damaged_piece_comes_from_the_next_tier_and_is_replaced(engine, folder, mock_server):
    async with engine(kv_store=(stores := [folder.as_uri(), mock_server.url])) as llm:
        await checked_run(llm, DOCUMENT)
    damage(piece_files(llm, folder)[1])
    assert [await cold(engine, kv_store=stores), await cold(engine)] == [SNAPSHOT, SNAPSHOT]


async def test_a_dead_or_stalled_store_costs_a_recompute_and_holds_no_block(engine, mock_server, monkeypatch, tune):
    await cold(engine, kv_store=mock_server.url)
    monkeypatch.delenv("ASYNCLLM_KV_GRACE_MS")
    tune(call_seconds=1000)
    mock_server.inject("stall", on="get")
    for url in f"lm://{CLOSED_ADDRESS}", mock_server.url:
        async with engine(kv_store=url, kv_role="kv_consumer") as llm:
            result = await run(llm, DOCUMENT)
            await until(lambda: not metric(llm, "vllm:kv_cache_usage_perc"))
            expected = await run(llm, DOCUMENT, replace(GREEDY, **UNCACHED))
            assert (result.num_cached_tokens, bits(result)) == (0, bits(expected))
            await llm.aclose(timeout=0)


async def test_an_abort_frees_the_pieces_that_have_been_loaded(engine, mock_server, tune):
    tune(call_seconds=1000)
    await cold(engine, kv_store=mock_server.url)
    mock_server.inject("stall", on="get", nth=3)
    async with engine(kv_store=mock_server.url) as llm:
        loading = asyncio.create_task(run(llm, DOCUMENT))
        await until(lambda: chunks(llm, "loaded") == 10)
        loading.cancel()
        await until(lambda: not metric(llm, "vllm:kv_cache_usage_perc"))
        await llm.aclose(timeout=0)


# Who may read a snapshot


async def test_salts_and_adapters_keep_snapshots_apart(engine, tmp_path):
    """Each has to store a snapshot of its own, as none of the others' has its key."""
    shapes = {"model.layers.0.mlp.down_proj": (32, 64)}
    adapter = LoRARequest("any", 1, str(write_adapter(tmp_path / "adapter", shapes)))
    cases = [(None, None), ("hers", None), (None, adapter), ("hers", adapter)]
    for expected in 0, SNAPSHOT:
        async with engine(enable_lora=True) as llm:
            for salt, lora in cases:
                prompt, before = {"prompt_token_ids": DOCUMENT, "cache_salt": salt}, chunks(llm, "stored")
                assert (await checked_run(llm, prompt, lora_request=lora)).num_cached_tokens == expected
                assert chunks(llm, "stored") - before == (0 if expected else 12)


async def test_a_stored_piece_has_nothing_but_the_state(engine, folder):
    """The pool's blocks start as NaN, and the buffers as what earlier objects have left in them."""
    async with engine() as llm:
        await checked_run(llm, DOCUMENT)
    payload = b"".join(path.read_bytes()[:-TRAILER_SIZE] for path in piece_files(llm, folder))
    state = torch.frombuffer(bytearray(payload[:STATE_BYTES]), dtype=torch.float32)
    assert state.isfinite().all()
    assert state.count_nonzero() == len(state)
    assert payload[STATE_BYTES:] == bytes(sum(PIECE_TOKENS) * TOKEN_BYTES - STATE_BYTES)


@pytest.mark.parametrize(("name", "loaded"), [("qwen3_5", 0), ("like_4b", 320)])
async def test_another_block_size_hits_only_if_the_last_piece_has_the_same_size(engine, loaded):
    await cold(engine, DOCUMENT[:340], kv_chunk_size=256)
    assert await cold(engine, block_size=32, kv_chunk_size=256) == loaded


@both_models
async def test_the_reference_back_end_resumes_from_the_kernels_snapshot(engine, hybrids, name, folder):
    async with engine(dtype="float32") as llm:
        computed = await run(llm, DOCUMENT)
    args = {"kv_store": folder.as_uri(), "kv_chunk_size": CHUNK, "num_gpu_blocks_override": 80}
    async with AsyncLLM(hybrids[name], dtype="float32", backend="reference", max_model_len=2048, **args) as llm:
        loaded = await run(llm, DOCUMENT)
    assert loaded.num_cached_tokens == SNAPSHOT
    assert loaded.outputs[0].cumulative_logprob == pytest.approx(computed.outputs[0].cumulative_logprob, abs=1e-4)


# Prefetching, listing and erasing


@pytest.mark.parametrize(("length", "hit"), [(360, SNAPSHOT), (384, 368), (330, 304), (20, 0)])
async def test_prefetch_stores_what_a_hit_needs_in_each_kind_of_tier(engine, folder, plain_store, length, hit):
    prompt = random_prompt(length)
    async with engine() as llm:
        assert await llm.prefetch(prompt) == length // CHUNK
    async with engine(kv_store=[folder.as_uri(), plain_store.url]) as llm:
        assert await llm.prefetch(prompt) == length // CHUNK
    assert await cold(engine, prompt) == hit
    assert await cold(engine, prompt, kv_store=plain_store.url) == hit - hit % CHUNK


@pytest.mark.parametrize("fault", ["kv without its snapshot", "damaged kv", "a damaged piece"])
async def test_prefetch_mends_a_snapshot(engine, folder, fault):
    async with engine() as llm:
        await llm.prefetch(DOCUMENT)
        sound = contents(folder)
        for is_cached in True, False:
            FAULTS[fault](piece_files(llm, folder), file_of(llm, folder, range(320, SNAPSHOT)))
            if not is_cached:
                await llm.reset_prefix_cache()
            assert await llm.prefetch(DOCUMENT) == 5
            assert sound.items() <= contents(folder).items()


async def test_prefetch_counts_nothing_if_the_pool_has_no_room_for_a_snapshot(engine):
    async with engine(num_gpu_blocks_override=23 + 17) as llm:
        assert await llm.prefetch(DOCUMENT) == 0
        assert chunks(llm, "stored") > 5


async def test_the_catalog_counts_no_tokens_for_a_snapshot_and_erases_it_with_its_salt(engine, folder):
    async with engine() as llm:
        await llm.prefetch(hers := {"prompt_token_ids": DOCUMENT, "cache_salt": "hers"})
        total = json.loads(await cache_command("ls", folder.as_uri(), "--json"))["total"]
        assert (total["objects"], total["tokens"]) == (12, 352)
        assert await llm.reset_prefix_cache(cache_salt="hers")
        assert (contents(folder), llm._core.scheduler.blocks._index) == ({}, {})
        await llm.prefetch(hers)
    await cache_command("rm", folder.as_uri(), "--cache-salt", "hers", "--yes")
    assert contents(folder) == {}


async def test_an_answer_whose_salt_is_erased_leaves_no_snapshot_behind(engine, folder):
    async with engine() as llm:
        prompt = {"prompt_token_ids": DOCUMENT, "cache_salt": "hers"}
        stream = llm.generate(prompt, replace(GREEDY, max_tokens=1500))
        while len((await anext(stream)).outputs[0].token_ids) < 50:
            pass
        with patch.object(llm._core.scheduler, "plan", lambda: None):
            assert await llm.reset_prefix_cache(cache_salt="hers")
            await stream.aclose()
        await until_idle(llm)
    assert contents(folder) == {}


# Limits


def test_sharing_with_vllm_is_refused(engine):
    with pytest.raises(StartupError, match=r"recurrent layers.*leave out kv_share_with_vllm"):
        engine(kv_store=f"lm://{CLOSED_ADDRESS}", kv_share_with_vllm=True, kv_hash_algorithm="sha256")


@pytest.mark.parametrize(
    ("budget", "blocks"),
    [({"num_gpu_blocks_override": 17}, 17), ({"kv_cache_memory_bytes": 5000}, 4), ({"kv_cache_memory_bytes": 10}, 0)],
)
def test_a_budget_that_is_too_small_for_one_state_is_refused_with_the_numbers(engine, budget, blocks, monkeypatch):
    monkeypatch.setattr("asyncllm.engine.build_worker.Decoder", lambda *_: pytest.fail("the weights are read first"))
    with pytest.raises(StartupError, match=rf"has {blocks} blocks \({blocks * 1024} bytes\).* 17 \(17408 bytes\)"):
        engine(**budget)


def test_so_is_a_default_budget(engine, monkeypatch):
    monkeypatch.setattr("asyncllm.worker.memory.HOST_KV_BYTES", 8192)
    with pytest.raises(StartupError, match=r"has 8 blocks \(8192 bytes\).* 17 \(17408 bytes\)"):
        engine()


def test_so_is_a_gpu_that_has_no_memory_left(hybrids):
    layout = ModelSpec(find_model(hybrids["qwen3_5"]).read_config()).kv_layout(16, torch.bfloat16)
    gpu, full = Mock(**{"profile.return_value.uses_host_memory": False}), Memory(2**30, 0)
    with pytest.raises(StartupError, match="one recurrent state 17408 bytes more"):
        count_blocks(PoolSettings(None, None, 0.9, 0), gpu, layout, full, lambda: full)


async def test_states_have_headroom_without_a_store(engine):
    async with engine(num_gpu_blocks_override=1000, kv_store=None) as llm:
        assert llm._core._headroom._resident == 4 * 17


async def test_the_pools_usage_and_its_headroom_count_states(engine):
    async with engine(num_gpu_blocks_override=1000) as llm:
        assert llm._core._headroom._resident == 2048 // 16 + 5 * 17
        with gated(llm._core._executor.runner, "launch") as gate:
            running = asyncio.create_task(run(llm, DOCUMENT[:10]))
            await until(gate.reached.is_set)
            assert metric(llm, "vllm:kv_cache_usage_perc") == (1 + 17) / 1000
        await running


async def test_the_limit_on_a_prompt_and_the_log_say_what_fits_beside_a_state(engine, caplog):
    """The store has a hit, but the pool has no room for its snapshot."""
    await cold(engine, DOCUMENT[:150])
    with caplog.at_level(logging.INFO):
        llm = engine(num_gpu_blocks_override=27)
    async with llm:
        assert "for 432 tokens" in caplog.text
        assert "17 KiB of the pool for its recurrent state, as much as 272 tokens" in caplog.text
        assert "at most 1 at once, and a sequence may have 160" in caplog.text
        assert "No prompt can get a cache hit" in caplog.text
        result = await checked_run(llm, DOCUMENT[:158])
        assert (result.num_cached_tokens, len(result.outputs[0].token_ids)) == (0, 3)
        with pytest.raises(
            VLLMValidationError, match="161 tokens, but the whole KV cache holds 160 beside one recurrent"
        ):
            await run(llm, DOCUMENT[:161])


@pytest.mark.parametrize(("blocks", "is_warned"), [(37, True), (44, False)])
async def test_a_pool_that_lets_only_short_prompts_hit_is_warned_of_with_the_size_that_would_do(
    engine, caplog, blocks, is_warned
):
    async with engine(num_gpu_blocks_override=blocks, max_model_len=160) as llm:
        assert ("more than 48 tokens can get a cache hit" in caplog.text) == is_warned
        assert (f"--kv-cache-memory-bytes to {44 * 1024} or more" in caplog.text) == is_warned
        for length, can_hit in [(48, True), (49, not is_warned), (157, not is_warned)]:
            await run(llm, prompt := random_prompt(length, seed=length), replace(GREEDY, max_tokens=1))
            await until_idle(llm)
            assert bool((await run(llm, prompt, replace(GREEDY, max_tokens=1))).num_cached_tokens) == can_hit
