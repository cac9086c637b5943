"""The blocks behind the last whole chunk are kept too. These engines have the chunk size that ships."""

import asyncio
import json
import random
from dataclasses import replace
from functools import partial

import pytest
from typer.testing import CliRunner

from asyncllm import AsyncLLM
from asyncllm.cli.main import app
from asyncllm.connectors import chunk
from tests.engine.helpers import (
    GREEDY,
    SEEDED,
    bits,
    chunks,
    cold_run,
    random_prompt,
    run,
    store_metric,
    until_idle,
)

pytestmark = pytest.mark.usefixtures("certain_hits")

ONE_TOKEN = replace(GREEDY, max_tokens=1)


@pytest.fixture
def engine(tiny_model, tmp_path):
    return partial(AsyncLLM, tiny_model, kv_store=tmp_path.as_uri())


def files(folder):
    return sorted(folder.glob("*.chunk"), key=lambda path: -path.stat().st_size)


def stored_tokens(folder):
    """The sizes of the objects, in units of the smallest, which must be one block."""
    sizes = [path.stat().st_size - chunk.TRAILER_SIZE for path in files(folder)]
    return [16 * size // sizes[-1] for size in sizes]


async def test_any_prompt_again_computes_at_most_one_block(engine):
    prompts = [random_prompt(length, seed=length) for length in (15, 16, 17, 32, 229, 255, 256, 257, 272, 489, 512)]
    async with engine() as llm:
        first = [await run(llm, prompt) for prompt in prompts]
    async with engine() as llm:
        for prompt, before in zip(prompts, first, strict=True):
            again = await run(llm, prompt)
            assert (bits(again), len(prompt) - again.num_cached_tokens <= 16) == (bits(before), True), len(prompt)
        await until_idle(llm)
        assert chunks(llm, "stored") == 0


async def test_a_prompt_has_few_tails_and_keeps_them_though_its_answer_fills_the_chunk(engine, tmp_path, reference):
    prompt = random_prompt(13 * 16 + 5)
    async with engine() as llm:
        await run(llm, prompt, replace(SEEDED, max_tokens=50))
    assert stored_tokens(tmp_path) == [256, 128, 64, 16]
    assert await cold_run(engine, prompt) == (13 * 16, *await reference(prompt))


async def test_a_chat_with_a_restart_before_each_turn_computes_and_writes_little(engine, tiny_model, tmp_path):
    rng, history, written = random.Random(0), [], 0
    async with AsyncLLM(tiny_model) as plain:
        for turn in range(30):
            new, params = random_prompt(rng.randint(1, 30), seed=turn), replace(GREEDY, max_tokens=rng.randint(1, 30))
            async with engine() as llm:
                result = await run(llm, history + new, params)
            assert bits(result) == bits(await run(plain, history + new, params))
            assert len(history) - result.num_cached_tokens <= 16
            history += new + result.outputs[0].token_ids
            written += store_metric(llm, "bytes_total", direction="write")
    assert written <= 2 * len(history) * files(tmp_path)[0].stat().st_size / 256


@pytest.mark.parametrize("presence_ttl", [60, 0.05])
async def test_a_chat_on_one_engine_writes_no_block_in_two_tails(tiny_model, tmp_path, tune, presence_ttl):
    tune(presence_ttl_seconds=presence_ttl)
    history = []
    async with AsyncLLM(tiny_model, kv_store=tmp_path.as_uri(), _tuning=tune.tuning) as llm:
        for turn in range(8):
            history += random_prompt(23, seed=turn)
            history += (await run(llm, history)).outputs[0].token_ids
            await until_idle(llm)
    assert sum(stored_tokens(tmp_path)) == (len(history) - 1) // 16 * 16


async def test_a_shared_prefix_gets_tails_of_its_own_that_serve_a_new_question(engine, reference):
    prompts = [random_prompt(256 + 100) + random_prompt(200, seed) for seed in (1, 2, 3)]
    async with engine() as llm:
        for prompt in prompts[:2]:
            await run(llm, prompt)
    assert await cold_run(engine, prompts[2]) == (256 + 96, *await reference(prompts[2]))


async def test_the_same_prompt_again_and_its_other_answers_write_no_more_tails(engine, tmp_path):
    async with engine() as llm:
        for length in (160, 256):
            for _ in range(2):
                await run(llm, random_prompt(length, seed=length), replace(SEEDED, n=3))
                await until_idle(llm)
    assert len(files(tmp_path)) == 3


@pytest.mark.parametrize("damage", ["altered", "short", "foreign"])
async def test_a_bad_tail_is_a_miss_and_is_replaced(engine, tmp_path, tmp_path_factory, damage):
    prompt, other = random_prompt(13 * 16 + 5), tmp_path_factory.mktemp("other")
    _, expected = await cold_run(engine, prompt)
    await cold_run(engine, random_prompt(len(prompt), seed=1), kv_store=other.as_uri())
    sound = (path := files(tmp_path)[1]).read_bytes()
    values = {"altered": b"!!" + sound[2:], "short": sound[:-1], "foreign": files(other)[1].read_bytes()}
    path.write_bytes(values[damage])
    assert await cold_run(engine, prompt) == (9 * 16, expected)
    assert (path.read_bytes(), await cold_run(engine, prompt)) == (sound, (13 * 16, expected))


async def test_a_bad_tail_is_replaced_though_a_local_hit_ends_inside_it(engine, tmp_path):
    prompt = random_prompt(8 * 16 + 5)
    await cold_run(engine, prompt)
    sound = (path := files(tmp_path)[0]).read_bytes()
    path.write_bytes(b"!!" + sound[2:])
    async with engine() as llm:
        await run(llm, prompt[:50], ONE_TOKEN)
        assert (await run(llm, prompt)).num_cached_tokens == 48
    assert path.read_bytes() == sound


async def test_one_tier_supplies_tails_and_another_the_rest_of_their_chunk(engine, tmp_path, reference):
    prompt, urls = random_prompt(300), [(tmp_path / name).as_uri() for name in ("near", "far")]
    await cold_run(engine, prompt[:100], kv_store=urls[0])
    await cold_run(engine, prompt, kv_store=urls[1])
    async with engine(kv_store=urls) as llm:
        result = await run(llm, prompt)
    assert (result.cached_tokens_by_tier, [bits(result)]) == (
        {"local": 0, urls[0]: 96, urls[1]: 192},
        await reference(prompt),
    )


async def test_an_answer_that_a_shutdown_cuts_short_is_kept(engine):
    async with engine() as llm:
        async for output in await llm.submit(random_prompt(10), replace(GREEDY, max_tokens=240)):
            if len(tokens := output.prompt_token_ids + output.outputs[0].token_ids) > 50:
                break
    assert (await cold_run(engine, tokens + [5] * 200))[0] >= 48


@pytest.mark.parametrize("length", [100, 300])
async def test_prefetch_keeps_tails_and_mends_them(engine, tmp_path, length):
    prompt = random_prompt(length)
    async with engine() as llm:
        assert await llm.prefetch(prompt) == length // 256
        sound = (path := files(tmp_path)[-1]).read_bytes()
        path.write_bytes(sound[::-1])
        await llm.prefetch(prompt)
        assert path.read_bytes() == sound
    assert (await cold_run(engine, prompt))[0] == length // 16 * 16


@pytest.mark.parametrize("secret", [None, "a secret that is long enough"])
async def test_a_store_of_the_public_protocol_sees_only_plain_keys_and_whole_chunks(
    engine, plain_store, monkeypatch, secret
):
    if secret:
        monkeypatch.setenv("ASYNCLLM_KV_SECRET", secret)
    _, expected = await cold_run(engine, random_prompt(300), kv_store=plain_store.url)
    assert await cold_run(engine, random_prompt(300), kv_store=plain_store.url) == (256, expected)
    assert plain_store.puts == [(bytes, True)]


@pytest.mark.parametrize("secret", ["", "a secret that is long enough"])
async def test_a_listing_counts_a_token_once_though_a_tail_and_a_chunk_have_it(engine, tmp_path, monkeypatch, secret):
    if secret:
        monkeypatch.setenv("ASYNCLLM_KV_SECRET", secret)
    for dtype in "bfloat16", "float16":  # under one name, but with KV of their own
        async with engine(kv_store=tmp_path.as_uri(), kv_chunk_size=64, dtype=dtype) as llm:
            for length in 50, 85:
                await llm.prefetch(random_prompt(length))
    listed = await asyncio.to_thread(CliRunner().invoke, app, ["cache", "ls", tmp_path.as_uri(), "--json"])
    assert [json.loads(listed.output)["total"][field] for field in ("objects", "tokens")] == [2 * 4, 2 * 80]
