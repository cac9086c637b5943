import asyncio
import logging
import re
from types import SimpleNamespace

import pytest

from asyncllm.server.admin import stats
from tests.engine.helpers import PROMPT, gated, metric, random_prompt, run, until


@pytest.fixture
def intervals(monkeypatch, caplog):
    """Puts `log_stats` on a clock that the test moves. Gives a function that ends an interval."""
    caplog.set_level(logging.INFO, stats.logger.name)
    clock, sleepers = SimpleNamespace(monotonic=lambda: clock.now, now=0.0), asyncio.Queue()

    async def sleep(seconds):
        sleepers.put_nowait(woken := asyncio.Event())
        await woken.wait()
        clock.now += seconds

    async def next_lines():
        caplog.clear()
        (await sleepers.get()).set()
        await until(sleepers.qsize)
        return [record.getMessage() for record in caplog.records if record.name == stats.logger.name]

    monkeypatch.setattr(stats, "time", clock)
    monkeypatch.setattr(stats, "asyncio", SimpleNamespace(sleep=sleep))
    return next_lines


@pytest.mark.usefixtures("certain_hits")
async def test_each_interval_with_work_gets_a_line_of_its_own_numbers(engine, intervals):
    async with engine() as llm:
        await llm.prefetch(PROMPT)
    async with engine(max_num_seqs=1, speculation=False) as llm:
        logging_task = asyncio.create_task(stats.log_stats(llm))
        assert await intervals() == []

        for _ in range(2):
            await run(llm, PROMPT)
        llm._core._metrics.record_draft(4, 1)
        await until(lambda: not metric(llm, "vllm:kv_cache_usage_perc"))
        assert await intervals() == [
            "Prompt 20.0 tokens/s, generation 1.6 tokens/s, running 0, waiting 0, KV cache 0.0%, "
            "found locally 48.0%, loaded 48.0%, drafts accepted 25.0%"
        ]
        assert await intervals() == []

        with gated(llm._core._executor.runner._sampler, "sample"):
            for _ in range(3):
                await llm.submit(random_prompt(5))
            await until(lambda: metric(llm, "vllm:num_requests_running"))
            (line,) = await intervals()
        assert re.fullmatch(r"Prompt 0.0 tokens/s, generation 0.0 tokens/s, running 1, waiting 2, KV cache \S+%", line)
        logging_task.cancel()
