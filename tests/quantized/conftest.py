import pytest

from tests.quantized.llama_files import CONVERTER, converter
from tests.servers import not_installed


@pytest.fixture(scope="session")
def convert():
    if not CONVERTER.exists():
        not_installed("llama.cpp", "install-llama.sh")
    with converter() as run:
        yield run
