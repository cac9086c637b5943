"""A prefetch counts only chunks that it has seen to be sound, or has written."""

import asyncio

import pytest

from asyncllm import AsyncLLM, EngineDeadError
from asyncllm.connectors.tiers import tier
from tests.engine.helpers import NEVER, PROMPT, chunks, cold_run

pytestmark = pytest.mark.usefixtures("certain_hits")


@pytest.fixture
def engine(tiny_model):
    return lambda url: AsyncLLM(tiny_model, kv_store=url, kv_chunk_size=16)


@pytest.mark.parametrize("damage", [lambda value: value[::-1], lambda value: value[:-1]], ids=["altered", "short"])
async def test_a_damaged_chunk_is_replaced(engine, tmp_path, damage):
    async with engine(url := f"file://{tmp_path}") as llm:
        await llm.prefetch(PROMPT)
        sound = {path: path.read_bytes() for path in tmp_path.glob("*.chunk")}
        path = min(sound)
        path.write_bytes(damage(sound[path]))
        assert (await llm.prefetch(PROMPT), chunks(llm, "stored")) == (6, 7)
        assert {path: path.read_bytes() for path in sound} == sound
    assert (await cold_run(lambda: engine(url)))[0] == 96


async def test_a_damaged_chunk_that_can_t_be_replaced_is_not_counted(engine, mock):
    async with engine(mock.url) as llm:
        mock.inject("corrupt", on="put", nth=2)
        await llm.prefetch(PROMPT)
        mock.inject("refuse", on="put")
        assert (await llm.prefetch(PROMPT), chunks(llm, "corrupt")) == (5, 1)


async def test_the_engine_may_close_while_chunks_are_read(engine, mock, monkeypatch):
    monkeypatch.setattr(tier, "CALL_SECONDS", NEVER)
    llm = engine(mock.url)
    await llm.prefetch(PROMPT)
    stall = mock.inject("stall", on="get")
    waiting = asyncio.create_task(llm.prefetch(PROMPT))
    await mock.until(lambda: stall.hits)
    await llm.aclose(timeout=0)
    with pytest.raises(EngineDeadError):
        await waiting
    assert len(mock.seen("get")) == 1
