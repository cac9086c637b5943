import pytest

from asyncllm import AsyncLLM
from asyncllm.checkpoints.folder import find_folder
from asyncllm.connectors.tiers.tier import TierLimits
from asyncllm.engine.tuning import Tuning
from asyncllm.models.config import ModelConfig
from tests.engine.helpers import GREEDY, bits, run, run_and_store


@pytest.fixture
async def llm(tiny_model):
    async with AsyncLLM(tiny_model) as llm:
        yield llm


@pytest.fixture
def config(real_model):
    return ModelConfig.read(find_folder(real_model))


class Tuner:
    """Called with fields of `Tuning` or `TierLimits`, it sets them for the engines that are made from then on."""

    def __init__(self):
        self.tuning = Tuning()

    def __call__(self, **fields):
        of_tier = {name: fields.pop(name) for name in fields.keys() & set(TierLimits._fields)}
        self.tuning = self.tuning._replace(tier=self.tuning.tier._replace(**of_tier), **fields)


@pytest.fixture
def tune():
    return Tuner()


@pytest.fixture
def engine(tiny_model, mock_server, tune):
    """Makes a cold engine on the mock."""
    return lambda model=tiny_model, **args: AsyncLLM(
        model, **({"kv_store": mock_server.url, "kv_chunk_size": 16, "_tuning": tune.tuning} | args)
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
    return await run_and_store(engine)
