"""Measures what speculation gains on rewriting a text and loses on free text, with two servers that take turns.

A ratio is the time without speculation divided by the time with it. Both servers must give the same tokens.
"""

import argparse
import json
import shlex
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

from benchmarks.served import serving
from benchmarks.texts import FREE, REWRITES
from tests.tiny_models import REAL_MODEL

GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.8, "top_p": 0.95}


class Turn(NamedTuple):
    seconds: float
    first_token_seconds: float
    tokens: list  # for each request
    texts: list


def trials(number, max_tokens):
    """Each workload's trials for round `number`. A trial is a list of requests that are sent at once."""
    begun = {"continue_final_message": True, "add_generation_prompt": False, "max_tokens": max_tokens or 256}
    free = [{"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens or 128} for text in FREE]
    sampled = [body | SAMPLED | {"seed": number * len(free) + index} for index, body in enumerate(free)]
    return {
        "rewrite": [[{"messages": rewrite.messages()} | begun | GREEDY] for rewrite in REWRITES.values()],
        "greedy": [[body | GREEDY] for body in free],
        "sampled": [[body] for body in sampled],
        "batched": [sampled],
    }


def take_turn(server, bodies):
    def complete(body):  # the salt keeps a repeated prompt out of the prefix cache
        return server.stream("/v1/chat/completions", body | {"return_token_ids": True, "cache_salt": uuid.uuid4().hex})

    with ThreadPoolExecutor(len(bodies)) as clients:
        start = time.perf_counter()
        firsts, streams = zip(*clients.map(complete, bodies), strict=True)
        seconds = time.perf_counter() - start
    choices = [[choice for event in events for choice in event["choices"]] for events in streams]
    tokens = [[token for choice in each for token in choice.get("token_ids") or ()] for each in choices]
    texts = ["".join(choice["delta"].get("content") or "" for choice in each) for each in choices]
    assert all(tokens), "the server returned no token ids"
    return Turn(seconds, min(firsts), tokens, texts)


def describe_rewrites(pairs):
    """Prints each rewrite's gain, and whether the model really reproduced the text and made the edit."""
    for index, (name, rewrite) in enumerate(REWRITES.items()):
        (text,), (tokens,) = pairs[index][0].texts, pairs[index][0].tokens
        answer = rewrite.opening + text
        alike = SequenceMatcher(None, rewrite.text.split(), answer.split(), autojunk=False).ratio()
        edit = "has" if rewrite.new in answer and rewrite.old not in answer else "LACKS"
        ratio = median(plain.seconds / guessing.seconds for plain, guessing in pairs[index :: len(REWRITES)])
        print(f"The {name}: {ratio:.2f}x; {len(tokens)} tokens, {alike:.0%} like the original; it {edit} the edit")


def describe(ratios):
    low, _, high = quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
    return f"{median(ratios):.3f}x ({low:.2f}-{high:.2f}; {min(ratios):.2f}-{max(ratios):.2f})"


def ratios_of(pairs):
    return {
        "whole": [plain.seconds / guessing.seconds for plain, guessing in pairs],
        "after_first_token": [
            (plain.seconds - plain.first_token_seconds) / (guessing.seconds - guessing.first_token_seconds)
            for plain, guessing in pairs
        ],
    }


def measure(args):
    """Returns each workload's pairs of turns, in which the first ran without speculation and the second with it."""
    pairs = {name: [] for name in args.workloads}
    with (
        serving(args.model, "--no-speculation", *args.serve_flags) as plain,
        serving(args.model, "--speculation", *args.serve_flags) as guessing,
    ):
        for server in (plain, guessing):
            take_turn(server, trials(0, 16)["rewrite"][0])
        for number in range(args.rounds):
            print(f"  round {number + 1}", file=sys.stderr)
            for name in pairs:
                for index, bodies in enumerate(trials(number, args.max_tokens)[name]):
                    order = (guessing, plain) if (number + index) % 2 else (plain, guessing)
                    turns = {server: take_turn(server, bodies) for server in order}
                    assert turns[plain].tokens == turns[guessing].tokens, f"speculation changed the answer to {bodies}"
                    pairs[name].append((turns[plain], turns[guessing]))
    return pairs


def main():
    parser, names = argparse.ArgumentParser(description=__doc__), list(trials(0, None))
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--rounds", type=int, default=4, choices=range(1, 100), metavar="N")
    parser.add_argument("--max-tokens", type=int, help="by default 256 for a rewrite, and 128 for free text")
    parser.add_argument("--serve-flags", type=shlex.split, default=[], help="as in --serve-flags='--quantization int8'")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write each pair's ratios here")
    args = parser.parse_args()
    pairs = measure(args)
    ratios = {name: ratios_of(each) for name, each in pairs.items()}
    print("The tokens were the same in every pair. Median ratios (quartiles; range):")
    print(f"{'':9}{'pairs':>6}  {'whole request':33}after the first token")
    for name, each in ratios.items():
        print(f"{name:9}{len(pairs[name]):6}  {describe(each['whole']):33}{describe(each['after_first_token'])}")
    if "rewrite" in pairs:
        describe_rewrites(pairs["rewrite"])
    if args.json:
        args.json.write_text(json.dumps({"model": args.model, "ratios": ratios}, indent=1) + "\n")


if __name__ == "__main__":
    main()
