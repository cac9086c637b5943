"""LMCache's real servers, as installed by install-lmcache.sh. They run with telemetry off."""

import json
import os
import subprocess
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from tests.servers import ChildServer, free_ports, not_installed

VENV = Path(__file__).parents[1] / ".venv-lmcache"


class RealTcpServer(ChildServer):
    """The lm:// server. Like the mock it has `url`, `port`, `connections` and `wait_until`, so a test takes either."""

    def __init__(self, port):
        command = [VENV / "bin" / "python", "-m", "lmcache.v1.server", "127.0.0.1", str(port)]
        super().__init__(command, PYTHONPATH=str(VENV / "0.5.6"), LMCACHE_TRACK_USAGE="false", DO_NOT_TRACK="1")

    def start(self):
        super().start()
        (self.port,) = self.listening_ports()
        self.url = f"lm://127.0.0.1:{self.port}"
        self._idle_descriptors = self.process.num_fds()

    @property
    def connections(self):
        return self.process.num_fds() - self._idle_descriptors


class RealZmqServer(ChildServer):
    """The lmcache:// server. Like the mock it has `url`, `port`, `held`, `start`, `stop` and `wait_until`."""

    def __init__(self, arguments, release, ports, mode):
        self.port, self._http_port = ports
        self.url = f"lmcache://127.0.0.1:{self.port}"
        command = [VENV.with_name("scripts") / "serve-lmcache.sh", *arguments]
        settings = {"PORT": str(self.port), "HTTP_PORT": str(self._http_port), "SIZE_GB": "1"}
        super().__init__(command, ports, RELEASE=release, TRANSFER_MODE=mode, **settings)

    @property
    def status(self):
        with closing(HTTPConnection("127.0.0.1", self._http_port, timeout=30)) as connection:
            connection.request("GET", "/status")
            return json.load(connection.getresponse())

    @property
    def held(self):
        status = self.status
        memory = status["storage_manager"]["l1_manager"]
        instances = status.get("registered_non_cuda_instance_ids", []) + status.get("registered_gpu_ids", [])
        return {
            "registrations": len(instances),
            "sessions": status["active_sessions"] + status["active_prefetch_jobs"],
            "locks": memory["read_locked_count"] + memory["write_locked_count"],
        }


def real_tcp_server(port=0):
    """The lm:// server, as a context manager."""
    _require_install()
    return RealTcpServer(port)


def real_zmq_server(*arguments, release="0.5.7.post1", ports=None, mode="auto"):
    """The lmcache:// server, as a context manager. `arguments` go to `lmcache server`.

    `mode` is its transfer mode. If that is empty, it is not told one, and runs as it does by default.
    """
    _require_install()
    return RealZmqServer(arguments, release, ports or free_ports(2), mode)


@contextmanager
def real_client(release, hash_seed):
    """Runs lmcache_peer.py, and yields a function that sends it one request. Chunks go in and come out as bytes."""
    _require_install()
    settings = {"PYTHONPATH": str(VENV / release), "PYTHONHASHSEED": hash_seed}
    settings |= {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"}
    command = [VENV / "bin" / "python", "-P", Path(__file__).with_name("lmcache_peer.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | settings, **pipes) as peer:

        def ask(values=(), **request):
            print(json.dumps(request | {"values": [value.hex() for value in values]}), file=peer.stdin, flush=True)
            return [bytes.fromhex(value) for value in json.loads(peer.stdout.readline())]

        try:
            yield ask
        finally:
            peer.kill()


def _require_install():
    if not (VENV / "installed").exists():
        not_installed("the real LMCache server", "install-lmcache.sh")
