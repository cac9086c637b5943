"""`asyncllm bench`: its flags, its progress bar and its output."""

import asyncio
import json
import random
import time
from contextlib import aclosing
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from asyncllm.cli.bench.workloads import BenchPlan, WorkloadKind
from asyncllm.cli.client_flags import DEFAULT_URL, ApiKey, Model, Url
from asyncllm.cli.report import one_line_errors

if TYPE_CHECKING:
    from asyncllm.cli.bench.load_generator import LoadGenerator, RequestTiming

CONCURRENCY = 8


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < float("inf"):
        raise typer.BadParameter(f"{value} is not a positive number")
    return value


def bench(
    workload: Annotated[WorkloadKind, typer.Argument(help="What the prompts have in common.")] = WorkloadKind.RANDOM,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: Model = None,
    requests: Annotated[int, typer.Option(help="How many in all; each turn is one.", min=1)] = 32,
    input_tokens: Annotated[int, typer.Option(help="Words in a prompt, a document or a turn.", min=1)] = 256,
    output_tokens: Annotated[int, typer.Option(help="Tokens in an answer.", min=1)] = 64,
    documents: Annotated[int, typer.Option(help="For shared-document: how many there are.", min=1)] = 1,
    turns: Annotated[int, typer.Option(help="For multi-turn: turns in a conversation.", min=1)] = 4,
    concurrency: Annotated[
        int | None,
        typer.Option(help="Most requests at once.", min=1, show_default=f"{CONCURRENCY}; no limit at a rate"),
    ] = None,
    request_rate: Annotated[float | None, typer.Option(help="Poisson arrivals a second.", callback=_positive)] = None,
    seed: Annotated[int | None, typer.Option(help="For prompts and arrivals.", show_default="a new one")] = None,
    temperature: Annotated[float, typer.Option(help="For sampling.", min=0)] = 0.0,
    ignore_eos: Annotated[bool, typer.Option(help="Ask for answers of the full length.")] = True,
    chat: Annotated[bool, typer.Option("--chat/--completions", help="The route.")] = True,
    timeout: Annotated[float, typer.Option(help="Seconds of silence that fail a request.", callback=_positive)] = 600,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Measure the latency and throughput of any OpenAI server."""
    import uvloop

    from asyncllm.cli.bench.load_generator import LoadGenerator
    from asyncllm.cli.bench.summary import failures, table
    from asyncllm.cli.client import OpenAIClient

    concurrency = concurrency or (requests if request_rate else CONCURRENCY)
    seed = random.randrange(10**9) if seed is None else seed  # a second run with the same prompts would hit the cache
    plan = BenchPlan(workload, requests, input_tokens, output_tokens, documents, turns, concurrency, request_rate, seed)

    async def measure() -> dict[str, Any]:
        async with aclosing(OpenAIClient(url, api_key, timeout)) as client:
            name = model or await client.first_model()
            generator = LoadGenerator(client, name, chat, temperature, ignore_eos)
            await generator.warm_up()
            if ignore_eos and not generator.ignore_eos:
                typer.echo("note: the server refuses ignore_eos, so answers may end early", err=True)
            settings = {"url": client.address, "model": name, "chat": chat, "temperature": temperature}
            settings |= asdict(plan) | {"ignore_eos": generator.ignore_eos}
            return {"settings": settings} | await _run(generator, plan)

    with one_line_errors():
        report = uvloop.run(measure())
    typer.echo(json.dumps(report, indent=2) if as_json else table(report))
    for line in failures(report):
        typer.echo(f"error: {line}", err=True)
    if report["interrupted"]:
        typer.echo("note: interrupted; only the requests that had ended are counted", err=True)
        raise typer.Exit(130)
    if report["failed"]:
        raise typer.Exit(1)


async def _run(generator: "LoadGenerator", plan: BenchPlan) -> dict[str, Any]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from asyncllm.cli.bench.summary import summarize

    timings: list[RequestTiming] = []
    console, users, interrupted = Console(stderr=True), plan.users(), False
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task("Requests", total=plan.requests)

        def done(timing: "RequestTiming") -> None:
            timings.append(timing)
            progress.advance(bar)

        start, cpu_start = time.perf_counter(), time.process_time()
        try:
            await generator.run(plan, users, done)
        except asyncio.CancelledError:  # Ctrl-C
            interrupted = True
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return summarize(timings, seconds) | {"client_cpu_seconds": cpu_seconds, "interrupted": interrupted}
