from functools import cache

import pytest

from tests.architectures.harness import write_case
from tests.quantized.gguf_cases import CASES, write_tokenizer
from tests.quantized.llama_files import CONVERTER, converter
from tests.servers import not_installed


@pytest.fixture(scope="session")
def convert():
    if not CONVERTER.exists():
        not_installed("llama.cpp", "install-llama.sh")
    with converter() as run:
        yield run


@pytest.fixture(scope="session")
def converted(tmp_path_factory, convert):
    """Gives a case as `write_case` does, with its GGUF file in place of the folder."""

    @cache
    def written(name):
        case = write_case(tmp_path_factory.mktemp("model"), CASES[name])
        write_tokenizer(case.folder)
        return case

    @cache
    def converted(name, kind="F32", *flags):
        case = written(name)
        return case._replace(folder=convert(case.folder, case.folder / f"{kind}{''.join(flags)}.gguf", kind, *flags))

    return converted
