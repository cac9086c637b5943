import pytest

from asyncllm import AsyncLLM
from asyncllm.checkpoints.folder import find_folder
from asyncllm.models.config import ModelConfig
from tests.engine.helpers import GREEDY, PROMPT, bits, run, until_idle


@pytest.fixture
async def llm(tiny_model):
    async with AsyncLLM(tiny_model) as llm:
        yield llm


@pytest.fixture
def config(real_model):
    return ModelConfig.read(find_folder(real_model))


@pytest.fixture
def engine(tiny_model, mock_server):
    """Makes a cold engine on the mock."""
    return lambda model=tiny_model, **args: AsyncLLM(
        model, **({"kv_store": mock_server.url, "kv_chunk_size": 16} | args)
    )


@pytest.fixture
def reference(tiny_model):
    async def compute(*prompts, params=GREEDY):
        async with AsyncLLM(tiny_model, enable_prefix_caching=False) as llm:
            return [bits(await run(llm, prompt, params)) for prompt in prompts]

    return compute


@pytest.fixture
async def stored(engine):
    """Fills the store with PROMPT, and gives the bits of its cold run."""
    async with engine() as llm:
        result = await run(llm, PROMPT)
        await until_idle(llm)
    return bits(result)
