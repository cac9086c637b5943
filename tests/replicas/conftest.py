"""`asyncllm serve --replicas` as a child process. Ray never runs in pytest's own."""

import importlib.util
import ipaddress
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.cli.conftest import command
from tests.tiny_models import write_tiny_llama

KEY = "sesame"
ENDLESS = {"max_tokens": None, "ignore_eos": True, "stream": True}
CHUNK = 256  # tokens, each a character to the tiny model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("replicated"), max_position_embeddings=2**17)


@pytest.fixture(scope="session")
def environment():
    if importlib.util.find_spec("ray") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the ray extra is not installed")
    # These run only in other processes, but `make mutate` looks in this one for the file that it has changed.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # from Ray Serve's import
        for module in ("asyncllm.ranks.on_ray", "asyncllm.replicas.deployment"):
            importlib.import_module(module)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # pytest's is too long for a socket's path
        # These tests count loaded tokens, and with the grace that ships a tiny model may outrun a sound store.
        yield {"RAY_TMPDIR": folder, "PYTHONPATH": str(Path(__file__).parents[2]), "ASYNCLLM_KV_GRACE_MS": "600000"}


def wait_for(condition, timeout=120):
    """Polls, since nothing announces these things."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s"
        time.sleep(0.05)
    return result


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_only_on_loopback(processes):
    for process in processes:
        for connection in process.net_connections():
            for host, _ in filter(None, (connection.laddr, connection.raddr)):
                assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback, (process, connection)


def document(letter):
    """Two chunks that share no prefix with another letter's."""
    return "".join(f"{letter}{number:03}" for number in range(CHUNK // 2))


def events(lines):
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def cached(response):
    """The tokens that were found locally, and those that were loaded."""
    tiers = response.json()["usage"]["prompt_tokens_details"]["cached_tokens_by_tier"]
    return tiers.pop("local"), sum(tiers.values())


class Script:
    """A process that answers each line of input with one of JSON."""

    def __init__(self, process):
        self.process = process

    def ask(self, line):
        print(line, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def start_script(name, environment):
    line = [sys.executable, "-m", f"tests.replicas.{name}"]
    return subprocess.Popen(
        line, text=True, env=os.environ | environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )


class Served:
    def __init__(self, process, log, verify):
        self.process, self._log = process, log
        found = wait_for(lambda: re.search(r'Serving .* at ([^\s"]+)', self.log) or process.poll() is not None, 240)
        assert process.poll() is None, self.log
        self.http = httpx.Client(
            base_url=found[1],
            headers={"Authorization": f"Bearer {KEY}"},
            timeout=120,
            verify=verify,
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    @property
    def log(self):
        return self._log.read_text()

    def process_of(self, replica):
        return psutil.Process(int(wait_for(lambda: re.search(rf"Replica {replica} is process (\d+)", self.log))[1]))

    def ask(self, prompt, **fields):
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 5, "ignore_eos": True}
        return self.http.post("/v1/completions", json=body | fields).raise_for_status()

    def open_stream(self, stack, prompt, **fields):
        """The replica that has it, and its lines, of which the first has been read."""
        body = ENDLESS | {"prompt": prompt, **fields}
        response = stack.enter_context(self.http.stream("POST", "/v1/completions", json=body))
        lines = response.raise_for_status().iter_lines()
        next(lines)
        stack.callback(lines.close)
        return response.headers["x-replica"], lines

    def metric(self, name, **labels):
        """Its value at each replica."""
        text = wait_for(lambda: (response := self.http.get("/metrics")).is_success and response).text
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return {s.labels["replica"]: s.value for s in samples if s.name == name and labels.items() <= s.labels.items()}

    def running(self):
        return self.metric("vllm:num_requests_running")

    def store(self, prompt, **fields):
        """Asks, and waits until the replica has written the document's chunks."""

        def stored():
            return self.metric("asyncllm_kv_store_chunks_total", outcome="stored")

        self.wait_until_idle()
        before = stored()
        response = self.ask(prompt, **fields)
        replica = response.headers["x-replica"]
        wait_for(lambda: stored().get(replica, 0) >= before.get(replica, 0) + len(prompt) // CHUNK)
        return response

    def wait_until_idle(self):
        wait_for(lambda: not any(self.running().values()))
        wait_for(lambda: not any(self.metric("asyncllm_kv_store_queued_bytes").values()))


@contextmanager
def serving(environment, *arguments, verify=True):
    line = command("serve", *arguments, "--port", 0, "--api-key", KEY, "--kv-cache-memory-bytes", 2**28)
    with (
        tempfile.NamedTemporaryFile("a") as log,
        subprocess.Popen(line, stdout=log, stderr=log, env=os.environ | environment) as process,
    ):
        try:
            served = Served(process, Path(log.name), verify)
            with served.http:
                yield served
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
            print(Path(log.name).read_text())
