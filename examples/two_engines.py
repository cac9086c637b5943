"""Two engines share one store: the second loads what the first has computed, and gives the same answer.

python examples/two_engines.py                            # through a temporary folder
python examples/two_engines.py lmcache://127.0.0.1:5555   # through the server that `make lmcache` starts
"""

import asyncio
import sys
import tempfile
import time

from asyncllm import AsyncLLM, RequestOutputKind, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "".join(f"Shelf {number} holds {number * 7 % 50} books. " for number in range(100)) + "Shelf 3 holds"


async def ask(name: str, llm: AsyncLLM) -> None:
    params = SamplingParams(temperature=0, max_tokens=4, output_kind=RequestOutputKind.FINAL_ONLY)
    began = time.perf_counter()
    async for output in llm.generate(PROMPT, params):
        cached = f"{output.num_cached_tokens} of {len(output.prompt_token_ids)} tokens were cached"
        print(f"{name}: {output.outputs[0].text!r} in {time.perf_counter() - began:.2f} s; {cached}")


async def main(store: str) -> None:
    async with AsyncLLM(MODEL, kv_store=store) as first, AsyncLLM(MODEL, kv_store=store) as second:
        await ask("First", first)
        await first.prefetch(PROMPT)  # KV is written in the background, and this waits until the store has it
        await ask("Second", second)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else f"file://{folder}"))
