"""A grammar's time and memory are bounded at every step, and are no other request's concern."""

import asyncio
import contextlib
import gc
import os
import signal
import subprocess
import sys
import time
import zlib
from concurrent.futures import Future
from pathlib import Path

import pytest
from llguidance import LLParserLimits

from asyncllm import AsyncLLM, EngineDeadError, EngineGenerateError, VLLMValidationError
from asyncllm.engine.tuning import Tuning
from asyncllm.structured import guides, sandbox, sandbox_main
from asyncllm.structured.guides import SandboxLimits
from asyncllm.structured.mask_queue import AssignedGrammar, MaskQueue, RemoteMatcher
from asyncllm.structured.matcher import CACHED_GRAMMARS, Matcher, build_tokenizer
from asyncllm.structured.messages import MatcherSpec, Vocabulary, WorkerLimits
from asyncllm.types.errors import DeadEndError
from tests.engine.helpers import GREEDY, bits, gated, metric, outputs, random_prompt, run, until, until_idle
from tests.server.conftest import serving
from tests.structured.conftest import answers, held_to

MIB = 2**20
CHEAP, GENERAL = {"regex": "[a-m]{40}"}, {"regex": "([a-m][0-9]){20}"}
BYTES = Vocabulary([bytes([byte]) for byte in range(256)], [])


def hog(optionals, literal=300):
    """Behind the literal, one mask takes time and memory by the square of `optionals`: 40 MB for 4,000."""
    return {"grammar": f'start: ALL\nALL: "{"x" * literal}" {"PART " * (optionals // 50)}\nPART: /{"a?" * 50}/'}


def status(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return dict(line.split(":\t", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {"State": "X"}


def is_alive(pid):
    return status(pid)["State"][0] not in "XZ"


def processes(llm):
    server = llm._engine.guides._sandbox._server.process.pid
    return [server, *map(int, Path(f"/proc/{server}/task/{server}/children").read_text().split())]


@contextlib.contextmanager
def frozen(queue):
    """Stops the queue's worker, so that its masks are late for as long as this lasts."""
    pid = queue._worker.pid
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@pytest.fixture
def served_requests(monkeypatch):
    """For each mask request that a worker other than the scouts' has answered: its queue's name, and the request."""
    seen, complete = [], MaskQueue._complete

    def record(queue, matcher, request, reply):
        if queue.name != "scout":
            seen.append((queue.name, request))
        complete(queue, matcher, request, reply)

    monkeypatch.setattr(MaskQueue, "_complete", record)
    return seen


@pytest.fixture
def deaths(monkeypatch):
    """The queue of each worker that has died, but for the scouts'."""
    seen, died = [], MaskQueue._worker_died

    def record(queue, *rest):
        if queue.name != "scout":
            seen.append(queue.name)
        died(queue, *rest)

    monkeypatch.setattr(MaskQueue, "_worker_died", record)
    return seen


def limited(model, **limits):
    return AsyncLLM(model, _tuning=Tuning(sandbox=SandboxLimits(**limits)))


async def test_an_expensive_grammar_behind_a_literal_fails_alone_within_the_memory_bound(tiny_model):
    async with serving(tiny_model) as served:
        llm, others = served.llm, [GREEDY, held_to(CHEAP), held_to(GENERAL)]
        expected = [bits(await run(llm, "Go:", params)) for params in others]
        body = {"prompt": "Go:", "max_tokens": 400, "structured_outputs": hog(8000)}
        expensive, peak = asyncio.create_task(served.http.post("/v1/completions", json=body)), 0
        while not expensive.done():
            assert [bits(await run(llm, "Go:", params)) for params in others] == expected
            assert (await served.http.get("/health")).status_code == 200
            peak = max(peak, sum(int(status(pid).get("VmHWM", "0").split()[0]) for pid in processes(llm)) * 1024)
        assert expensive.result().status_code == 400
        assert "the grammar failed: it is too complex" in expensive.result().json()["error"]["message"]
        assert 0 < peak < 384 * MIB


@pytest.mark.parametrize("limits", [WorkerLimits(0.02, 1024 * MIB), WorkerLimits(60, 8 * MIB)], ids=["time", "memory"])
async def test_each_limit_holds_at_the_first_mask_and_at_a_later_one(tiny_model, limits):
    async with limited(tiny_model, general=limits, expensive=limits) as llm:
        with pytest.raises(VLLMValidationError, match="too complex"):
            await llm.submit("Go:", held_to({"regex": "(a?)" * 4000}))
        stream = await llm.submit("Go:", held_to(hog(4000, literal=20)))
        with pytest.raises(DeadEndError, match="too complex"):
            await outputs(stream)


async def test_a_grammar_that_outgrows_its_queue_moves_on_and_is_remembered(tiny_model, served_requests, deaths):
    choices = [f"n{i}" for i in range(10_000)]
    async with limited(tiny_model, general=WorkerLimits(60, 2 * MIB)) as llm:
        for _ in range(2):
            assert {answer.text for answer in await answers(llm, {"choice": choices}, n=2)} <= set(choices)
    assert (deaths, {queue for queue, _ in served_requests}) == (["general"], {"expensive"})


async def test_a_worker_that_fills_up_is_replaced_and_nobody_is_blamed(tiny_model, deaths):
    async with limited(tiny_model, general=WorkerLimits(60, 8 * MIB), expensive=WorkerLimits(60, 8 * MIB)) as llm:
        for number in range(CACHED_GRAMMARS):
            choices = [f"{number}n{i}" for i in range(3000)]
            assert (await answers(llm, {"choice": choices}))[0].text in choices
            if deaths:
                break
        assert (deaths, llm._engine.guides._expensive._worker) == (["general"], None)


@pytest.mark.parametrize("victim", ["worker", "all"])
async def test_answers_are_the_same_bits_when_the_sandbox_is_killed_under_them(llm, monkeypatch, deaths, victim):
    requests = [held_to(CHEAP, n=3, logprobs=2), held_to({"regex": "ab{9}"}, ignore_eos=True, max_tokens=40)]
    expected = [bits(await run(llm, "Go:", params)) for params in requests]
    serve, kills = MaskQueue._serve, [5, 20]

    def kill_and_serve(queue, matchers):
        if kills and queue.name == "cheap" and any(len(matcher.tokens) >= kills[0] for matcher in matchers):
            del kills[0]
            for pid in processes(llm) if victim == "all" else [queue._worker.pid]:
                os.kill(pid, signal.SIGKILL)
        serve(queue, matchers)

    monkeypatch.setattr(MaskQueue, "_serve", kill_and_serve)
    assert list(map(bits, await asyncio.gather(*(run(llm, "Go:", params) for params in requests)))) == expected
    assert deaths == ["cheap"] * 2


def test_a_long_answer_is_rebuilt_though_llguidance_has_no_budget_for_it_in_one_go(monkeypatch):
    little_fuel = LLParserLimits(step_lexer_fuel=2000, initial_lexer_fuel=2000)
    monkeypatch.setattr("asyncllm.structured.matcher._LIMITS", little_fuel)
    spec = MatcherSpec(zlib.compress(b"start: /a{5000}b/"), frozenset([0]))
    mask = Matcher(spec, build_tokenizer(BYTES)).advance(b"a" * 5000)
    assert int.from_bytes(mask, "little") == 1 << ord("b")


@pytest.mark.parametrize("prompt_logprobs", [None, 1])
async def test_a_late_mask_holds_up_nobody_and_changes_no_bit(llm, prompt_logprobs):
    prompt = random_prompt(32)  # its last row ends a block, which the others share
    params = held_to(GENERAL, logprobs=2, prompt_logprobs=prompt_logprobs, bad_words=["a1"], presence_penalty=1)
    expected = await run(llm, prompt, params)
    await llm.reset_prefix_cache()
    new_guide = await llm._engine.guides.prepare(params)
    with frozen(llm._engine.guides._general):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(llm._engine.guides, "prepare", lambda _: asyncio.sleep(0, new_guide))
            late = asyncio.create_task(outputs(await llm.submit(prompt, params)))
        async with asyncio.timeout(20):
            for other in (GREEDY, held_to(CHEAP)):
                assert (await run(llm, [*prompt, 5], other)).finished
        await until(lambda: not llm._core._steps)
        assert not late.done()
    result = (await late)[-1]
    assert (bits(result), result.prompt_logprobs) == (bits(expected), expected.prompt_logprobs)


async def test_a_late_mask_wakes_the_engine(llm, monkeypatch):
    monkeypatch.setattr(llm._loop, "_set_backstop", lambda loop: None)
    stream = await llm.submit("Go:", held_to(GENERAL))
    with frozen(llm._engine.guides._general):
        await until(lambda: llm._core.scheduler.running and not llm._core._steps)
    async with asyncio.timeout(10):
        assert (await outputs(stream))[-1].finished


async def test_a_stalled_answer_gives_its_seat_to_one_that_waits(tiny_model):
    async with AsyncLLM(tiny_model, max_num_seqs=1) as llm:
        llm._engine.guides._general, params = llm._engine.guides._expensive, held_to(GENERAL, logprobs=2)
        expected = await run(llm, "Go:", params)
        stream = await llm.submit("Go:", params)
        with frozen(llm._engine.guides._expensive):
            async with asyncio.timeout(10):
                assert (await run(llm, "Go:")).finished
        assert bits((await outputs(stream))[-1]) == bits(expected)
        assert metric(llm, "vllm:num_preemptions_total") == 1
        await until_idle(llm)


async def test_a_cheap_mask_does_not_queue_behind_every_expensive_or_new_one(llm, served_requests):
    queue = llm._engine.guides._general
    await answers(llm, GENERAL)

    def matcher(regex):
        return RemoteMatcher(
            AssignedGrammar(MatcherSpec(zlib.compress(f"start: /{regex}/".encode()), frozenset([2])), queue)
        )

    async def ask(matchers):
        with gated(queue, "_serve") as gate:  # so that they are all queued before one is chosen
            queue.submit(RemoteMatcher(matchers[0].grammar, is_released=True))
            await until(gate.reached.is_set)
            for one in matchers:
                one.mask = Future()
                queue.submit(one)
        await asyncio.gather(*(asyncio.wrap_future(one.mask) for one in matchers))

    crowd, cheap = [matcher("|".join(f"{k}n{i}" for i in range(3000))) for k in range(4)], matcher("a")
    await ask([*crowd, cheap])
    served_requests.clear()
    await ask([*crowd, cheap])
    assert served_requests[0][1].matcher_id == cheap.id
    new, small = [matcher("|".join(f"{k}m{i}" for i in range(3000))) for k in range(4)], matcher("b")
    served_requests.clear()
    await ask([*new, small, cheap])
    assert {cheap.id, small.id} <= {request.matcher_id for _, request in served_requests[:3]}


async def test_only_running_answers_have_matchers(tiny_model, monkeypatch):
    held, serve = [], MaskQueue._serve
    monkeypatch.setattr(
        MaskQueue, "_serve", lambda queue, matchers: serve(queue, matchers) or held.append(len(queue._tokens_sent))
    )
    async with AsyncLLM(tiny_model, max_num_seqs=4) as llm:
        assert len(await answers(llm, {"regex": "[ab]{3}"}, n=100)) == 100
    assert 4 <= max(held) <= 12


async def test_each_constraint_takes_its_queue(llm, served_requests):
    for constraint, queue in ((CHEAP, "cheap"), ({"json_object": True}, "cheap"), (GENERAL, "general")):
        await answers(llm, constraint, max_tokens=1)
        assert [name for name, request in served_requests if request.spec][-1] == queue


async def test_slow_compiles_hold_up_nobody_and_can_be_aborted(llm):
    await answers(llm, GENERAL, max_tokens=1)
    with frozen(llm._engine.guides._general):
        slow = [
            asyncio.create_task(run(llm, "Go:", held_to({"regex": f"({i})"}), request_id="slow")) for i in range(45)
        ]
        await until(lambda: llm._engine.guides._general._inbox.qsize())
        async with asyncio.timeout(20):
            assert (await answers(llm, {"json": {"const": 7}}))[0].text == "7"
            await llm.render_chat([{"role": "user", "content": "Hello"}])
        slow.pop().cancel()
        await llm.abort("slow")
    assert {output.outputs[0].finish_reason for output in await asyncio.gather(*slow)} == {"abort"}


async def test_shutdown_ends_the_processes_and_whoever_waits_for_them(llm):
    assert llm._engine.guides._sandbox._server is None
    for constraint in (CHEAP, GENERAL):
        await answers(llm, constraint, max_tokens=1)
    await until(lambda: llm._engine.guides._scout._worker)
    pids = processes(llm)
    with frozen(llm._engine.guides._general):
        waiting = [asyncio.create_task(answers(llm, {"regex": f"({i})"})) for i in range(20)]
        await until(lambda: llm._engine.guides._general._inbox.qsize())
        await llm.aclose()
        assert [os.path.exists(f"/proc/{pid}") for pid in pids] == [False] * 4
    assert set(map(type, await asyncio.gather(*waiting, return_exceptions=True))) == {EngineDeadError}


async def test_guides_that_are_dropped_end_their_processes(llm):
    own = guides.Guides(llm.tokenizer, 259, [2], lambda: None, SandboxLimits())
    await own.prepare(held_to(CHEAP))
    process = own._sandbox._server.process
    del own
    gc.collect()
    await until(lambda: process.returncode is not None)


async def test_a_sandbox_that_cannot_start_fails_the_request_and_is_tried_again(llm, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sandbox, "_MAIN", "")
        with pytest.raises(EngineGenerateError, match="can't start the grammars' sandbox"):
            await answers(llm, CHEAP)
    assert (await answers(llm, CHEAP))[0].finish_reason == "stop"


OWNER = """
import os, signal, sys
from asyncllm.structured.messages import WorkerLimits, Vocabulary
from asyncllm.structured.sandbox import Sandbox

signal.signal(signal.SIGINT, lambda *_: None)
sandbox = Sandbox(lambda: Vocabulary([b"a"], []))
first = sandbox.start_worker(WorkerLimits(1, 2**24))
server = sandbox._server.process.pid
os.killpg(0, signal.SIGINT)
second = sandbox.start_worker(WorkerLimits(1, 2**24))
print(server, sandbox._server.process.pid, first.pid, second.pid, flush=True)
sys.stdin.read()
"""


def test_the_processes_are_light_outlive_ctrl_c_and_end_with_a_killed_engine():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER], start_new_session=True, **pipes) as owner:
        server, *pids = map(int, owner.stdout.readline().split())
        assert server == pids[0]
        assert all(map(is_alive, pids))
        mapped = Path(f"/proc/{pids[1]}/maps").read_text()
        assert [name for name in ("llguidance", "numpy", "torch", "tokenizers") if f"/{name}/" in mapped] == [
            "llguidance"
        ]
        assert f" {sandbox_main.STACK_BYTES} " in Path(f"/proc/{pids[1]}/limits").read_text()
        os.kill(pids[1], signal.SIGSTOP)  # as deaf to its socket as one that is computing a slow mask
        owner.kill()
    deadline = time.monotonic() + 10
    while any(map(is_alive, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.001)
