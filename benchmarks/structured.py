"""Measures how much a JSON Schema slows generation.

Each constrained answer is paired with an unconstrained one of the same length. The machine's speed drifts, so the two
take turns, and the reported ratio is the median over the pairs.
"""

import argparse
import asyncio
import itertools
import time
from statistics import median

from asyncllm import AsyncLLM, RequestOutputKind, SamplingParams, StructuredOutputsParams
from tests.structured.schemas import random_schema
from tests.tiny_models import REAL_MODEL

CHAT = [{"role": "user", "content": "Invent a person. Answer in JSON."}]


async def measure(options):
    async with AsyncLLM(options.model, speculation=False) as llm:
        prompt = await llm.render_chat(CHAT)

        async def length(fields):
            params = SamplingParams(temperature=0, output_kind=RequestOutputKind.DELTA, **fields)
            return sum([len(output.outputs[0].token_ids) async for output in llm.generate(prompt, params)])

        async def timed(requests):
            start = time.perf_counter()
            lengths = await asyncio.gather(*map(length, requests))
            return time.perf_counter() - start, lengths

        def constrained(seed):
            schema = StructuredOutputsParams(json=random_schema(seed))
            return {"structured_outputs": schema, "max_tokens": options.max_tokens}

        seeds = itertools.count()
        await timed([constrained(next(seeds))])  # reads the vocabulary, and caches the prompt
        for streams in options.streams:
            new, cached, tokens = [], [], 0
            for turn in range(options.turns):
                held = [constrained(next(seeds)) for _ in range(streams)]
                first, lengths = await timed(held)
                twins = {"held": held, "free": [{"max_tokens": count, "ignore_eos": True} for count in lengths]}
                seconds = {name: (await timed(twins[name]))[0] for name in sorted(twins, reverse=bool(turn % 2))}
                new.append(first / seconds["free"])
                cached.append(seconds["held"] / seconds["free"])
                tokens += sum(lengths)
            print(
                f"{streams:3} streams, {tokens / options.turns / streams:.0f} tokens an answer: constrained over free "
                f"{median(cached):.3f} ({min(cached):.3f} to {max(cached):.3f}; target 1.10); "
                f"{median(new):.3f} when every schema is new"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--max-tokens", type=int, default=80)
    asyncio.run(measure(parser.parse_args()))
