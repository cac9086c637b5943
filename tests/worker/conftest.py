import pytest

from asyncllm import AsyncLLM


@pytest.fixture
async def llm(tiny_model):
    async with AsyncLLM(tiny_model) as llm:
        yield llm
