"""The real LMCache server, as installed by lmcache-install.sh."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

VENV = Path(__file__).parents[1] / ".venv-lmcache"


class RealLmcacheServer:
    """Has the mock's `url`, `port`, `connections` and `wait_until`."""

    def __init__(self, pid):
        self.process = psutil.Process(pid)
        self.wait_until(self._listening_ports, timeout=120)
        (self.port,) = self._listening_ports()
        self.url = f"lm://127.0.0.1:{self.port}"
        self._idle_descriptors = self.process.num_fds()

    @property
    def connections(self):
        return self.process.num_fds() - self._idle_descriptors

    def wait_until(self, condition, timeout=30):
        """Polls, since the server announces nothing."""
        deadline = time.monotonic() + timeout
        while not condition():
            if self.process.status() == psutil.STATUS_ZOMBIE:
                raise ChildProcessError("the LMCache server exited")
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {timeout} s for the LMCache server")
            time.sleep(0.01)

    def _listening_ports(self):
        return [each.laddr.port for each in self.process.net_connections("tcp4") if each.status == psutil.CONN_LISTEN]


@contextmanager
def real_lmcache_server():
    """Runs it on a free loopback port, with telemetry off. If it isn't installed the test skips, or under CI fails."""
    if not (VENV / "installed").exists():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("the real LMCache server is not installed: run tests/lmcache-install.sh")
    command = [VENV / "bin" / "python", "-m", "lmcache.v1.server", "127.0.0.1", "0"]
    environment = {**os.environ, "LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=VENV, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as child,
    ):
        try:
            try:
                server = RealLmcacheServer(child.pid)
            except (OSError, psutil.Error) as error:
                log.seek(0)
                pytest.fail(f"{error}; its output:\n{log.read()}")
            log.close()
            yield server
        finally:
            child.kill()
