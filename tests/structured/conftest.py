import pytest

from asyncllm import AsyncLLM, SamplingParams, StructuredOutputsParams
from tests.engine.helpers import run


@pytest.fixture
async def llm(tiny_model):
    async with AsyncLLM(tiny_model) as llm:
        yield llm


def held_to(constraint, **params):
    params = {"max_tokens": 200, "seed": 1} | params
    return SamplingParams(structured_outputs=StructuredOutputsParams(**constraint), **params)


async def answers(llm, constraint, **params):
    return (await run(llm, "Go:", held_to(constraint, **params))).outputs
