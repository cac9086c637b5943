"""What the tests of several ranks share."""

from dataclasses import replace

from asyncllm import AsyncLLM
from asyncllm.models.config import ModelConfig
from asyncllm.models.spec import ModelSpec
from tests.engine.helpers import SEEDED, random_prompt, run, run_all, until_idle

PROMPT = random_prompt(100)
SCORED = replace(SEEDED, prompt_logprobs=1, max_tokens=3)


def most_ranks(folder):
    """From 2 to 4."""
    return max(size for size in ModelSpec(ModelConfig.read(folder)).rank_counts if 2 <= size <= 4)


def followers(llm):
    return llm._engine.role.launcher.processes


def all_bits(output):
    return output.prompt_logprobs, [(answer.token_ids, answer.logprobs) for answer in output.outputs]


async def through_store(model, size, store, **args):
    """Returns how many tokens were a hit, and the answer's bits."""
    stored = {"kv_store": store.as_uri(), "kv_chunk_size": 32, "served_model_name": "model", "max_model_len": 160}
    async with AsyncLLM(str(model), device="cpu", tensor_parallel_size=size, **stored | args) as llm:
        output = await run(llm, PROMPT, replace(SEEDED, max_tokens=3))
        await until_idle(llm)
    return output.num_cached_tokens, all_bits(output)


def objects(store):
    return {file.name: file.read_bytes() for file in store.rglob("*.chunk")}


async def assert_stores_are_shared(model, size, folder, **args):
    """Both engines store the very same objects, so each can load the other's. The test needs `certain_hits`."""
    _, expected = await through_store(model, 1, folder / "one", **args)
    assert await through_store(model, size, folder / "several", **args) == (0, expected)
    assert objects(folder / "several") == objects(folder / "one") != {}
    cached, loaded = await through_store(model, size, folder / "one", **args)
    assert cached >= len(PROMPT) - 32
    assert loaded == expected


async def scored(model, size, **args):
    """The bits of a batch, with its prompts' logprobs."""
    async with AsyncLLM(str(model), device="cpu", tensor_parallel_size=size, **{"max_model_len": 160} | args) as llm:
        return [*map(all_bits, await run_all(llm, [PROMPT[:40], PROMPT[:1]], SCORED))]
