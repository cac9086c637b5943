"""The two halves of `InterruptGuard`, each in a moment. tests/engine/test_interrupts.py tries every function."""

import asyncio
import contextlib
import signal

import pytest

from asyncllm import AsyncLLM, EngineDeadError
from asyncllm.engine.interrupts import InterruptGuard
from tests.engine.helpers import run


def test_ctrl_c_waits_for_the_end_of_a_change():
    events = []

    def change():
        signal.raise_signal(signal.SIGINT)
        events.append("changed")

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.call_soon(InterruptGuard(events.append).run, change)
        loop.call_later(10, loop.stop)
        with pytest.raises(KeyboardInterrupt):
            loop.run_forever()
    assert events == ["changed"]


async def test_a_change_that_is_cut_short_stops_the_engine(tiny_model):
    def change():
        raise SystemExit

    async with AsyncLLM(tiny_model) as llm:
        with pytest.raises(SystemExit):
            llm._loop.change(change)
        with pytest.raises(EngineDeadError):
            await run(llm, "a")
