"""Scrapes against the loop's recording, and against shutdown. Each overlap is forced, and none is left to chance."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from asyncllm import EngineDeadError
from asyncllm.engine.metrics import export, recorder
from asyncllm.lora import slots
from tests.engine.helpers import ENDLESS, PROMPT, gated, metric, outputs, random_prompt, run, until
from tests.engine.metrics.scrapes import labels_of, scrape

RECORDERS = {"record_step", "record_token", "record_draft", "record_finish", "record_store_call"}


@contextmanager
def tracing(modules, on_event):
    """Calls `on_event(function, event)` at each call, line and return that this thread runs in these modules."""
    files, previous = {module.__file__ for module in modules}, sys.gettrace()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in files:
            return None
        on_event(frame.f_code.co_name, event)
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


class Interrupter:
    """Stands in for the metrics' lock. It holds a recording at each line, until another thread has made a whole
    scrape or is seen to wait for the lock, and notes the recordings of which a scrape saw only a part."""

    def __init__(self, llm, thread):
        self.met, self.torn = set(), set()
        self._llm, self._thread = llm, thread
        self._lock, llm._core._metrics.lock = llm._core._metrics.lock, self
        self._done_or_waiting = threading.Event()
        self._scrapes = []

    def __enter__(self):
        if not self._lock.acquire(blocking=False):
            self._done_or_waiting.set()
            self._lock.acquire()

    def __exit__(self, *_):
        self._lock.release()

    def on_event(self, function, event):
        if event == "line" and all(one.done() for one in self._scrapes):
            self._done_or_waiting = settled = threading.Event()
            self._scrapes.append(self._thread.submit(self._values))
            self._scrapes[-1].add_done_callback(lambda _: settled.set())
            assert settled.wait(30)
        elif event == "return" and function in RECORDERS:
            before, *others = (one.result() for one in self._scrapes)
            after, self._scrapes = self._values(), []
            self.met.add(function)
            if any(one not in (before, after) for one in others):
                self.torn.add(function)

    def _values(self):
        """But the pools', which other threads change."""
        families = (one for one in self._llm.registry.collect() if not one.name.startswith("asyncllm_pool"))
        return [sample.value for family in families for sample in family.samples]


async def test_a_scrape_from_another_thread_sees_all_of_an_event_or_none(engine):
    async with engine() as llm:
        with ThreadPoolExecutor(1) as thread:
            interrupter = Interrupter(llm, thread)
            with tracing([recorder, export], interrupter.on_event):
                await run(llm, PROMPT[:20])
                llm._core._metrics.record_draft(3, 2)
    assert (interrupter.met, interrupter.torn) == (RECORDERS, set())


async def test_requests_may_arrive_at_any_line_of_a_scrape(engine, adapters):
    async with engine(enable_lora=True) as llm:
        await llm.add_lora(adapters[0])
        (adapter,), queue, users = llm.loras.values(), llm._core.tracker.slots, []

        def arrive(*_):
            if len(users) < 1000:
                users.append(object())
                queue.enter(users[-1], adapter, (0, len(users)))

        arrive()
        with tracing([slots], arrive):
            (labels,) = labels_of(llm, "vllm:lora_requests_info")
        for user in users:
            queue.leave(user)
    assert labels["waiting_lora_adapters"] == adapter.lora_name


@pytest.mark.parametrize("blocking", [False, True], ids=["aclose", "shutdown"])
async def test_shutdown_while_streaming_leaves_no_writer(engine, mock_server, adapters, blocking, caplog):
    """A step is in flight, a load is stalled, and requests wait. All of it is let go once the engine has closed."""
    llm = engine(enable_lora=True, max_loras=1, max_num_seqs=2)
    await llm.add_lora(adapters[1])
    stall = mock_server.inject("stall")
    streams = [await llm.submit(PROMPT, ENDLESS)]
    streams.append(await llm.submit(random_prompt(5), ENDLESS, lora_request=adapters[0]))
    await anext(streams[-1])
    with gated(llm._core._executor.runner._sampler, "sample") as gate:
        streams += [await llm.submit(random_prompt(5), ENDLESS, lora_request=one) for one in (None, adapters[1])]
        await until(lambda: gate.reached.is_set() and mock_server.seen("exist"))
        if not blocking:
            closing = asyncio.create_task(llm.aclose(timeout=0))
            await until(lambda: llm.errored)
        generated = metric(llm, "vllm:generation_tokens_total")
    llm.shutdown(timeout=0) if blocking else await closing

    closed = scrape_on_a_thread(llm)
    stall.clear()
    for stream in streams:
        with pytest.raises(EngineDeadError):
            await outputs(stream)
        stream.close()
    await mock_server.until(lambda: not mock_server.connections)
    await until(lambda: len(asyncio.all_tasks()) == 1)
    assert without_time(scrape(llm)) == without_time(closed)
    assert metric(llm, "vllm:generation_tokens_total") == generated
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
    assert [metric(llm, name) for name in (*gauges, "asyncllm_num_requests_loading")] == [0, 0, 0, 0]
    (labels,) = labels_of(llm, "vllm:lora_requests_info")
    assert (labels["running_lora_adapters"], labels["waiting_lora_adapters"]) == ("", "")


def scrape_on_a_thread(llm):
    """It blocks, so that nothing on the loop runs first."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(scrape, llm).result()


def without_time(series):
    return {key: value for key, value in series.items() if key[0] != "vllm:lora_requests_info"}
