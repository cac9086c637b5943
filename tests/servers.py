"""Real servers as child processes, on loopback."""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

# A port that this process holds and never listens on. So if a refusal fails, nobody else's server is reached.
_HELD = socket.socket()
_HELD.bind(("127.0.0.1", 0))
atexit.register(_HELD.close)
CLOSED_ADDRESS = f"127.0.0.1:{_HELD.getsockname()[1]}"


def not_installed(what, script):
    """Skips the test, or under CI fails it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed: run scripts/{script}")


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class ChildServer:
    """A context manager. It has started once it listens on all of `ports`, or on any port if there are none."""

    def __init__(self, command, ports=(), **environment):
        self._command, self._ports, self._environment = command, set(ports), environment

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()

    def start(self):
        with tempfile.TemporaryFile("w+") as log:
            self._child = subprocess.Popen(
                self._command,
                cwd=self._folder.name,
                env=os.environ | self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            try:
                self.process = psutil.Process(self._child.pid)
                self.wait_until(lambda: (ports := self.listening_ports()) and ports >= self._ports, timeout=120)
            except BaseException as error:
                self.stop()
                log.seek(0)
                error.add_note(f"The server's output:\n{log.read()}")
                raise

    def stop(self):
        self._child.kill()
        self._child.wait()

    def restart(self):
        """Lets it shut down in order, as a deployment would."""
        self._child.terminate()
        self._child.wait()
        self.start()

    def wait_until(self, condition, timeout=30):
        """Polls, since the server announces nothing."""
        deadline = time.monotonic() + timeout
        while not condition():
            if self._child.poll() is not None:
                raise ChildProcessError("the server exited")
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {timeout} s for the server")
            time.sleep(0.02)

    def listening_ports(self):
        return {each.laddr.port for each in self.process.net_connections("tcp4") if each.status == psutil.CONN_LISTEN}


class EngineServer(ChildServer):
    """`asyncllm serve`, at `url`."""

    def __init__(self, *arguments):
        (self.port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        command = [sys.executable, "-m", "asyncllm", "serve", *map(str, arguments), "--port", str(self.port)]
        super().__init__(command, [self.port], PYTHONPATH=str(Path(__file__).parents[1]))
