"""Asks questions about a text file. The file is computed once, and never again, even by the next run of this program.

python examples/ask_a_document.py notes.txt "Who wrote this?" "What is it about?"
"""

import argparse
import asyncio
from pathlib import Path

from asyncllm import AsyncLLM, RequestOutputKind, SamplingParams


async def main(model: str, store: str, document: str, questions: list[str]) -> None:
    params = SamplingParams(temperature=0, max_tokens=60, output_kind=RequestOutputKind.FINAL_ONLY)
    async with AsyncLLM(model, kv_store=store) as llm:
        for question in questions:
            # Only the start of a prompt can be reused, so the document comes before the question.
            messages = [{"role": "user", "content": f"{document}\n\n{question}"}]
            async for output in llm.chat(messages, params):
                print(f"{question} ({output.num_cached_tokens} of {len(output.prompt_token_ids)} tokens were cached)")
                print(f"    {output.outputs[0].text}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("file", type=Path)
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kv-store", default=(Path.home() / ".cache" / "asyncllm" / "kv").as_uri())
    given = parser.parse_args()
    asyncio.run(main(given.model, given.kv_store, given.file.read_text(encoding="utf-8-sig"), given.questions))
