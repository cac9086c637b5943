"""The log and the traces of `asyncllm serve`, and the flags that set them."""

import json
import re
import signal
import subprocess
import sys

import httpx
import pytest
from typer.testing import CliRunner

from asyncllm.cli.main import app
from tests.cli.conftest import command
from tests.collector import TRACE_ID, TRACEPARENT, grpc_collector

pytestmark = pytest.mark.usefixtures("restored_log_level")

SCRIPT = """
import logging, sys, threading, warnings
from asyncllm.config.log_settings import LogSettings
from asyncllm.config.logs import REFUSALS_LOGGER, start_server_logging
ours = logging.getLogger("asyncllm.part")
start_server_logging(LogSettings(**{settings}))
"""
EACH_LEVEL = """
for name in ("asyncllm.part", REFUSALS_LOGGER, "uvicorn.error", "httpx"):
    for level in ("debug", "info", "warning"):
        getattr(logging.getLogger(name), level)("%s:%s", name.rpartition(".")[2], level)
"""


def logged(code, **settings):
    line = [sys.executable, "-c", SCRIPT.format(settings=settings) + code]
    return subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout.splitlines()


def invoke(*arguments):
    plans = []
    result = CliRunner().invoke(app, ["serve", *arguments], obj=plans.append, catch_exceptions=False)
    return plans[0] if plans else result.output


def test_a_server_logs_its_start_and_its_refusals_as_json_and_sends_traces_over_grpc(tiny_model):
    with grpc_collector() as (endpoint, spans):
        flags = ["--log-format", "json", "--uvicorn-log-level", "info", "--root-path", "/llm", "--port", 0]
        flags += ["--otlp-traces-endpoint", endpoint, "--collect-detailed-traces", "all"]
        flags += ["--tool-call-parser", "hermes", "--allowed-origins", '["http://page.test"]']
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command("serve", tiny_model, *flags), **pipes) as process:
            try:
                lines = [json.loads(process.stdout.readline())]
                while not (found := re.match(r"Serving .* at (\S+/llm)", lines[-1]["message"])):
                    lines.append(json.loads(process.stdout.readline()))
                with httpx.Client(base_url=found[1], timeout=60) as http:
                    http.post("/v1/completions", json={"prompt": "a"}, headers=TRACEPARENT).raise_for_status()
                    http.post("/v1/completions", json={}, headers={"x-request-id": "bad"})
                    asks = {"origin": "http://other.test", "access-control-request-method": "POST"}
                    http.options("/v1/completions", headers=asks)
                process.send_signal(signal.SIGTERM)
                lines += map(json.loads, process.stdout)
                assert process.wait() == 0
            finally:
                process.kill()
    order = [
        "Starting ",
        "Loading the weights",
        "Warming up",
        r"the weights take [\d.]+ GiB, and the KV pool [\d.]+ GiB for \d+ tokens",
        r"asyncllm \d\S+, .*call format: hermes; thought format: none",
        "Serving",
        "400 in .*CORS does not allow",
    ]
    assert re.search(".*".join(order), " ".join(line["message"] for line in lines))
    assert [line["status"] for line in lines if line.get("request_id") == "bad"] == [400]
    assert any(line["logger"] == "uvicorn.error" for line in lines)
    joined = [span.name for span in spans if span.trace_id.hex() == TRACE_ID]
    assert joined == ["queue", "prefill", "decode", "llm_request"]


def test_whatever_a_process_writes_becomes_a_line_of_json():
    code = """
ours.info("two\\nlines \\udc80")
warnings.warn("careful")
print("printed", 100, "%")
print("error: no such model", file=sys.stderr)
thread = threading.Thread(target=int, args=("x",))
thread.start(); thread.join()
raise KeyError("fatal")
"""
    lines = list(map(json.loads, logged(code, log_format="json")))
    assert [line["level"] for line in lines] == ["INFO", "WARNING", "INFO", "ERROR", "ERROR", "CRITICAL"]
    assert (lines[0]["message"], lines[2]["message"]) == ("two\nlines \udc80", "printed 100 %")
    assert lines[-1]["exception"].endswith("KeyError: 'fatal'")


@pytest.mark.parametrize(
    ("settings", "below_warnings"),
    [
        ({"log_level": "DEBUG"}, "part:debug part:info refusals:debug refusals:info"),
        ({"uvicorn_log_level": "info", "disable_uvicorn_access_log": True}, "part:info error:info"),
        ({"configure_logging": False}, ""),
    ],
)
def test_levels(settings, below_warnings):
    words = [line.split()[-1] for line in logged(EACH_LEVEL, **settings)]
    assert [word for word in words if not word.endswith("warning")] == below_warnings.split()
    assert "httpx:warning" in words


def test_a_log_config_that_was_written_for_vllm_works(tmp_path):
    config = {
        "version": 1,
        "formatters": {
            "text": {"class": "vllm.logging_utils.NewLineFormatter", "format": "[%(fileinfo)s] %(message)s"},
            "json": {"class": "pythonjsonlogger.jsonlogger.JsonFormatter"},
        },
        "handlers": {name: {"class": "logging.StreamHandler", "formatter": name} for name in ("text", "json")},
        "loggers": {"vllm": {"handlers": ["text", "json"], "level": "INFO", "propagate": False}},
    }
    (tmp_path / "log.json").write_text(json.dumps(config))
    text, as_json = logged("ours.info('hello')", log_config_file=str(tmp_path / "log.json"))
    assert (text, json.loads(as_json)["message"]) == ("[<string>] hello", "hello")


def test_vllms_variables_are_honoured(monkeypatch):
    monkeypatch.setenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "120")
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "debug")
    monkeypatch.setenv("VLLM_CONFIGURE_LOGGING", "0")
    plan = invoke("mine")
    assert (plan.proxy.timeout_keep_alive, plan.logs.log_level, plan.logs.configure_logging) == (120, "debug", False)
    monkeypatch.setenv("VLLM_LOGGING_CONFIG_PATH", "log.json")
    assert "can't be used with VLLM_CONFIGURE_LOGGING=0" in invoke("mine")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--root-path /a%20b", "root_path must be a path"),
        ("--root-path //other.test", "root_path must be a path"),
        ("--log-level loud", "log_level must be debug"),
        ("--log-config-file absent.json", "Can't use --log-config-file absent.json"),
        ("--log-config-file a.json --log-format json", "--log-format json can't be used"),
        ("--collect-detailed-traces all", "needs --otlp-traces-endpoint"),
        ("--otlp-traces-endpoint http://me:secret@localhost", "must be a URL with no user"),
        ("--otlp-traces-endpoint http://localhost/v1/traces?key=secret", "no user or query"),
    ],
)
def test_a_bad_setting_is_named(flags, cause):
    output = invoke("mine", *flags.split())
    assert cause in output
    assert "secret" not in output


def test_traces_without_their_extra_name_it(monkeypatch):
    monkeypatch.setattr("asyncllm.config.trace_settings._EXPORTERS", {"grpc": "not-installed"})
    assert "pip install '.[otel]'" in invoke("mine", "--otlp-traces-endpoint", "localhost:4317")
