"""The suite that ships in the package, held against every store and server."""

import pytest

from asyncllm.connectors import contract

SERVERS = ["mock", "real_tcp", "mock_zmq", "real_zmq", "real_pool", "redis", "valkey", "secured", "cluster"]


class TestStores(contract.StoreContract):
    @pytest.fixture(params=["disk", "mem", *SERVERS])
    def url(self, request, tmp_path):
        local = {"disk": tmp_path.as_uri(), "mem": "mem://"}
        return local.get(request.param) or request.getfixturevalue(request.param).url
