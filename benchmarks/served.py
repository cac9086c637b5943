"""Runs `asyncllm serve` as a child process. The client does little work, because it shares the server's cores."""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress

from prometheus_client.parser import text_string_to_metric_families


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


class Server:
    def __init__(self, process, port):
        self.process, self._port = process, port

    def is_healthy(self):
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    def metrics(self):
        """Each sample's value by its name. This suits the metrics that have one sample."""
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        return {sample.name: sample.value for family in families for sample in family.samples}

    def stream(self, route, body):
        """Returns the seconds until the first event, and the events, which are parsed only when they are read."""
        body = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            start = time.perf_counter()
            connection.request("POST", route, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            text = response.readline()
            first = time.perf_counter() - start
            text += response.read()
        if response.status != 200:
            raise RuntimeError(f"HTTP {response.status}: {text.decode()}")
        return first, _events(text)

    def event_times(self, route, body):
        """Yields the time at which each event arrives. Closing the generator disconnects."""
        with closing(self._timed_lines(route, body)) as lines:
            yield from (at for at, _ in lines)

    def timed_events(self, route, body):
        """Returns each event with the time at which it arrived."""
        lines = list(self._timed_lines(route, body | {"stream_options": {"include_usage": True}}))
        return [(at, event) for at, line in lines for event in _events(line)]

    def _timed_lines(self, route, body):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST", route, json.dumps(body | {"stream": True}), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status != 200:
                    raise RuntimeError(f"HTTP {response.status}: {response.read().decode()}")
                yield from ((time.perf_counter(), line) for line in response if line.startswith(b"data: {"))


def _events(text):
    for line in text.split(b"\n"):
        if line.startswith(b"data: {"):
            if "error" in (event := json.loads(line[6:])):
                raise RuntimeError(event["error"])
            yield event


@contextmanager
def serving(model, *flags, show_log=False):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "asyncllm", "serve", model, "--device", "cpu", "--port", str(port), *flags]
    with tempfile.TemporaryFile("w+") as log:
        output = sys.stderr if show_log else log
        with subprocess.Popen(command, stdout=output, stderr=output) as process:
            try:
                server = Server(process, port)
                while not server.is_healthy():
                    if process.poll() is not None:
                        log.seek(0)
                        sys.exit(f"`{' '.join(command[2:])}` did not start:\n{log.read()}")
                    time.sleep(0.01)
                yield server
            finally:
                process.terminate()
