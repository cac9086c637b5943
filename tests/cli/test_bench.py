"""`asyncllm bench`. The command always runs where torch can't be imported."""

import asyncio
import json
import signal
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest

from asyncllm.cli.bench.load_generator import LoadGenerator, RequestTiming
from asyncllm.cli.bench.summary import summarize
from asyncllm.cli.bench.workloads import BenchPlan, WorkloadKind
from asyncllm.cli.client import AnswerDelta, ReportedUsage
from tests.cli.scripted import (
    DONE,
    ENVIRONMENT,
    HANG,
    KEY,
    client_command,
    delta,
    event,
    real_server,
    run_client,
    scripted,
    usage,
)

STANDARD_FIELDS = {"model", "messages", "max_tokens", "temperature", "stream", "stream_options"}
ANSWER = [delta(role="assistant"), delta("three tokens here"), delta(" two more", "length"), usage(10, 5), DONE]
SMALL = ("--requests", 6, "--input-tokens", 60, "--output-tokens", 8)


@pytest.fixture(scope="module")
def url(tiny_model):
    with real_server(tiny_model) as url:
        yield url


def bench(url, *arguments, status=0):
    done = run_client("bench", url, "--api-key", KEY, "--json", *arguments)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout), done.stderr


def in_turn(*answers):
    """A script for the requests after the warm-up."""
    remaining = iter([ANSWER, *answers])
    return lambda _: next(remaining)


def prompt_tokens_served(url):
    metrics = httpx.get(f"{url}/metrics", headers={"Authorization": f"Bearer {KEY}"}, trust_env=False).text
    return sum(float(line.split()[-1]) for line in metrics.splitlines() if line.startswith("vllm:prompt_tokens_total"))


@pytest.mark.parametrize(
    ("arguments", "least_cached", "most_cached"),
    [
        (["random"], 0, 0.02),
        (["shared-document", "--documents", 2], 0.4, 4 / 6),
        (["multi-turn", "--turns", 3], 0.4, 0.55),
        (["multi-turn", "--turns", 3, "--completions"], 0.4, 0.55),
    ],
)
def test_workloads_on_our_server(url, arguments, least_cached, most_cached):
    report, _ = bench(url, *arguments, *SMALL, "--concurrency", 1)
    assert (report["completed"], report["failed"], report["output_tokens"]) == (6, 0, 48)
    assert least_cached <= report["cached_share"] <= most_cached


def test_the_printed_seed_sends_the_same_prompts_again(url):
    before = prompt_tokens_served(url)
    first, _ = bench(url, *SMALL, "--request-rate", 100)
    assert 0 < prompt_tokens_served(url) - before - first["prompt_tokens"] < 40  # the warm-up's
    again, _ = bench(url, *SMALL, "--seed", first["settings"]["seed"])
    assert again["prompt_tokens"] == first["prompt_tokens"]
    assert first["cached_share"] < 0.02 < 0.9 < again["cached_share"]


def test_a_server_with_only_the_standard_fields():
    with scripted(lambda body: ANSWER if set(body) <= STANDARD_FIELDS else (400, b"unknown field")) as server:
        done = run_client("bench", server.url, "--requests", 3)
    assert (done.returncode, done.stderr) == (0, "note: the server refuses ignore_eos, so answers may end early\n")
    assert "3 completed and 0 failed" in done.stdout
    assert "Output tokens  5.0 a request" in done.stdout
    assert "Cached" not in done.stdout


def test_tokens_are_not_guessed_without_usage():
    with scripted(lambda _: [delta("a"), delta("b", "stop")]) as server:
        done = run_client("bench", server.url, "--requests", 1)
    assert "unknown: the server did not report usage" in done.stdout
    assert "Time to first token" in done.stdout
    assert "Time a token" not in done.stdout


def test_failures_are_counted_by_cause():
    answers = [
        ANSWER,
        (503, b'{"detail": "busy"}'),
        [delta("a")],
        [event({"error": {"message": "lost"}}), DONE],
        [HANG],
    ]
    with scripted(in_turn(*answers)) as server:
        report, errors = bench(server.url, "--requests", 5, "--concurrency", 1, "--timeout", 2, status=1)
    assert (report["completed"], report["failed"], report["output_tokens"]) == (1, 4, 5)
    assert errors.splitlines() == [
        "error: 1 failed: HTTP 503 from /v1/chat/completions: busy",
        "error: 1 failed: the stream ended in the middle of the answer",
        "error: 1 failed: the answer failed: lost",
        "error: 1 failed: the server was silent for 2 s",
    ]


def test_a_conversation_carries_its_answers_and_ends_at_a_failure():
    with scripted(in_turn(ANSWER, (500, b""))) as server:
        report, _ = bench(server.url, "multi-turn", "--requests", 4, status=1)
    assert (report["completed"], report["failed"]) == (1, 3)
    answer = {"role": "assistant", "content": "three tokens here two more"}
    assert server.bodies[2]["messages"][:2] == [*server.bodies[1]["messages"], answer]


async def test_concurrency_is_reached_and_not_passed():
    counts = [0]

    async def stream(*_):
        counts.append(counts[-1] + 1)
        for _ in range(100):  # time for every other request to start, if it may
            await asyncio.sleep(0)
        counts.append(counts[-1] - 1)
        yield AnswerDelta("a", "", "stop", None)

    plan, timings = BenchPlan(WorkloadKind.RANDOM, 10, 1, 1, 1, 1, concurrency=3, request_rate=None, seed=0), []
    await LoadGenerator(SimpleNamespace(stream=stream), "model", True, 0, True).run(plan, plan.users(), timings.append)
    assert (len(timings), max(counts)) == (10, 3)


def test_requests_wait_for_their_time():
    with scripted(lambda _: ANSWER) as server:
        report, _ = bench(server.url, "--requests", 5, "--request-rate", 5, "--seed", 1)
    last = BenchPlan(WorkloadKind.RANDOM, 5, 1, 1, 1, 1, 1, 5.0, 1).users()[-1]
    assert report["seconds"] > last.start - 0.01 > 0.3


def test_ctrl_c_reports_what_had_ended():
    with scripted(in_turn(ANSWER, [HANG])) as server:
        command = client_command("bench", server.url, "--concurrency", 1, "--json")
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a child would inherit "ignore"
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT) as process:
            signal.signal(signal.SIGINT, handler)
            assert server.hanging.wait(60)
            process.send_signal(signal.SIGINT)
            report = json.load(process.stdout)
    assert (process.returncode, report["completed"], report["interrupted"]) == (130, 1, True)


@pytest.mark.parametrize("workload", WorkloadKind)
def test_a_plan_keeps_its_count_and_rate(workload):
    plan = BenchPlan(workload, 4001, 3, 1, documents=2, turns=4, concurrency=1, request_rate=10.0, seed=0)
    users = plan.users()
    assert users == plan.users() != replace(plan, seed=1).users()
    assert sum(len(user.messages) for user in users) == 4001
    assert users[-1].start == pytest.approx(400, rel=0.1)


def test_figures():
    timings = [
        RequestTiming([1.0, 1.5, 3.0], 3.0, ReportedUsage(100, 9, 50)),
        RequestTiming([2.0], 2.0, ReportedUsage(300, 7, 0)),  # all in one event, which says nothing of a token's time
        RequestTiming(error="lost"),
    ]
    report = summarize(timings, 4.0)
    assert (report["requests_per_second"], report["output_tokens_per_second"]) == (0.5, 4.0)
    assert (report["prompt_tokens_per_second"], report["cached_share"], report["errors"]) == (100, 0.125, {"lost": 1})
    latency = report["latency_ms"]
    assert latency["time_to_first_token"] == pytest.approx(
        {"mean": 1500, "p50": 1500, "p90": 1900, "p99": 1990, "max": 2000}
    )
    assert (latency["gap"]["p50"], latency["gap"]["max"], latency["end_to_end"]["mean"]) == (1000, 1500, 2500)
    assert set(latency["time_per_token"].values()) == {250}
