import asyncio
import json
import re
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import httpx
import openai
import psutil
import pytest
from typer.testing import CliRunner

from asyncllm import AsyncEngineArgs
from asyncllm.cli.main import app
from asyncllm.mocks import MockLmcacheServer
from tests.checkpoints import write_tiny_llama
from tests.cli.conftest import command, run

ENDLESS = {"prompt": "a" * 600, "max_tokens": None, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("served"), max_position_embeddings=65536)


@contextmanager
def serving(*arguments):
    with subprocess.Popen(command("serve", *arguments, "--port", 0), stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.search(r"Serving .* at (\S+)", line)))
            with httpx.Client(base_url=url, timeout=60) as http:
                yield process, http
        finally:
            process.kill()


def assert_clean_exit(process):
    assert process.wait(30) == 0
    assert "Traceback" not in process.stderr.read()


@pytest.fixture
def parsed(monkeypatch):
    """The engine settings that a command line gives."""

    def parse(line):
        seen = []

        async def record(args, *_):
            seen.append(args)

        monkeypatch.setattr("asyncllm.cli.launch._serve", record)
        monkeypatch.setattr("uvloop.run", asyncio.run)  # libuv keeps a pipe open for the life of the process
        monkeypatch.setattr("asyncllm.cli.serve.start_logging", lambda level: None)
        result = CliRunner().invoke(app, ["serve", *line.split(), "--port", "0"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return seen[0]

    return parse


def test_flags_have_the_engines_defaults_and_vllms_spellings(parsed):
    defaults = AsyncEngineArgs("my_model")
    assert parsed("my_model") == defaults
    assert parsed("--served-model-name a my_model") == replace(defaults, served_model_name=["a"])
    line = "my_model --served_model_name a_1 b --max_model_len=64 --no-enable_prefix_caching --revision=r_1 --exact"
    changed = {"served_model_name": ["a_1", "b"], "max_model_len": 64, "enable_prefix_caching": False}
    assert parsed(line) == replace(defaults, **changed, revision="r_1", exact=True)
    adapters = {"enable_lora": True, "lora_modules": ["a_1=/x", "b=/y"], "max_loras": 4}
    assert parsed("my_model --enable-lora --lora-modules a_1=/x b=/y --max_loras 4") == replace(defaults, **adapters)


@pytest.mark.parametrize("arguments", [["--help"], ["serve", "--help"]])
def test_help_needs_neither_torch_nor_the_server(arguments):
    result = run(*arguments, without=("torch", "fastapi", "uvicorn", "msgspec"))
    assert result.returncode == 0, result.stderr
    assert "Serve a model" in result.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-store", "nowhere://x"], "lm://"),
        (["--api-key", ""], "--api-key is empty"),
        (["--host", ""], "--host is empty"),
        (["--generation-config", "mine"], "auto or vllm"),
    ],
)
def test_a_bad_setting_is_one_line(model, flags, cause):
    result = run("serve", model, "--port", 0, *flags)
    (line,) = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert result.returncode == 1
    assert cause in line


def test_a_taken_port_is_one_line_before_anything_loads(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("serve", model, "--port", port, without=("torch",))
    assert result.returncode == 1
    assert re.fullmatch(rf"error: Can't listen on 127\.0\.0\.1:{port}: Address already in use.*\n", result.stderr)


def test_sigterm_ends_open_streams_with_an_error_though_the_store_and_a_client_are_silent(model):
    with MockLmcacheServer() as store, ExitStack() as stack:
        store.inject("stall", on="put")
        process, http = stack.enter_context(serving(model, "--kv-store", store.url, "--shutdown-timeout", 0))
        stuck_client = stack.enter_context(socket.create_connection(("127.0.0.1", http.base_url.port)))
        stuck_client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: here\r\nContent-Length: 100\r\n\r\n{")
        responses = [stack.enter_context(http.stream("POST", "/v1/completions", json=ENDLESS)) for _ in range(5)]
        streams = [filter(None, response.iter_lines()) for response in responses]
        assert all("choices" in next(stream) for stream in streams)
        store.wait_until(lambda: store.seen("put"))
        process.send_signal(signal.SIGTERM)
        for stream in streams:
            *_, error, done = stream
            assert (json.loads(error.removeprefix("data: "))["error"]["code"], done) == (503, "data: [DONE]")
        assert_clean_exit(process)


def test_sigterm_lets_a_request_finish_and_flushes_its_kv(model):
    prompt = "a" * 600
    with MockLmcacheServer() as store:
        store.inject("delay", on=("exist", "get"), nth=1, seconds=0.5)  # the request is still open at the signal
        store.inject("delay", on="put", seconds=0.3)
        flags = ["--kv-store", store.url, "--shutdown_timeout", 200, "--api-key", "one", "two"]
        with serving(model, *flags) as (process, http):
            listening = [c.laddr.ip for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"]
            assert listening == ["127.0.0.1"]
            assert http.get("/v1/models").status_code == 401
            with openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="two") as client:
                body = ENDLESS | {"max_tokens": 1000}
                stream = client.completions.create(model=str(model), prompt=prompt, stream=True, extra_body=body)
                process.send_signal(signal.SIGTERM)
                assert list(stream)[-1].choices[0].finish_reason == "length"
            assert_clean_exit(process)
        assert len(store.chunks) == (600 + 1000) // 256
