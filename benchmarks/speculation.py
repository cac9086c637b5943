"""Measures what speculation gains and loses, with servers that take turns. All must give the same tokens and logprobs.

A ratio is the time of a row's first server divided by that of another.
"""

import argparse
import json
import shlex
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from difflib import SequenceMatcher
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

from benchmarks.served import serving
from benchmarks.speculation_rows import ROWS, SERVERS, chats
from benchmarks.texts import REWRITES

# No row has this prompt, so a server learns its costs from it and nothing about the answers.
WARM_UP = chats(["Tell me about the history of the bicycle."], 0)[0] | {"max_tokens": 24}
COUNTERS = {
    "generated": "vllm:generation_tokens_total",
    "drafted": "vllm:spec_decode_num_draft_tokens_total",
    "accepted": "vllm:spec_decode_num_accepted_tokens_total",
}


class Answer(NamedTuple):
    tokens: list
    logprobs: list
    text: str


class Turn(NamedTuple):
    seconds: float
    after_first_token: float
    answers: list


def read_answer(events):
    choices = [choice for event in events for choice in event["choices"]]
    tokens = [token for choice in choices for token in choice.get("token_ids") or ()]
    logprobs = [each["logprob"] for choice in choices for each in (choice.get("logprobs") or {}).get("content") or ()]
    if not tokens or len(logprobs) != len(tokens):
        sys.exit(f"error: an answer has {len(tokens)} token ids and {len(logprobs)} logprobs")
    return Answer(tokens, logprobs, "".join(choice["delta"].get("content") or "" for choice in choices))


def take_turn(server, bodies):
    def complete(body):  # the salt keeps a repeated prompt out of the prefix cache
        extra = {"return_token_ids": True, "logprobs": True, "cache_salt": uuid.uuid4().hex}
        return server.stream("/v1/chat/completions", body | extra)

    with ThreadPoolExecutor(len(bodies)) as clients:
        start = time.perf_counter()
        firsts, streams = zip(*clients.map(complete, bodies), strict=True)
        seconds = time.perf_counter() - start
    return Turn(seconds, seconds - min(firsts), [read_answer(events) for events in streams])


def trials(row, prompts):
    """Yields the lists of requests that are sent at once."""
    for number in range(row.rounds):
        bodies = [body | {"max_tokens": row.max_tokens} for body in row.requests(number)[:prompts]]
        yield from ([body] for body in bodies) if row.streams == 1 else [bodies[: row.streams]]


def measure(row, prompts, serve_flags):
    """Returns each server's turns, and what they added to its counters."""
    turns = {name: [] for name in row.servers}
    with ExitStack() as stack:
        flags = (*row.flags, *serve_flags)
        servers = {name: stack.enter_context(serving(row.model, *SERVERS[name], *flags)) for name in turns}
        for server in servers.values():  # the first request with a grammar also reads the vocabulary
            take_turn(server, [WARM_UP | {"structured_outputs": {"choice": ["yes", "no"]}}])
            take_turn(server, [WARM_UP])
        before = {name: server.metrics() for name, server in servers.items()}
        for index, bodies in enumerate(trials(row, prompts)):
            for name in reversed(servers) if index % 2 else servers:
                turns[name].append(take_turn(servers[name], bodies))
            print("  " + "; ".join(f"{name}: {each[-1].seconds:.2f}" for name, each in turns.items()), file=sys.stderr)
            if any(each[-1].answers != turns[row.servers[0]][-1].answers for each in turns.values()):
                sys.exit(f"error: speculation changed the tokens or logprobs of {bodies}")
        after = {name: server.metrics() for name, server in servers.items()}
    return turns, {name: {key: after[name][of] - before[name][of] for key, of in COUNTERS.items()} for name in turns}


def describe(baseline, times):
    ratios = [old / new for old, new in zip(baseline, times, strict=True)]
    low, middle, high = quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
    spread = f"median {middle:.2f}, quartiles {low:.2f}-{high:.2f}, range {min(ratios):.2f}-{max(ratios):.2f}"
    return f"{sum(baseline) / sum(times):.3f}x in all ({spread})"


def print_comparison(name, baseline, result):
    generated, drafted, accepted = (result[key] for key in COUNTERS)
    speeds = " against ".join(f"{generated / sum(each['seconds']):.1f}" for each in (result, baseline))
    print(f"  {name}: {speeds} tokens a second, over {len(result['seconds'])} turns and {generated:.0f} tokens")
    print(f"    whole request:         {describe(baseline['seconds'], result['seconds'])}")
    print(f"    after the first token: {describe(baseline['after_first_token'], result['after_first_token'])}")
    per_step = generated / (generated - accepted)
    print(f"    {per_step:.2f} tokens a step for each stream; {accepted:.0f} of {drafted:.0f} draft tokens accepted")


def print_rewrites(plain, guessing):
    """Prints each rewrite's gain, and whether the model really reproduced the text and made the edit."""
    pairs = list(zip(plain, guessing, strict=True))
    for index, (name, rewrite) in enumerate(REWRITES.items()):
        ((tokens, _, text),) = plain[index].answers
        answer = rewrite.opening + text
        alike = SequenceMatcher(None, rewrite.text.split(), answer.split(), autojunk=False).ratio()
        edit = "has" if rewrite.new in answer and rewrite.old not in answer else "LACKS"
        ratio = median(old.seconds / new.seconds for old, new in pairs[index :: len(REWRITES)])
        print(f"    The {name}: {ratio:.2f}x; {len(tokens)} tokens, {alike:.0%} like the original; it {edit} the edit")


def run_row(name, args):
    changes = {key: value for key in ("model", "rounds", "max_tokens") if (value := getattr(args, key))}
    row = ROWS[name]._replace(**changes)
    print(f"{name}: {row.model}, up to {row.max_tokens} tokens, against {row.servers[0]}", flush=True)
    turns, results = measure(row, args.prompts, args.serve_flags)
    for server, result in results.items():
        result |= {key: [getattr(turn, key) for turn in turns[server]] for key in ("seconds", "after_first_token")}
    for server in row.servers[1:]:
        print_comparison(server, results[row.servers[0]], results[server])
    if name == "rewrite" and (args.prompts or len(REWRITES)) >= len(REWRITES):
        print_rewrites(*turns.values())
    return {"model": row.model, "max_tokens": row.max_tokens, "servers": results}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    count = {"type": int, "choices": range(1, 10_000), "metavar": "N"}
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--prompts", **count, help="only each row's first few")
    parser.add_argument("--max-tokens", **count, help="this and the next two replace each row's own")
    parser.add_argument("--rounds", **count)
    parser.add_argument("--model")
    parser.add_argument("--serve-flags", type=shlex.split, default=[], help="as in --serve-flags='--quantization int8'")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write each turn's times here")
    args, report = parser.parse_args(), {}
    for name in args.rows:
        report[name] = run_row(name, args)
        if args.json:
            args.json.write_text(json.dumps(report, indent=1) + "\n")
    print("The tokens and logprobs were the same in every turn.")


if __name__ == "__main__":
    main()
