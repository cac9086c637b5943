"""Real Redis and Valkey servers, as found or installed by install-redis.sh."""

import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import redis

from tests.servers import ChildServer, free_ports, not_installed

HOME = Path(__file__).parents[1] / ".venv-redis"
SLOTS = 16384


class RedisServer(ChildServer):
    """It listens without TLS on `port`. If it is given a certificate, it also listens with TLS on `tls_port`."""

    def __init__(self, *arguments, program="redis-server"):
        path = shutil.which(program) or shutil.which(HOME / program / "bin" / program)
        if path is None and program == "valkey-server":
            pytest.skip(
                "valkey-server is not installed: put it or micromamba on PATH, and run scripts/install-redis.sh"
            )
        if path is None:
            not_installed(program, "install-redis.sh")
        self.port, self.bus_port, self.tls_port = free_ports(3)
        self.url = f"redis://127.0.0.1:{self.port}"
        ports = {"--port": self.port, "--cluster-port": self.bus_port}
        if "--tls-cert-file" in arguments:
            ports["--tls-port"] = self.tls_port
        options = [str(word) for option in ports.items() for word in option]
        command = [path, "--bind", "127.0.0.1", "--save", "", *options, *arguments]
        super().__init__(command, [port for port in ports.values() if port != self.bus_port])

    def ask(self, *words, **options):
        with redis.Redis("127.0.0.1", self.port, protocol=2, **options) as client:
            return client.execute_command(*words)


@contextmanager
def real_redis_cluster(password, *arguments):
    """Yields the nodes of a cluster of three primaries, once it is ready."""
    with ExitStack() as stack:
        arguments = ("--cluster-enabled", "yes", "--requirepass", password, *arguments)
        nodes = [stack.enter_context(RedisServer(*arguments)) for _ in range(3)]
        for index, node in enumerate(nodes):
            first, last = index * SLOTS // 3, (index + 1) * SLOTS // 3 - 1
            node.ask("CLUSTER", "ADDSLOTSRANGE", first, last, password=password)
            for other in nodes[:index]:
                node.ask("CLUSTER", "MEET", "127.0.0.1", other.port, other.bus_port, password=password)
        for node in nodes:
            node.wait_until(lambda node=node: node.ask("CLUSTER INFO", password=password)["cluster_state"] == "ok")
        yield nodes
