"""Shared fixtures, and the check that fails any test that leaves a task, thread or descriptor behind."""

import asyncio
import contextlib
import gc
import inspect
import os
import sys
import threading
import time

import pytest
import uvloop

# A thread or task that was told to stop may take a moment to be gone.
GRACE_SECONDS = 2.0

# Idle threads of torch and NumPy would spin, on cores that other tests need. Both read these as they are imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--every-entry", action="store_true", help="interrupt at every entry to a function, not at one")


def pytest_configure(config):
    for name in ("HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        os.environ.setdefault(name, "1")
    # libuv's first loop opens a pipe for the life of the process. Open it now, or the leak check would blame a test.
    uvloop.new_event_loop().close()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million objects that are never freed, and every full collection would scan them again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.fixture
def certain_hits(monkeypatch):
    """For a test that counts loaded tokens. With the grace that ships, a tiny model may outrun a sound store."""
    monkeypatch.setenv("ASYNCLLM_KV_GRACE_MS", "600000")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny seeded Llama, as a string. Don't change its files."""
    from tests.tiny_models import write_tiny_llama

    return str(write_tiny_llama(tmp_path_factory.mktemp("tiny-llama")))


@pytest.fixture(scope="session")
def real_model():
    """The real model's name. It is fetched here, so that no test is blamed for the hub client's sockets."""
    from asyncllm.checkpoints.folder import find_folder
    from tests.tiny_models import REAL_MODEL

    find_folder(REAL_MODEL)
    return REAL_MODEL


@pytest.fixture(scope="session")
def real_folder():
    """The real model's files, without its weights."""
    from asyncllm.checkpoints.folder import find_folder
    from tests.tiny_models import REAL_MODEL

    return find_folder(REAL_MODEL, weights=False)


@pytest.fixture(scope="session")
def byte_level(real_folder):
    from asyncllm.text.tokenizer import Tokenizer

    return Tokenizer.load(real_folder)


@pytest.fixture
def mock_server():
    from asyncllm.mocks import MockLmcacheServer

    with MockLmcacheServer() as server:
        yield server


@pytest.fixture(autouse=True)
def _no_leaks(request, _no_leaked_threads_or_descriptors):
    """In this order, tasks are checked while the test's event loop runs, and the rest once it has closed."""
    if inspect.iscoroutinefunction(getattr(request, "function", None)):
        request.getfixturevalue("_no_leaked_tasks")


@pytest.fixture
def _no_leaked_threads_or_descriptors():
    threads, descriptors = set(threading.enumerate()), _open_descriptors()
    yield
    leaks = _leaked_threads(threads)
    if _open_descriptors() - descriptors:
        gc.collect()
        leaks += [f"descriptor {number} ({target})" for number, target in _open_descriptors() - descriptors]
    if leaks:
        pytest.fail(f"the test left behind: {', '.join(leaks)}", pytrace=False)


@pytest.fixture
async def _no_leaked_tasks():
    yield
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        _, pending = await asyncio.wait(others, timeout=GRACE_SECONDS)
        if pending:
            pytest.fail(f"the test left tasks behind: {pending}", pytrace=False)


def _leaked_threads(before):
    deadline = time.monotonic() + GRACE_SECONDS
    new = [thread for thread in threading.enumerate() if thread not in before and not _is_foreign(thread)]
    for thread in new:
        thread.join(max(deadline - time.monotonic(), 0))
    return [f"thread {thread.name}" for thread in new if thread.is_alive() and not _is_foreign(thread)]


def _is_foreign(thread):
    """tqdm keeps one monitor for the life of the process, and a dummy stands for a native thread.

    anyio keeps a pool for the whole process, whose threads end by themselves. Only one that is still busy is a leak.
    """
    if thread.name == "AnyIO worker thread" and hasattr(thread, "pool"):
        return thread in thread.pool.idle_workers
    return type(thread).__name__ in ("TMonitor", "_DummyThread")


def _open_descriptors():
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():  # the driver opens its own at will, and keeps them
        return set()
    found = set()
    with contextlib.suppress(FileNotFoundError):  # only Linux has this
        for number in os.listdir("/proc/self/fd"):
            with contextlib.suppress(FileNotFoundError):  # the listing's own
                found.add((number, os.readlink(f"/proc/self/fd/{number}")))
    return found
