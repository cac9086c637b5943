import copy

import pytest

from asyncllm.connectors import chunk, registry
from asyncllm.mocks import MockLmcacheServer
from tests.engine.offload.hybrids import write_models
from tests.redis_server import RedisServer


class PlainStore:
    """It has only the public protocol. It is its own opener, and all that it opens see the same values."""

    url = "plain://"

    def __init__(self):
        self.values = {}
        self.puts = []  # each one's type of key, and whether its value had a chunk's size

    def __call__(self, spec):
        opened = copy.copy(self)
        opened._size = chunk.stored_size(spec)
        return opened

    async def contains(self, keys):
        return [key in self.values for key in keys]

    async def get(self, key, into):
        if key in self.values:
            into[:] = self.values[key]
        return key in self.values

    async def put(self, key, value):
        self.puts.append((type(key), len(value) == self._size))
        if len(value) == self._size:
            self.values[key] = bytes(value)

    async def aclose(self):
        pass


@pytest.fixture
def plain_store(monkeypatch):
    store = PlainStore()
    monkeypatch.setitem(registry._PARSERS, "plain", lambda _: store)
    return store


@pytest.fixture(params=["lm", "lmcache", "lmcache_driven", "redis", "encrypted", "plain"])
def each_store(request, monkeypatch, tmp_path):
    """The URL of each kind of store in turn. The encrypted one is a folder."""
    if request.param == "redis":
        with RedisServer() as server:
            yield server.url
    elif request.param == "encrypted":
        monkeypatch.setenv("ASYNCLLM_KV_SECRET", "a secret that is long enough")
        yield (tmp_path / "encrypted").as_uri()
    elif request.param == "plain":
        yield request.getfixturevalue("plain_store").url
    else:
        mode = {"transfer_mode": request.param} if "driven" in request.param else {}
        with MockLmcacheServer(scheme=request.param.removesuffix("_driven"), **mode) as server:
            yield server.url


@pytest.fixture(scope="package")
def hybrids(tmp_path_factory):
    """Each hybrid model's folder, by name."""
    return write_models(tmp_path_factory.mktemp("hybrids"))
