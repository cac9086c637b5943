"""Measures decoding at long contexts, with 8-bit KV against 16-bit KV. Both servers have int8 weights.

Each server computes the prompts once. The two then take turns to decode from their prefix caches, and only steps in
which all streams decode are timed. A ratio is the 16-bit step's time divided by the 8-bit one's in the same round.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.served import serving, timed
from benchmarks.workloads import LARGE_MODEL, Workload


def complete(server, max_tokens, prompt):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return server.timed_events("/v1/completions", body)


def prefill(server, prompts):
    for prompt in prompts:
        complete(server, 1, prompt)


def step_seconds(server, prompts, max_tokens):
    with ThreadPoolExecutor(len(prompts)) as clients:
        answers = list(clients.map(partial(complete, server, max_tokens), prompts))
    for prompt, (*_, (_, last)) in zip(prompts, answers, strict=True):
        if (cached := last["usage"]["prompt_tokens_details"]["cached_tokens"]) != len(prompt) - 1:
            sys.exit(f"error: only {cached} tokens were cached: the contexts must be whole blocks, and fit the pool")
    streams = [
        [(at, len(one["token_ids"] or ())) for at, event in each for one in event["choices"]] for each in answers
    ]
    # The stream that began last has the company of all the others, until the first of them ends.
    first_end = min(stream[-1][0] for stream in streams)
    events = [event for event in max(streams, key=lambda stream: stream[0][0]) if event[0] <= first_end]
    if not (steps := sum(tokens for _, tokens in events[1:])):
        sys.exit("error: the streams never decoded together: raise --max-tokens")
    return (events[-1][0] - events[0][0]) / steps


def measure(args):
    """Returns the step's seconds in each round, by the KV's type."""
    # With one token more than the cache holds, even a stream's first step is a decode step.
    prompts = Workload(args.streams, args.context + 1, args.max_tokens).prompts()
    flags = ("--no-speculation", "--quantization", "int8", "--kv-cache-memory-bytes", str(args.pool_gib << 30))
    steps = {"auto": [], args.kv_cache_dtype: []}
    with ExitStack() as stack:
        servers = {kv: stack.enter_context(serving(args.model, *flags, "--kv-cache-dtype", kv)) for kv in steps}
        for kv, server in servers.items():
            print(f"  {kv}: the prompts took {timed(partial(prefill, server, prompts)):.1f} s", file=sys.stderr)
        for number in range(args.rounds):
            for kv in reversed(servers) if number % 2 else servers:
                steps[kv].append(step_seconds(servers[kv], prompts, args.max_tokens))
            times = "; ".join(f"{kv}: {each[-1] * 1e3:.1f} ms" for kv, each in steps.items())
            print(f"  round {number + 1}: {times}", file=sys.stderr)
    return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE_MODEL)
    parser.add_argument("--kv-cache-dtype", choices=("int8", "fp8"), default="int8")
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--context", type=int, default=4096, help="each stream's tokens before it decodes")
    parser.add_argument("--max-tokens", type=int, default=20, help="for each stream in each round")
    parser.add_argument("--pool-gib", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write each round's step times here")
    args = parser.parse_args()
    steps = measure(args)
    for title, times in zip(("16-bit", args.kv_cache_dtype), steps.values(), strict=True):
        print(f"{title} KV: {median(times) * 1e3:.1f} ms a step, {args.streams / median(times):.1f} tokens a second")
    ratios = [wide / narrow for wide, narrow in zip(*steps.values(), strict=True)]
    print(f"Ratio: {median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f}), over {args.rounds} rounds")
    if args.json:
        args.json.write_text(json.dumps({"model": args.model, "step_seconds": steps}, indent=1) + "\n")


if __name__ == "__main__":
    main()
