import asyncio
import contextlib
import gc
import subprocess
import sys
import threading
import weakref
from dataclasses import replace

import pytest

from asyncllm import AsyncLLM, EngineDeadError, EngineGenerateError, SamplingParams
from asyncllm.ops.backend import Download
from tests.engine.helpers import ENDLESS, GREEDY, bits, gated, metric, outputs, run, until, until_idle


def aborts(llm):
    return metric(llm, "vllm:request_success_total", finished_reason="abort")


async def test_closing_a_generator_aborts_it_and_no_more_steps_run(llm):
    stream = llm.generate("a", ENDLESS)
    await anext(stream)
    await stream.aclose()
    steps = metric(llm, "vllm:iteration_tokens_total_count")
    await until_idle(llm)
    assert (aborts(llm), metric(llm, "vllm:iteration_tokens_total_count")) == (1, steps)


@pytest.mark.parametrize("entry", ["generate", "submit"])
async def test_cancelling_a_task_aborts_it_running_or_queued(tiny_model, entry):
    async def read():
        await outputs(llm.generate("a", ENDLESS) if entry == "generate" else await llm.submit("a", ENDLESS))

    async with AsyncLLM(tiny_model, max_num_seqs=1) as llm:
        tasks = [asyncio.create_task(read()) for _ in range(2)]
        await until(lambda: metric(llm, "vllm:generation_tokens_total"))
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert aborts(llm) == 2
        await until_idle(llm)


async def test_abort_ends_every_stream_of_those_ids_and_no_other(llm):
    streams = [await llm.submit("a", replace(ENDLESS, n=2), name) for name in ("ab", "ab", "c", "a")]
    await anext(streams[0])
    await llm.abort("ab")
    await llm.abort(["c", "unknown"])
    for stream in streams[:3]:
        last = (await outputs(stream))[-1]
        assert last.finished
        assert [answer.finish_reason for answer in last.outputs] == ["abort", "abort"]
    assert not (await anext(streams[3])).finished


@pytest.mark.parametrize(("entry", "method"), [("generate", "encode"), ("chat", "apply_chat_template")])
async def test_long_text_is_prepared_off_the_loop_and_can_be_aborted_meanwhile(llm, entry, method):
    text = "long " * 500
    prompt = text if entry == "generate" else [{"role": "user", "content": text}]
    with gated(llm.tokenizer, method) as gate:
        task = asyncio.create_task(outputs(getattr(llm, entry)(prompt, GREEDY, "long")))
        await until(gate.reached.is_set)
        assert (await run(llm, [5], replace(GREEDY, detokenize=False))).finished
        await llm.abort("long")
    assert (await task)[-1].outputs[0].finish_reason == "abort"


@pytest.mark.parametrize("fields", [{"allowed_token_ids": [2]}, {"allowed_token_ids": [2, 7], "stop_token_ids": [7]}])
async def test_a_request_that_bans_every_token_is_refused(llm, fields):
    with pytest.raises(ValueError, match=r"^min_tokens must be 0"):
        await llm.submit("a", SamplingParams(min_tokens=1, **fields))
    assert (await run(llm, "a", SamplingParams(min_tokens=1, ignore_eos=True, **fields))).finished


async def test_a_request_that_cannot_be_sampled_fails_alone(llm, monkeypatch):
    monkeypatch.setattr(
        "asyncllm.engine.requests.input_checker.InputChecker._check_some_token_allowed", lambda *_: None
    )
    other = await llm.submit("fine", GREEDY)
    all_banned = SamplingParams(n=2, allowed_token_ids=[7], stop_token_ids=[7], min_tokens=4)
    with pytest.raises(EngineGenerateError, match="all are banned"):
        await run(llm, "a", all_banned)
    assert (await outputs(other))[-1].outputs[0].finish_reason == "length"
    await until_idle(llm)
    await llm.check_health()


async def test_an_exception_in_one_requests_text_fails_it_alone(llm, monkeypatch):
    token_bytes = llm.tokenizer.token_bytes
    monkeypatch.setattr(llm.tokenizer, "token_bytes", lambda token: None if token == 7 else token_bytes(token))
    other = await llm.submit("fine", SamplingParams(allowed_token_ids=[8]))
    with pytest.raises(EngineGenerateError):
        await run(llm, "a", SamplingParams(allowed_token_ids=[7]))
    assert (await outputs(other))[-1].outputs[0].token_ids == [8] * 16


async def test_if_a_step_fails_every_waiter_gets_the_error_and_health_fails(tiny_model):
    async with AsyncLLM(tiny_model, max_num_seqs=2) as llm:
        tasks = [asyncio.create_task(run(llm, "a", ENDLESS)) for _ in range(4)]
        await until(lambda: metric(llm, "vllm:generation_tokens_total"))
        llm._core._executor.runner._spans = lambda _: 1 / 0
        for error in await asyncio.gather(*tasks, return_exceptions=True):
            assert (type(error), type(error.__cause__)) == (EngineDeadError, ZeroDivisionError)
        assert (llm.errored, llm.is_running, llm.is_stopped) == (True, False, True)
        for call in (llm.check_health(), llm.submit("a")):
            with pytest.raises(EngineDeadError, match="ZeroDivisionError"):
                await call


@pytest.mark.parametrize("how", ["aclose", "shutdown", "shutdown on a thread"])
async def test_closing_fails_the_waiters_frees_the_model_and_may_be_repeated(tiny_model, tmp_path, how):
    llm = AsyncLLM(tiny_model, kv_store=tmp_path.as_uri(), kv_chunk_size=16)
    kv = weakref.ref(llm._core._executor.runner.kv.caches[0].data)
    tasks = [asyncio.create_task(run(llm, "a" * 40, ENDLESS)) for _ in range(5)]
    await until(lambda: metric(llm, "vllm:generation_tokens_total"))
    if how == "aclose":
        await asyncio.gather(llm.aclose(), llm.aclose())
    elif how == "shutdown":
        llm.shutdown()
    else:
        await asyncio.to_thread(llm.shutdown)
    assert [type(error) for error in await asyncio.gather(*tasks, return_exceptions=True)] == [EngineDeadError] * 5
    llm.shutdown()
    await llm.aclose()
    with pytest.raises(EngineDeadError, match="shut down"):
        await run(llm, "a")
    await until(lambda: len(asyncio.all_tasks()) == 1)
    gc.collect()
    assert kv() is None


@pytest.mark.usefixtures("certain_hits")
def test_an_engine_made_outside_a_loop_serves_one_loop_after_another(tiny_model, tmp_path):
    llm = AsyncLLM(tiny_model, kv_store=tmp_path.as_uri(), kv_chunk_size=16, enable_prefix_caching=False)

    async def leave_steps_in_flight():
        await anext(await llm.submit("b" * 40, ENDLESS, "left"))

    async def finish():
        await llm.abort("left")
        result = await run(llm, "a" * 40)
        await until_idle(llm)
        return result

    try:
        first = asyncio.run(finish())
        asyncio.run(leave_steps_in_flight())
        again = asyncio.run(finish())
    finally:
        llm.shutdown()
    assert (again.num_cached_tokens, bits(again)) == (32, bits(first))


def test_steps_that_finish_while_the_loop_ends_leave_no_store_open(tiny_model, tmp_path):
    llm = AsyncLLM(tiny_model, kv_store=tmp_path.as_uri(), kv_chunk_size=16)

    async def read_on_when_closed(stream):
        try:
            yield
        finally:
            while len((await anext(stream)).outputs[0].token_ids) < 40:
                pass

    async def main():
        await anext(reader := read_on_when_closed(await llm.submit("b" * 40, ENDLESS)))
        return asyncio.get_running_loop(), reader

    try:
        loop, _ = asyncio.run(main())
        assert asyncio.all_tasks(loop) == set()
    finally:
        llm.shutdown()


def test_shutdown_leaves_no_task_on_a_loop_that_has_only_paused(tiny_model, mock_server):
    llm = AsyncLLM(tiny_model, kv_store=mock_server.url, kv_chunk_size=16)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(run(llm, "a" * 40))
        llm.shutdown()
        assert (asyncio.all_tasks(loop), len(mock_server.chunks)) == (set(), 2)


@pytest.mark.parametrize("thread", ["runner", "waiter"])
async def test_a_thread_that_cannot_be_bound_to_the_device_fails_the_engine(tiny_model, monkeypatch, thread):
    def bind_thread(_):
        if thread in threading.current_thread().name:
            raise RuntimeError("the device is lost")

    monkeypatch.setattr("asyncllm.ops.cpu.backend.CpuOps.bind_thread", bind_thread)
    monkeypatch.setattr("asyncllm.ops.cpu.backend.CpuOps.download", lambda *_: Download(object(), None))  # as on a GPU
    async with AsyncLLM(tiny_model, device="cpu") as llm, asyncio.timeout(30):
        with pytest.raises(EngineDeadError, match="thread initializer failed"):
            await run(llm, "a")


async def test_a_second_open_loop_is_refused(llm):
    await run(llm, "a")
    with pytest.raises(RuntimeError, match="another event loop"):
        await asyncio.to_thread(asyncio.run, run(llm, "a"))


def test_a_program_that_never_closes_its_engine_still_exits(tiny_model, mock_server):
    mock_server.inject("stall", on="put")
    code = """
import sys, uvloop
from asyncllm import AsyncLLM, SamplingParams
llm = AsyncLLM(sys.argv[1], kv_store=sys.argv[2], kv_chunk_size=16)
async def main():
    async for output in llm.generate("a" * 40, SamplingParams(max_tokens=None, ignore_eos=True)):
        if len(output.outputs[0].token_ids) > 50:
            return
uvloop.run(main())
"""
    result = subprocess.run([sys.executable, "-c", code, tiny_model, mock_server.url], capture_output=True, timeout=120)
    assert result.returncode == 0
    assert b"had not reached" in result.stderr
    assert b"Traceback" not in result.stderr
