"""The time from the start of a process until its engine is healthy. It needs no HTTP packages, so it opens no port."""

import asyncio
import json
import sys
import tempfile
import time

from benchmarks.child import answering


def seconds_to_healthy(engine_args, **environment):
    began = time.perf_counter()
    with answering([sys.executable, "-m", "benchmarks.gpu_start"], **environment) as ask:
        ask(engine_args)
        return time.perf_counter() - began


def cold_and_warm(engine_args):
    """The first start compiles every kernel, and the second finds them in the caches."""
    with tempfile.TemporaryDirectory() as caches:
        return [seconds_to_healthy(engine_args, XDG_CACHE_HOME=caches, TRITON_CACHE_DIR=caches) for _ in range(2)]


async def main():
    from asyncllm import AsyncLLM

    async with AsyncLLM(**json.loads(sys.stdin.readline())) as llm:
        await llm.check_health()
        print("true", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
