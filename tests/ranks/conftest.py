from functools import cache

import pytest

from tests.architectures.harness import write_case
from tests.ranks.cases import CASES
from tests.ranks.threads import ranks_in_threads


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Gives a case's checkpoint and reference by its name. Don't change its files."""
    return cache(lambda name: write_case(tmp_path_factory.mktemp("model"), CASES[name]))


@pytest.fixture
def threads():
    with ranks_in_threads():
        yield
