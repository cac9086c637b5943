"""Starts an engine in a new process, and prints each prompt's time to first token and its number of cached tokens."""

import json
import sys
import time

import uvloop

from asyncllm import AsyncLLM
from tests.oracle import finish
from tests.tiny_models import REAL_MODEL


def engine(stores=None, model=REAL_MODEL, **engine_args):
    return AsyncLLM(model, device="cpu", kv_store=stores, **engine_args)


async def first_token(llm, prompt):
    start = time.perf_counter()
    output = await finish(llm, prompt, max_tokens=1, logprobs=None)
    return time.perf_counter() - start, output.num_cached_tokens


async def main(stores, prompts, engine_args):
    async with engine(stores, **engine_args) as llm:
        print(json.dumps([await first_token(llm, prompt) for prompt in prompts]))


if __name__ == "__main__":
    uvloop.run(main(*json.load(sys.stdin)))
