"""A draft model's KV in the stores. Freed blocks are NaN throughout."""

import asyncio
import json
import math
from dataclasses import replace
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from asyncllm import AsyncLLM
from asyncllm.cli.main import app
from asyncllm.connectors.objects import Kind
from asyncllm.connectors.stores.disk.store import DiskStore
from asyncllm.worker.draft_runner import DraftRunner
from tests.engine.helpers import GREEDY, bits, chunks, errors, random_prompt, run, store_metric, until, until_idle
from tests.tiny_models import write_tiny_llama
from tests.windowed import poison, write_model

pytestmark = pytest.mark.usefixtures("certain_hits")

DOCUMENT = random_prompt(340)
START = DOCUMENT[:180]  # two chunks, tails of two blocks and of one, and four tokens
STORED = 176


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    sizes = {"head_dim": 16, "max_position_embeddings": 512}
    return {
        "target": str(write_tiny_llama(root / "target", num_hidden_layers=5, **sizes)),
        "small": str(write_tiny_llama(root / "small", 1, **sizes)),
        "other": str(write_tiny_llama(root / "other", 2, **sizes)),
        "larger": str(write_tiny_llama(root / "larger", 3, num_hidden_layers=12, **sizes)),
        **{name: write_model(root / name, name)["model"] for name in ("gemma3", "mistral")},
    }


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def engine(models, folder, tune):
    def make(target="target", draft="small", **args):
        usual = {"dtype": "bfloat16", "kv_store": folder.as_uri(), "kv_chunk_size": 64, "num_gpu_blocks_override": 40}
        usual["_tuning"] = tune.tuning._replace(slow_draft_share=math.inf)
        return poison(AsyncLLM(models[target], speculative_config={"model": models.get(draft)}, **usual | args))

    return make


async def cold(llm, prompt=START):
    """How many tokens a new engine loads. Its answer must be that of one with no cache."""
    async with llm:
        result = await run(llm, prompt)
        await until_idle(llm)
        uncached = replace(GREEDY, skip_reading_prefix_cache=True, skip_writing_prefix_cache=True)
        assert bits(result) == bits(await run(llm, prompt, uncached))
        assert (store_metric(llm, "hit_tokens_total"), errors(llm)) == (result.num_cached_tokens, 0)
    return result.num_cached_tokens


def objects(folder, is_draft):
    """By name, the bytes of the draft model's objects or of the others."""
    labels = (path for path in folder.glob("*.label") if (json.loads(path.read_text())["kind"] == "draft") == is_draft)
    return {path.stem: path.with_suffix(".chunk").read_bytes() for path in labels}


def fail_the_draft_model():
    return patch.object(DraftRunner, "_write_kv", side_effect=RuntimeError("scripted"))


@pytest.mark.parametrize(
    ("target", "draft"), [("target", "small"), ("target", "target"), ("gemma3", "small"), ("target", "gemma3")]
)
async def test_the_target_is_stored_as_without_a_draft_and_the_draft_goes_on_from_what_it_loads(
    engine, folder, tmp_path, target, draft
):
    await cold(engine(target, None, kv_store=(alone := tmp_path / "alone").as_uri()))
    assert await cold(engine(target, draft)) == 0
    assert objects(folder, is_draft=False) == objects(alone, is_draft=False) != {}

    # The later tokens' KV depends on the earlier ones', so it shows whether those were loaded into the right places.
    assert await cold(engine(target, draft), DOCUMENT) == STORED
    await cold(engine(target, draft, kv_store=(computed := tmp_path / "computed").as_uri()), DOCUMENT)
    assert len(expected := objects(computed, is_draft=True)) >= 6
    assert expected.items() <= objects(folder, is_draft=True).items()


async def test_an_engine_with_no_draft_hits_but_one_with_another_draft_does_not(engine):
    assert [await cold(engine(draft=draft)) for draft in ("small", None, "other", "other")] == [0, STORED, 0, STORED]


async def test_a_hit_ends_where_the_drafts_kv_does_though_the_targets_goes_further(engine):
    await cold(engine())
    await cold(engine(draft=None), DOCUMENT)
    assert await cold(engine(), DOCUMENT) == STORED


async def test_each_store_takes_a_draft_whose_chunks_are_larger_than_its_targets(engine, each_store):
    kept = 128 if each_store == "plain://" else STORED
    assert [await cold(engine(draft="larger", kv_store=each_store)) for _ in range(2)] == [0, kept]


async def test_prefetch_mends_the_drafts_kv_and_fills_a_store_of_whole_chunks(engine, folder, plain_store):
    async with engine(draft="gemma3") as llm:
        assert await llm.prefetch(START) == 2
    sound = objects(folder, is_draft=True)
    for name, value in sound.items():
        if json.loads((folder / f"{name}.label").read_text())["tokens"] == 32:
            (folder / f"{name}.chunk").write_bytes(value[::-1])
    async with engine(draft="gemma3", kv_store=[folder.as_uri(), plain_store.url]) as llm:
        assert await llm.prefetch(START) == 2
    assert objects(folder, is_draft=True) == sound
    assert await cold(engine(draft="gemma3", kv_store=plain_store.url)) == 128
    assert await cold(engine(draft=None, kv_store=plain_store.url)) == 128


async def test_the_catalog_counts_a_token_once_and_a_salt_is_erased_from_the_draft_too(engine, folder):
    async with engine() as llm:
        await llm.prefetch({"prompt_token_ids": START, "cache_salt": "hers"})
        listed = await asyncio.to_thread(CliRunner().invoke, app, ["cache", "ls", folder.as_uri(), "--json"])
        assert [json.loads(listed.output)["total"][field] for field in ("objects", "tokens")] == [8, STORED]
        assert await llm.reset_prefix_cache(cache_salt="hers")
    assert list(folder.glob("*.chunk")) == []


@pytest.mark.parametrize("draft", ["small", "mistral"])
async def test_after_the_draft_has_failed_none_of_its_blocks_is_written_and_no_hit_needs_them(engine, folder, draft):
    await cold(engine(draft=None))
    async with engine(draft=draft) as llm:
        with fail_the_draft_model():
            assert await llm.prefetch(random_prompt(70, 1)) == 1
        assert await cold(llm, DOCUMENT) == STORED
    assert objects(folder, is_draft=True) == {}
    assert await cold(engine(draft=None), DOCUMENT) == 336


@pytest.mark.parametrize("held", ["put", "touch"])
async def test_what_waits_in_a_queue_is_not_copied_once_the_draft_has_failed(engine, folder, tune, held):
    """Writes or refreshes wait, while the same prompt is computed again into blocks that have no draft KV."""
    tune(queue_bytes=0, queue_chunks=0, call_seconds=1000)
    reached, opened, call = asyncio.Event(), asyncio.Event(), getattr(DiskStore, held)

    async def slow(*args):
        reached.set()
        await opened.wait()
        return await call(*args)

    async with engine() as llm:
        if held == "touch":
            await llm.prefetch(START)
            await until_idle(llm)
            for path in folder.glob("asyncllm-*"):
                path.unlink()
        with patch.object(DiskStore, held, slow):
            await run(llm, START)
            await reached.wait()
            await until(lambda: not llm._core.scheduler.running)
            assert await llm.reset_prefix_cache()
            with fail_the_draft_model():
                await run(llm, START, replace(GREEDY, skip_reading_prefix_cache=True))
            opened.set()
            await until_idle(llm)
    assert objects(folder, is_draft=True) == {} != objects(folder, is_draft=False)


async def test_a_load_that_waits_for_the_drafts_kv_goes_on_when_the_draft_fails(engine, tune):
    tune(call_seconds=1000)
    await cold(engine())
    opened, get = asyncio.Event(), DiskStore.get

    async def stalled(store, key, into):
        if key.kind is Kind.DRAFT and key.tokens == 16:
            await opened.wait()
        return await get(store, key, into)

    with patch.object(DiskStore, "get", stalled):
        async with engine() as llm:
            loading = asyncio.create_task(run(llm, START))
            await until(lambda: chunks(llm, "loaded") == 7)
            with fail_the_draft_model():
                await run(llm, random_prompt(40, 1))
            await until(loading.done)
            opened.set()
    assert loading.result().num_cached_tokens == STORED
