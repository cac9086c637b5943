"""The loop's three figures: how idle the runner is, how long a stream stalls, and how a token's cost grows."""

import argparse
import asyncio
import contextlib
import random
import re
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from statistics import median

from asyncllm import AsyncLLM, SamplingParams
from asyncllm.types.sampling_params import RequestOutputKind
from asyncllm.worker.messages import SequenceResult, StepResult
from benchmarks.served import serving
from tests.tiny_models import REAL_MODEL, write_tiny_llama


def prompt(length, vocabulary=range(1000, 30000)):
    return random.choices(vocabulary, k=length)


def params(tokens, **options):
    return SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, output_kind=RequestOutputKind.DELTA, **options
    )


def report_idle(args, streams):
    """From the table that `--profile` logs at shutdown."""
    bodies = [
        {"prompt": prompt(2), "max_tokens": args.tokens, "temperature": 0, "ignore_eos": True} for _ in range(streams)
    ]
    with tempfile.TemporaryFile("w+") as log:
        with (
            contextlib.redirect_stderr(log),
            serving(args.model, "--profile", "--no-speculation", *args.serve_flags, show_log=True) as server,
            ThreadPoolExecutor(streams) as clients,
        ):
            list(clients.map(lambda body: server.stream("/v1/completions", body), bodies))
        log.seek(0)
        table = log.read().partition("Profile of the whole run")[2]
    idle, sampling = (re.search(rf"{name}.* (\S+%)", table)[1] for name in ("runner idle", "kernel sample"))
    print(f"Runner idle at {streams} streams over HTTP: {idle}, beside {sampling} for the sampling kernel")
    if args.verbose:
        print(table)


def report_gap(args):
    body = {"temperature": 0, "ignore_eos": True}

    def arrive():
        return server.stream("/v1/completions", body | {"prompt": prompt(args.prompt_tokens), "max_tokens": 1})[0]

    with serving(args.model, "--no-speculation", *args.serve_flags) as server, ThreadPoolExecutor(1) as other:
        for _ in range(args.rounds):
            times, arrival = [], None
            running = body | {"prompt": prompt(32), "max_tokens": None, "return_token_ids": True}
            with contextlib.closing(server.event_times("/v1/completions", running)) as stream:
                for moment in stream:
                    times.append(moment)
                    if len(times) == args.tokens:
                        arrival = other.submit(arrive)
                    if arrival and arrival.done():
                        break
            gaps = [later - earlier for earlier, later in pairwise(times)]
            usual, longest = median(gaps[: args.tokens - 1]), max(gaps[args.tokens - 1 :])
            print(
                f"Longest gap while {args.prompt_tokens} tokens arrive: {longest / usual:.1f}x the usual "
                f"{1000 * usual:.1f} ms; the prompt took {arrival.result():.2f} s, and {arrive():.2f} s alone"
            )


def answer_at_once(inputs):
    step, results = Future(), [SequenceResult(random.randrange(3, 259) if one.sample else None) for one in inputs]
    step.set_result(StepResult(results, time.monotonic()))
    return step


async def token_seconds(model, requests=100, cached_blocks=1000, tokens=100):
    """The loop's own time, with a runner that takes none. Every request is queued at once, for 8 seats."""

    async def read(length, tokens):
        async for _ in llm.generate(
            {"prompt_token_ids": prompt(length, range(3, 259))}, params(tokens, stop=["never"])
        ):
            pass

    async with AsyncLLM(model, device="cpu", max_num_seqs=8, num_gpu_blocks_override=cached_blocks) as llm:
        llm._core._executor.submit = answer_at_once
        await asyncio.gather(*(read(800, 1) for _ in range(cached_blocks // 50)))
        began = time.thread_time()
        await asyncio.gather(*(read(16, tokens) for _ in range(requests)))
        return (time.thread_time() - began) / (requests * tokens)


async def report_growth(rounds):
    cases = {
        "base": {},
        "requests": {"requests": 1000},
        "cached blocks": {"cached_blocks": 10_000},
        "output length": {"tokens": 1000},
    }
    with tempfile.TemporaryDirectory() as folder:
        model = str(write_tiny_llama(folder))
        costs = {name: min([await token_seconds(model, **case) for _ in range(rounds)]) for name, case in cases.items()}
    base = costs.pop("base")
    ratios = ", ".join(f"{name} {cost / base:.2f}x" for name, cost in costs.items())
    print(f"The loop's cost a token: {1e6 * base:.1f} µs; at ten times the {ratios}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--quantization")
    parser.add_argument("--only", nargs="+", choices=["idle", "gap", "growth"], default=["idle", "gap", "growth"])
    parser.add_argument("--tokens", type=int, default=256, help="in each stream")
    parser.add_argument("--prompt-tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--verbose", action="store_true", help="print the profiles")
    args = parser.parse_args()
    args.serve_flags = ["--quantization", args.quantization] if args.quantization else []
    if "idle" in args.only:
        for streams in (1, 32):
            report_idle(args, streams)
    if "gap" in args.only:
        report_gap(args)
    if "growth" in args.only:
        asyncio.run(report_growth(args.rounds))


if __name__ == "__main__":
    main()
