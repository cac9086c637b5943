"""Wherever an interrupt lands, the engine is sound or dead, and what it has stored is right."""

import asyncio
import contextlib
import inspect
import logging
import multiprocessing
import signal
import sys
from dataclasses import replace

import pytest

from asyncllm import AsyncLLM, EngineDeadError, EngineGenerateError
from asyncllm.engine.offload.load import ChunkLoad
from asyncllm.engine.offload.snapshot_load import _Search
from asyncllm.engine.tuning import Tuning
from tests.engine.helpers import SEEDED, bits, metric, outputs, random_prompt, run, run_all
from tests.engine.scheduling.simulation import Oracle
from tests.isolation import ROOT
from tests.promises.stored import write_hybrid

PARAMS = replace(SEEDED, max_tokens=20)
# The first is in the store at the start. The second shares its beginning. Those two alone outgrow the pool, so one is
# preempted even if the third has ended before their load does.
PROMPTS = [random_prompt(50), random_prompt(20) + random_prompt(17, seed=1), random_prompt(33, seed=2)]
ENGINE = {"kv_chunk_size": 16, "num_gpu_blocks_override": 7, "max_num_batched_tokens": 24, "max_model_len": 128}
PRODUCT = tuple(str(ROOT / folder) for folder in ("asyncllm", "connectors", "kvcache", "ops"))


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def raise_interrupt():
    """As the handler of any other signal might, which the engine can't hold back."""
    raise KeyboardInterrupt


class Tripwire:
    """Sees every entry to a function of the product on this thread, and calls `interrupt` at one of them."""

    def __init__(self, at=None, interrupt=None):
        self.entries = {}  # how often each function was entered
        self.has_fired = False
        self._at, self._interrupt = at, interrupt

    def __call__(self, frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(PRODUCT):
            # An exception here would take the place of a generator's first instruction, and skip its own handlers.
            if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR | inspect.CO_COROUTINE):
                return self._on_line
            self._enter(code)
        return None

    def _on_line(self, frame, event, _):
        if event == "line":
            frame.f_trace = None
            self._enter(frame.f_code)

    def _enter(self, code):
        self.entries[code] = self.entries.get(code, 0) + 1
        if (code, self.entries[code]) == self._at:
            self.has_fired = True
            sys.settrace(None)  # which slows all that follows
            self._interrupt()


class Scenario:
    def __init__(self, model, folder, **args):
        self._model, self._folder, self._args, self._runs = model, folder, ENGINE | args, 0
        self._sound_stores = set()
        self.expected = asyncio.run(self._compute(PROMPTS, speculation=False))
        self._texts = {
            tuple(one.prompt_token_ids): one.prompt_token_ids + one.outputs[0].token_ids for one in self.expected
        }
        asyncio.run(self._compute(PROMPTS[:1], kv_store=(folder / "start").as_uri()))

    async def _compute(self, prompts, **args):
        async with AsyncLLM(self._model, **self._args, **args) as llm:
            return await run_all(llm, prompts, PARAMS)

    def play(self, tripwire):
        """Runs the loop again after the interrupt, as a notebook does. Returns whether the engine has lived."""
        self._runs += 1
        store = self._folder / str(self._runs)
        store.mkdir()
        for file in (self._folder / "start").glob("*.chunk"):
            (store / file.name).write_bytes(file.read_bytes())
        llm = AsyncLLM(self._model, kv_store=store.as_uri(), **self._args, _tuning=Tuning(backstop_seconds=0.01))
        llm._core.scheduler._drafter = Oracle(lambda one: self._texts[tuple(one.tokens[: one.prompt_length])])
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            try:
                tasks = [loop.create_task(run(llm, prompt, PARAMS)) for prompt in PROMPTS]
                interrupts = self._run_to_the_end(loop, tasks, tripwire)
                assert interrupts <= tripwire.has_fired
                for task, expected in zip(tasks, self.expected, strict=True):
                    error = task.exception()
                    assert isinstance(error, EngineDeadError | KeyboardInterrupt) or bits(task.result()) == bits(
                        expected
                    )
                if is_alive := not llm.errored:
                    assert interrupts == tripwire.has_fired
                    self._check(loop.run_until_complete(run_all(llm, PROMPTS, PARAMS)))
                    assert metric(llm, "vllm:spec_decode_num_accepted_tokens_total")
            finally:
                llm.shutdown()
        self._check_store(store)
        return is_alive

    def _check_store(self, store):
        """Most runs leave the very same objects, and one engine's verdict on them is enough."""
        objects = frozenset((file.name, file.read_bytes()) for file in store.glob("*.chunk"))
        if (contents := (objects, frozenset(file.name for file in store.iterdir()))) not in self._sound_stores:
            self._check(asyncio.run(self._compute(PROMPTS, kv_store=store.as_uri())))
            self._sound_stores.add(contents)

    def _run_to_the_end(self, loop, tasks, tripwire):
        interrupts, waiting = 0, loop.create_task(asyncio.wait(tasks, timeout=20))
        sys.settrace(tripwire)
        try:
            while not waiting.done():
                try:
                    loop.run_until_complete(waiting)
                except KeyboardInterrupt:
                    interrupts += 1
        finally:
            sys.settrace(None)
        # An interrupt in the loop's last round leaves asyncio's own stop queued, which would end the next run early.
        loop.stop()
        loop.run_forever()
        assert all(task.done() for task in tasks), "the engine hangs"
        return interrupts

    def _check(self, results):
        assert [*map(bits, results)] == [*map(bits, self.expected)]


@pytest.fixture
def quiet(monkeypatch, caplog, certain_hits):
    monkeypatch.setenv("ASYNCLLM_NUM_THREADS", "1")
    caplog.set_level(logging.CRITICAL)


@pytest.fixture
def scenario(tiny_model, tmp_path, quiet):
    return Scenario(tiny_model, tmp_path)


def interrupt_at(scenario, interrupt, choose):
    """`choose` is given how often a function is entered, and says at which of those entries to interrupt."""
    census = Tripwire()
    assert scenario.play(census)
    assert {"_scatter", "_preempt", "_drop_drafts", "write_next"} <= {code.co_name for code in census.entries}
    lived = []
    for code, count in census.entries.items():
        for nth in choose(count):
            tripwire = Tripwire((code, nth), interrupt)
            try:
                is_alive = scenario.play(tripwire)
            except BaseException as error:
                error.add_note(f"interrupted at entry {nth} to {code.co_qualname}")
                raise
            lived += [is_alive] * tripwire.has_fired
    assert len(lived) > len(census.entries) // 2
    return lived


def entries(request):
    if request.config.getoption("--every-entry"):
        return lambda count: range(1, count + 1)
    return lambda count: [(count + 1) // 2]


@pytest.mark.timeout(0)
def test_ctrl_c_in_any_function_leaves_the_engine_sound(scenario, request):
    assert all(interrupt_at(scenario, press_ctrl_c, entries(request)))


@pytest.mark.timeout(0)
def test_an_exception_in_any_function_leaves_it_sound_or_dead(scenario, request):
    assert set(interrupt_at(scenario, raise_interrupt, entries(request))) == {True, False}


def test_an_interrupt_as_any_load_ends_holds_up_no_request(scenario):
    for nth in range(1, 5):
        assert scenario.play(Tripwire((ChunkLoad._read_ended.__code__, nth), press_ctrl_c))


def test_ctrl_c_in_the_search_for_a_snapshot_is_raised_only_once(tmp_path, quiet):
    model = write_hybrid(tmp_path / "model", "lfm2", max_position_embeddings=128)
    tripwire = Tripwire((_Search.find_latest.__code__, 1), press_ctrl_c)
    assert Scenario(str(model), tmp_path, num_gpu_blocks_override=14).play(tripwire)
    assert tripwire.has_fired


def test_ctrl_c_in_the_loops_last_turn_is_not_kept_for_its_next_run(tiny_model, monkeypatch):
    llm = AsyncLLM(tiny_model)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(run(llm, "a"))
        with monkeypatch.context() as patch:
            patch.setattr(llm._core.tracker.slots, "grant", lambda: (patch.undo(), press_ctrl_c()))
            llm._loop.wake()
            loop.stop()
            with pytest.raises(KeyboardInterrupt):
                loop.run_forever()
        loop.run_until_complete(run(llm, "a"))
        llm.shutdown()


async def test_a_stream_that_is_interrupted_in_mid_read_does_not_go_on_with_a_gap(llm, monkeypatch):
    stream = await llm.submit("a", PARAMS)
    with monkeypatch.context() as patch:
        patch.setattr(llm.tokenizer, "token_text", lambda _: raise_interrupt())
        with pytest.raises(KeyboardInterrupt):
            await anext(stream)
    with pytest.raises(EngineGenerateError, match="interrupted"):
        await outputs(stream)


@pytest.mark.parametrize("used", [False, True], ids=["unused", "used"])
@pytest.mark.parametrize("call", ["generate", "shutdown"])
def test_a_forked_child_gets_a_clear_error_and_the_parent_goes_on(tiny_model, used, call):
    def child():
        with pytest.raises(EngineDeadError, match="start the engine after forking"):
            asyncio.run(run(llm, "a")) if call == "generate" else llm.shutdown()
        llm._core._executor.runner.ops.kernels._join()  # as collecting the engine would

    llm = AsyncLLM(tiny_model)
    try:
        if used:
            asyncio.run(run(llm, "a"))
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(20)
        status = process.exitcode
        process.kill()
        process.join()
        process.close()
        assert status == 0
        assert asyncio.run(run(llm, "a")).finished
    finally:
        llm.shutdown()
