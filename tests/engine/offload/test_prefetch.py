"""A prefetch counts only chunks that it has seen to be sound, or has written."""

import asyncio

import pytest

from asyncllm import EngineDeadError
from tests.engine.helpers import NEVER, PROMPT, chunks, cold_run

pytestmark = pytest.mark.usefixtures("certain_hits")


@pytest.mark.parametrize("damage", [lambda value: value[::-1], lambda value: value[:-1]], ids=["altered", "short"])
async def test_a_damaged_chunk_is_replaced(engine, tmp_path, damage):
    async with engine(kv_store=(url := f"file://{tmp_path}")) as llm:
        await llm.prefetch(PROMPT)
        sound = {path: path.read_bytes() for path in tmp_path.glob("*.chunk")}
        path = min(sound)
        path.write_bytes(damage(sound[path]))
        assert (await llm.prefetch(PROMPT), chunks(llm, "stored")) == (6, 7)
        assert {path: path.read_bytes() for path in sound} == sound
    assert (await cold_run(engine, kv_store=url))[0] == 96


async def test_a_damaged_chunk_that_can_t_be_replaced_is_not_counted(engine, mock_server):
    async with engine() as llm:
        mock_server.inject("corrupt", on="put", nth=2)
        await llm.prefetch(PROMPT)
        mock_server.inject("refuse", on="put")
        assert (await llm.prefetch(PROMPT), chunks(llm, "corrupt")) == (5, 1)


async def test_the_engine_may_close_while_chunks_are_read(engine, mock_server, tune):
    tune(call_seconds=NEVER)
    llm = engine()
    await llm.prefetch(PROMPT)
    stall = mock_server.inject("stall", on="get")
    waiting = asyncio.create_task(llm.prefetch(PROMPT))
    await mock_server.until(lambda: stall.hits)
    await llm.aclose(timeout=0)
    with pytest.raises(EngineDeadError):
        await waiting
    assert len(mock_server.seen("get")) == 1
