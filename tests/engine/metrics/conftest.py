import pytest

from asyncllm import LoRARequest
from tests.adapters import write_adapter


@pytest.fixture(scope="session")
def adapters(tiny_model, tmp_path_factory):
    folders = [write_adapter(tmp_path_factory.mktemp("adapter"), tiny_model, seed) for seed in range(2)]
    return [LoRARequest("first", 1, folders[0]), LoRARequest('se"cond\\', 2, folders[1])]
