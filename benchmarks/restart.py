"""Starts an engine in a new process, and prints one prompt's time to first token and its number of cached tokens."""

import json
import sys
import time

import uvloop

from asyncllm import AsyncLLM
from tests.oracle import finish
from tests.tiny_models import REAL_MODEL


def engine(stores=None, **engine_args):
    return AsyncLLM(REAL_MODEL, device="cpu", kv_store=stores, **engine_args)


async def first_token(llm, prompt):
    start = time.perf_counter()
    output = await finish(llm, prompt, max_tokens=1, logprobs=None)
    return time.perf_counter() - start, output.num_cached_tokens


async def main(stores, prompt, quantization):
    async with engine(stores, quantization=quantization) as llm:
        print(json.dumps(await first_token(llm, prompt)))


if __name__ == "__main__":
    uvloop.run(main(*json.load(sys.stdin)))
