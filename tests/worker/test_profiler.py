import logging
import re
import threading

import pytest

from asyncllm import AsyncLLM
from asyncllm.engine.tuning import Tuning
from asyncllm.worker import profiler
from tests.engine.helpers import PROMPT, gated, run, until


def tables(caplog):
    return [record.getMessage() for record in caplog.records if record.name == profiler.__name__]


def shares(table):
    return {name.strip(): float(share) for name, share in re.findall(r"\n  (.{34}).* ms +(\S+)%", table)}


@pytest.mark.parametrize("backend", ["auto", "reference"])
async def test_the_table_accounts_for_every_step_and_all_its_time(tiny_model, caplog, backend):
    caplog.set_level(logging.INFO)
    tuning = Tuning(profile_seconds=0)
    async with AsyncLLM(tiny_model, profile=True, speculation=False, backend=backend, _tuning=tuning) as llm:
        await run(llm, PROMPT)
    *intervals, whole = tables(caplog)
    assert [": 1 steps" in table for table in intervals] == [True] * 8
    assert whole.startswith("Profile of the whole run: 8 steps, on average of 13.4 rows")
    found = shares(whole)
    assert ("kernel attention" in found) == ("runner idle, in all" in found) == (backend == "auto")
    parts = [share for name, share in found.items() if not name.endswith(("in all", "(overlaps)"))]
    assert min(parts) >= 0
    assert sum(parts) == pytest.approx(100, abs=1)


async def test_time_with_no_request_is_not_waiting(tiny_model):
    async with AsyncLLM(tiny_model, profile=True, max_model_len=len(PROMPT) + 1) as llm:
        for _ in range(2):
            await run(llm, PROMPT)
        assert (llm._core._profiler._totals["steps"], llm._core._profiler._totals["wait"]) == (2, 0)


async def test_without_the_flag_nothing_is_timed_or_logged(tiny_model, caplog):
    caplog.set_level(logging.INFO)
    async with AsyncLLM(tiny_model) as llm:
        await run(llm, PROMPT)
        assert llm._core._executor.runner._program.kernel_seconds() == {}
    assert not tables(caplog)


async def test_the_loop_hears_of_a_step_only_once_the_next_is_ready_and_before_that_runs(llm):
    runner, ready = llm._core._executor.runner, threading.Semaphore(0)
    spans = runner._spans
    runner._spans = lambda inputs: (ready.acquire(timeout=30), spans(inputs))[1]
    stream = await llm.submit(PROMPT[:10])
    await until(lambda: len(llm._core._steps) == 2)
    first = llm._core._steps[0].future
    ready.release()
    await until(lambda: llm._core._executor._unreported or first.done())
    assert not first.done()
    with gated(runner.ops.kernels, "run"):
        ready.release(100)
        await anext(stream)
    stream.close()
