import asyncio
import socket
import subprocess
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvloop

from asyncllm.mocks import MockLmcacheServer
from tests.lmcache_server import real_tcp_server, real_zmq_server
from tests.redis_server import RedisServer, real_redis_cluster

pytest.register_assert_rewrite("asyncllm.connectors.contract")


def pytest_asyncio_loop_factories(config, item):
    """Every coroutine test in this folder runs on both loops."""
    return {"asyncio": asyncio.SelectorEventLoop, "uvloop": uvloop.new_event_loop}


@pytest.fixture
def mock(mock_server):
    return mock_server


@pytest.fixture(scope="package")
def real_tcp():
    with real_tcp_server() as server:
        yield server


@pytest.fixture
def mock_zmq():
    with MockLmcacheServer(scheme="lmcache") as server:
        yield server


@pytest.fixture
def mock_driven():
    with MockLmcacheServer(scheme="lmcache", transfer_mode="lmcache_driven") as server:
        yield server


@pytest.fixture(scope="package")
def real_default():
    """In LMCache's default mode, and small enough to fill."""
    with real_zmq_server("--l1-size-gb", "0.25", mode="") as server:
        yield server


@pytest.fixture(scope="package")
def real_pool():
    name = f"lmcache_l1_pool_{uuid.uuid4().hex}"
    try:
        with real_zmq_server("--shm-name", name, "--no-l1-use-lazy", mode="engine_driven") as server:
            server.pool = Path("/dev/shm", name)
            yield server
    finally:
        Path("/dev/shm", name).unlink(missing_ok=True)


@pytest.fixture(scope="package")
def real_zmq():
    """It has both modes. Its chunk size is neither ours nor the mock's, and its workers answer out of order."""
    with real_zmq_server("--chunk-size", "64", "--max-workers", "2") as server:
        yield server


@pytest.fixture(scope="package")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="package")
def valkey():
    with RedisServer(program="valkey-server") as server:
        yield server


@pytest.fixture(scope="package")
def secured(tmp_path_factory):
    """Has TLS, a password, and a user who may run only what the store needs."""
    folder = tmp_path_factory.mktemp("tls")
    certificate, private_key = folder / "certificate.pem", folder / "key.pem"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    request += ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", *request, "-out", certificate, "-keyout", private_key], check=True, capture_output=True)
    tls = ["--tls-cert-file", certificate, "--tls-key-file", private_key, "--tls-auth-clients", "no"]
    rights = ["~asyncllm:*", "+exists", "+getrange", "+set", "+append", "+rename", "+expire", "+persist", "+del"]
    rights += ["+select"]
    with RedisServer(*tls, "--requirepass", "hunter2", "--user", "alice", "on", ">hunter2/@?", *rights) as server:
        url = f"rediss://alice:hunter2%2F%40%3F@127.0.0.1:{server.tls_port}/3?ttl=600&ca_file={certificate}"
        ports = {"port": server.port, "tls_port": server.tls_port}
        yield SimpleNamespace(url=url, certificate=certificate, ask=server.ask, **ports)


@pytest.fixture(scope="package")
def cluster():
    with real_redis_cluster("hunter2") as nodes:
        yield SimpleNamespace(url=f"redis://:hunter2@127.0.0.1:{nodes[0].port}?cluster=true", nodes=nodes)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener
