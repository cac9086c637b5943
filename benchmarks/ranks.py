"""Tensor parallelism on the CPU: each rank's memory for weights, and the speed against one rank.

A rank's memory is the anonymous memory of its process once the server is healthy, less that of the same server on a
model with next to no weights.
"""

import argparse
import json
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from benchmarks.served import serving, timed
from benchmarks.workloads import LARGE_MODEL, WARM_UP, Workload
from tests.tiny_models import write_tiny_llama

MIB = 2**20
WORKLOADS = [Workload(1, 16, 48), Workload(1, 512, 1), Workload(16, 16, 16)]


def flags(size, quantization):
    return (
        "--tensor-parallel-size",
        str(size),
        "--no-speculation",
        *(["--quantization", quantization] * bool(quantization)),
    )


def memory_by_rank(model, size, quantization):
    with serving(model, *flags(size, quantization)) as server:
        leader = psutil.Process(server.process.pid)
        statuses = [Path(f"/proc/{one.pid}/status").read_text() for one in (leader, *leader.children())]
    return [1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1]) for status in statuses]


def report_memory(model, sizes, quantization):
    with tempfile.TemporaryDirectory() as folder:
        tiny = str(write_tiny_llama(folder))
        for size in (1, *sizes):
            pairs = zip(*(memory_by_rank(one, size, quantization) for one in (model, tiny)), strict=True)
            weights = [loaded - bare for loaded, bare in pairs]
            if size == 1:
                (whole,) = weights
            shares = ", ".join(f"{one / MIB:.0f} MiB ({one * size / whole:.1%})" for one in weights)
            print(f"{size} ranks, and each one's percentage of an equal share: {shares}", flush=True)


def run(server, workload):
    def complete(prompt):
        return server.stream(
            "/v1/completions", {"prompt": prompt, "max_tokens": workload.output_tokens, "ignore_eos": True}
        )

    with ThreadPoolExecutor(workload.streams) as pool:
        list(pool.map(complete, workload.prompts()))


def report_speed(model, size, quantization, rounds):
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(model, *flags(one, quantization))) for one in (1, size)]
        for server in servers:
            run(server, WARM_UP)
        for workload in WORKLOADS:
            turns = [[timed(partial(run, server, workload)) for server in servers] for _ in range(rounds)]
            ratios = [one / several for one, several in turns]
            print(
                f"{json.dumps(workload)}: {size} ranks take {median(several for _, several in turns):.2f} s, at "
                f"{median(ratios):.2f} times the speed of one ({min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE_MODEL)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 4], help="the speed is measured with the first")
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=3, help="0 measures only the memory")
    options = parser.parse_args()
    report_memory(options.model, options.sizes, options.quantization)
    if options.rounds:
        report_speed(options.model, options.sizes[0], options.quantization, options.rounds)


if __name__ == "__main__":
    main()
