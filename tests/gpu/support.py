"""What the tests of whole engines share. None is a coroutine, as a GPU machine may lack pytest-asyncio."""

import asyncio

from asyncllm import AsyncLLM
from tests.oracle import random_prompt, run_together, scored_tokens

ENGINE = {"device": "cuda", "kv_cache_memory_bytes": 2**28, "max_num_seqs": 48}
EXACT = ENGINE | {"exact": True}
# A GPU machine may not have built the CPU's kernels.
REFERENCE = {"device": "cpu", "backend": "reference"}
PROMPTS = [random_prompt(seed, length) for seed, length in enumerate([700, 1, 16, 257, *range(20, 60)])]
SEEDED = {"temperature": 0.9, "top_p": 0.9, "top_k": 50, "seed": 7, "max_tokens": 24}


def answers(model, engine_args, prompts=PROMPTS, **params):
    return [scored_tokens(output) for output in run_together(model, prompts, engine_args, **params)]


def with_engine(model, engine_args, use, start=AsyncLLM):
    async def main():
        async with start(str(model), **engine_args) as llm:
            return await use(llm)

    return asyncio.run(main())
