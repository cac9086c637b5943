"""How an engine and a load end."""

import asyncio

import pytest

from asyncllm import EngineDeadError
from tests.engine.helpers import ENDLESS, GREEDY, PROMPT, chunks, outputs, run, until


@pytest.mark.usefixtures("certain_hits")
async def test_chunks_that_arrive_after_an_abort_are_written_nowhere(engine, mock_server):
    async with engine() as llm:
        await run(llm, PROMPT)
    stall = mock_server.inject("stall", on="get", at=0.5)
    async with engine() as llm:
        stream = await llm.submit(PROMPT, GREEDY)
        await mock_server.until(lambda: stall.hits)
        stream.close()
        stall.clear()
        await until(lambda: not llm._engine.offload._tasks)
        assert chunks(llm, "late") == len(mock_server.seen("get")) < 6
        assert chunks(llm, "loaded") == 0


async def test_streams_end_then_stores_flush_then_steps_end_then_memory_goes(engine, monkeypatch):
    """Each stage uses what the later ones take away. On a GPU, a step that outlived its memory would write to it."""
    llm, order = engine(), []
    executor = llm._core._executor

    def note_the_end_of(owner, name, stage):
        method = getattr(owner, name)

        def call(*args):
            result = method(*args)
            if asyncio.iscoroutine(result):
                return finish(result)
            order.append(stage)

        async def finish(coroutine):
            await coroutine
            order.append(stage)

        monkeypatch.setattr(owner, name, call)

    note_the_end_of(llm._loop, "stop", "streams")
    note_the_end_of(llm._engine.offload, "aclose", "stores")
    note_the_end_of(executor, "stop", "steps")
    note_the_end_of(executor.runner.ops, "close", "memory")
    stream = await llm.submit(PROMPT, ENDLESS)
    await anext(stream)
    await llm.aclose()
    assert order == ["streams", "stores", "steps", "memory"]
    with pytest.raises(EngineDeadError):
        await outputs(stream)
