import pytest

from tests.server.api.support import FAMILY, Script, anthropic_client
from tests.server.conftest import serving


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    return FAMILY.write(tmp_path_factory.mktemp("thinker"))


@pytest.fixture
async def served(thinker):
    async with serving(thinker) as served:
        yield served


@pytest.fixture
def script(served):
    return Script(served.llm)


@pytest.fixture
async def claude(served):
    async with anthropic_client(served) as client:
        yield client
