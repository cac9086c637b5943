import asyncio

import pytest
import uvloop

from tests.lmcache_server import real_lmcache_server

uvloop.new_event_loop().close()  # libuv's first loop opens a pipe for the life of the process; no test is to blame


def pytest_asyncio_loop_factories(config, item):
    """Every coroutine test in this folder runs on both loops."""
    return {"asyncio": asyncio.SelectorEventLoop, "uvloop": uvloop.new_event_loop}


@pytest.fixture
def mock(mock_server):
    return mock_server


@pytest.fixture(scope="package")
def real():
    with real_lmcache_server() as server:
        yield server
