"""Sizes that can't work, and ranks that die or hang."""

import asyncio
import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from unittest.mock import Mock

import httpx
import psutil
import pytest
import torch

from asyncllm import AsyncLLM, EngineDeadError, StartupError
from asyncllm.engine import build_ranks
from asyncllm.ranks import local
from asyncllm.ranks.follower import Follower
from asyncllm.ranks.launcher import Placement
from asyncllm.worker.executor import ThreadExecutor
from asyncllm.worker.runner import Runner
from tests.engine.helpers import ENDLESS, outputs, run, until
from tests.ranks.support import PROMPT, followers
from tests.servers import EngineServer
from tests.tiny_models import write_tiny_llama

IMPATIENT = {"distributed_timeout_seconds": 2}


@pytest.mark.parametrize(
    ("config", "size", "message"),
    [
        ({}, 3, "is 3, which does not divide the model's 4 attention heads: use 1 or 2 or 4"),
        ({"num_attention_heads": 12, "num_key_value_heads": 3}, 2, "3 key/value heads: use 1$"),
        ({"intermediate_size": 80}, 4, "MLP width of 80 in steps of 8: use 1 or 2$"),
        ({}, 0, "tensor_parallel_size must be an integer from 1"),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused_before_any_weight_is_read(config, size, message, tmp_path):
    (write_tiny_llama(tmp_path, **config) / "model.safetensors").write_bytes(b"")
    with pytest.raises(StartupError, match=message):
        AsyncLLM(str(tmp_path), tensor_parallel_size=size)


def test_too_few_gpus_are_refused_with_the_sizes_that_fit(tiny_model, monkeypatch):
    monkeypatch.setattr(build_ranks, "select_device", lambda name: torch.device("cuda", 1))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    with pytest.raises(StartupError, match=r"is 4, .* from cuda:1 on, there are 3: use 1 or 2, or"):
        AsyncLLM(tiny_model, tensor_parallel_size=4)


def in_follower(monkeypatch, path):
    """Has the followers find this model."""
    make_job = build_ranks._follower_job
    monkeypatch.setattr(build_ranks, "_follower_job", lambda args, _, *rest: make_job(args, path, *rest))


def test_ranks_that_find_different_weights_do_not_start(tiny_model, tmp_path, monkeypatch, threads):
    in_follower(monkeypatch, write_tiny_llama(tmp_path, seed=1))
    with pytest.raises(StartupError, match="ranks 0 and 1 differ in their weights"):
        AsyncLLM(tiny_model, tensor_parallel_size=2)


def test_ranks_with_different_back_ends_do_not_start(tiny_model, monkeypatch, threads):
    make_job = build_ranks._follower_job
    monkeypatch.setattr(
        build_ranks, "_follower_job", lambda args, *rest: make_job(replace(args, backend="reference"), *rest)
    )
    with pytest.raises(StartupError, match=r"ranks 0 and 1 differ in their kernels .*'cpu'.*'reference'"):
        AsyncLLM(tiny_model, tensor_parallel_size=2)


async def test_a_rank_without_the_leaders_path_finds_the_model_by_its_name(tiny_model, tmp_path, monkeypatch, threads):
    in_follower(monkeypatch, tmp_path / "nowhere")
    async with AsyncLLM(tiny_model, tensor_parallel_size=2) as llm:
        assert (await run(llm, PROMPT)).finished


def test_a_followers_refusal_is_the_engines(tiny_model, tmp_path, monkeypatch):
    (shutil.copytree(tiny_model, tmp_path / "copy") / "model.safetensors").unlink()
    in_follower(monkeypatch, tmp_path / "copy")
    before = psutil.Process().children()
    with pytest.raises(StartupError, match=r"rank 1 has failed: .*model\.safetensors"):
        AsyncLLM(tiny_model, tensor_parallel_size=2)
    assert psutil.Process().children() == before


def test_a_follower_that_dies_at_start(tiny_model, monkeypatch):
    monkeypatch.setattr(local, "_MAIN", "raise SystemExit")
    with pytest.raises(StartupError, match="rank 1 has exited"):
        AsyncLLM(tiny_model, tensor_parallel_size=2)


async def assert_all_waiters_fail(llm, harm, message):
    streams = [await llm.submit({"prompt_token_ids": PROMPT[:length]}, ENDLESS) for length in (5, 50, 100)]
    await anext(streams[0])
    harm()
    for result in await asyncio.gather(*map(outputs, streams), return_exceptions=True):
        assert isinstance(result, EngineDeadError)
        assert message in str(result)
    with pytest.raises(EngineDeadError, match=message):
        await run(llm, PROMPT)


@pytest.mark.timeout(100)
@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGKILL, "rank 1 has exited"), (signal.SIGSTOP, "rank 1 has shown no sign of life")]
)
async def test_a_rank_that_dies_or_stops_fails_every_waiter(tiny_model, tmp_path, number, message):
    args = {"kv_store": tmp_path.as_uri(), "kv_chunk_size": 16, "max_num_seqs": 2} | IMPATIENT
    async with AsyncLLM(tiny_model, tensor_parallel_size=2, **args) as llm:
        (process,) = followers(llm)
        await assert_all_waiters_fail(llm, lambda: process.send_signal(number), message)
        await until(lambda: process.returncode is not None)


@pytest.mark.timeout(100)
@pytest.mark.parametrize(("rank", "message"), [(1, "a rank hangs"), (1, "rank 1 has failed"), (0, "rank 0 has failed")])
async def test_a_step_that_hangs_or_raises_on_one_rank(tiny_model, monkeypatch, threads, rank, message):
    launch, is_harmed = Runner.launch, threading.Event()

    def harmed(self, inputs, loads):
        if is_harmed.is_set() and (self is llm._core._executor.runner) == (rank == 0):
            if "hangs" in message:
                assert has_failed.wait(60)
            raise ZeroDivisionError
        return launch(self, inputs, loads)

    monkeypatch.setattr(Runner, "launch", harmed)
    async with AsyncLLM(tiny_model, tensor_parallel_size=2, **IMPATIENT) as llm:
        has_failed = llm._engine.role._watchdog._has_failed
        await assert_all_waiters_fail(llm, is_harmed.set, message)


@pytest.mark.timeout(100)
async def test_the_engine_closes_after_another_machine_has_vanished(tiny_model, monkeypatch, threads):
    """Its rank neither answers nor closes gloo's connections. A second loopback address stands for that machine."""
    launch, has_vanished, is_over = Runner.launch, threading.Event(), threading.Event()

    def vanishing(self, inputs, loads):
        if has_vanished.is_set() and self is not leaders_runner:
            is_over.wait(40)
            is_over.set()
            raise ZeroDivisionError
        return launch(self, inputs, loads)

    monkeypatch.setattr(Runner, "launch", vanishing)
    monkeypatch.setattr(local, "place", lambda *_: [Placement("cpu", 1, host=f"127.0.0.{n}") for n in (1, 2)])
    async with AsyncLLM(tiny_model, tensor_parallel_size=2, **IMPATIENT) as llm:
        leaders_runner = llm._core._executor.runner
        await assert_all_waiters_fail(llm, has_vanished.set, "a rank hangs")
    assert not is_over.is_set()
    is_over.set()


def test_a_follower_launches_no_step_after_one_has_failed():
    """On a GPU the next may be queued already, and its collectives would pass for those of the failed one."""
    runner, role = Mock(**{"launch.side_effect": MemoryError}), Follower(1, 2, Placement("cpu"), None, None)
    executor = ThreadExecutor(Mock(), lambda _: runner, role.wrap_runner)
    steps = [executor.submit([]) for _ in range(2)]
    executor.close()
    assert [type(step.exception()) for step in steps] == [MemoryError, RuntimeError]
    assert runner.launch.call_count == 1


def test_an_engine_that_is_dropped_ends_its_followers(tiny_model):
    (process,) = followers(AsyncLLM(tiny_model, tensor_parallel_size=2))
    gc.collect()
    assert process.returncode is not None


def test_an_idle_server_reports_a_dead_rank(tiny_model):
    with EngineServer(tiny_model, "--tensor-parallel-size", 2) as server:
        (follower,) = server.process.children()
        assert httpx.get(f"{server.url}/health").status_code == 200
        follower.kill()
        server.wait_until(lambda: httpx.get(f"{server.url}/health").status_code == 503)
        answer = httpx.post(f"{server.url}/v1/completions", json={"model": tiny_model, "prompt": "Hi"})
        assert answer.status_code == 503


def is_gone(process):
    """An orphan that nobody reaps stays as a zombie."""
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


async def test_no_follower_outlives_a_parent_that_is_killed(tiny_model):
    """One of the three is stopped, and a fork of the parent keeps the connections open."""
    script = f"""if True:
        import os, sys, asyncllm
        llm = asyncllm.AsyncLLM({tiny_model!r}, tensor_parallel_size=4)
        if os.fork():
            print(*(one.pid for one in llm._engine.role.launcher.processes), flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", script], **options) as parent:
        processes = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        try:
            processes[0].suspend()
            await until(lambda: processes[0].status() == psutil.STATUS_STOPPED)
            os.kill(parent.pid, signal.SIGKILL)
            await until(lambda: all(map(is_gone, processes)))
        finally:
            for process in processes:
                if not is_gone(process):
                    process.kill()
