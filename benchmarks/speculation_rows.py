"""What the speculation benchmark measures: for each row, a model, the servers to compare, and the requests."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.ordinary import PROMPTS, TOOL_REQUESTS
from benchmarks.texts import FREE, REWRITES
from benchmarks.workloads import LARGE_MODEL
from tests.tiny_models import REAL_MODEL

SERVERS = {
    "none": ("--no-speculation",),
    "no draft model": ("--speculation",),
    "draft model": ("--speculative-config", json.dumps({"model": REAL_MODEL})),
}


class Row(NamedTuple):
    model: str
    servers: tuple  # the first is the baseline
    requests: Callable  # of the round's number
    max_tokens: int
    rounds: int
    streams: int = 1
    flags: tuple = ()


def chats(prompts, number, **sampling):
    """Greedy, unless `sampling` is given. Then each prompt has another seed in each round."""
    bodies = [{"messages": [{"role": "user", "content": text}], "temperature": 0} | sampling for text in prompts]
    return [body | {"seed": number * len(bodies) + index} for index, body in enumerate(bodies)] if sampling else bodies


def rewrites(_):
    begun = {"continue_final_message": True, "add_generation_prompt": False, "temperature": 0}
    return [{"messages": rewrite.messages()} | begun for rewrite in REWRITES.values()]


def tool_calls(_):
    return [request | {"temperature": 0} for request in TOOL_REQUESTS]


_QUOTING, _DRAFTING = ("none", "no draft model"), ("none", "draft model")
_ordinary, _free_sampled = partial(chats, PROMPTS), partial(chats, FREE, temperature=0.8, top_p=0.95)
ROWS = {
    "rewrite": Row(REAL_MODEL, _QUOTING, rewrites, 256, rounds=3),
    "greedy": Row(REAL_MODEL, _QUOTING, partial(chats, FREE), 128, rounds=2),
    "sampled": Row(REAL_MODEL, _QUOTING, _free_sampled, 128, rounds=2),
    "batched": Row(REAL_MODEL, _QUOTING, _free_sampled, 128, rounds=4, streams=len(FREE)),
    "draft-greedy": Row(LARGE_MODEL, _DRAFTING, _ordinary, 96, rounds=1),
    "draft-sampled": Row(LARGE_MODEL, _DRAFTING, partial(_ordinary, temperature=0.7), 96, rounds=1),
    "draft-int8": Row(LARGE_MODEL, _DRAFTING, _ordinary, 96, rounds=1, flags=("--quantization", "int8")),
    "draft-batched": Row(LARGE_MODEL, ("no draft model", "draft model"), _ordinary, 48, rounds=3, streams=16),
    "tools": Row(LARGE_MODEL, tuple(SERVERS), tool_calls, 128, rounds=1),
}
