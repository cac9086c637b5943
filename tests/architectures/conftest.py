from functools import cache

import pytest

from tests.architectures.cases import CASES
from tests.architectures.harness import write_case


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Gives a case's checkpoint and reference by its name. Each is made once, so copy a folder before changing it."""
    return cache(lambda name: write_case(tmp_path_factory.mktemp("model"), CASES[name]))
