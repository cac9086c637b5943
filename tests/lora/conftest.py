import shutil

import pytest

from asyncllm import AsyncLLM
from tests.adapters import requests_for, write_adapter


@pytest.fixture(scope="session")
def folders(tiny_model, tmp_path_factory):
    """Three adapters on every module of the tiny model. Don't change their files."""
    return [write_adapter(tmp_path_factory.mktemp("adapter"), tiny_model, seed) for seed in range(3)]


@pytest.fixture
def adapters(folders):
    return requests_for(folders)


@pytest.fixture
def own_folder(folders, tmp_path):
    """A copy of the first adapter's folder, which a test may change."""
    return shutil.copytree(folders[0], tmp_path / "own")


@pytest.fixture
def engine(tiny_model):
    return lambda **args: AsyncLLM(tiny_model, enable_lora=True, device="cpu", **args)
