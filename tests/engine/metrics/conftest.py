import pytest

from asyncllm import AsyncLLM, LoRARequest
from tests.adapters import write_adapter


@pytest.fixture
def engine(tiny_model, mock_server):
    """Makes a cold engine on the mock."""
    return lambda **args: AsyncLLM(tiny_model, **({"kv_store": mock_server.url, "kv_chunk_size": 16} | args))


@pytest.fixture(scope="session")
def adapters(tiny_model, tmp_path_factory):
    folders = [write_adapter(tmp_path_factory.mktemp("adapter"), tiny_model, seed) for seed in range(2)]
    return [LoRARequest("first", 1, folders[0]), LoRARequest('se"cond\\', 2, folders[1])]
