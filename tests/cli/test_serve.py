import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import httpx
import openai
import psutil
import pytest

from asyncllm import AsyncEngineArgs
from asyncllm.mocks import MockLmcacheServer
from tests.cli.conftest import command, run
from tests.servers import EngineServer
from tests.tiny_models import write_tiny_llama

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
def parsed(invoke):
    def parse(line):
        result, *plans = invoke(line)
        assert result.exit_code == 0, result.output
        return plans[0].engine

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


def test_a_config_file_gives_flags_and_the_command_line_wins(invoke, tmp_path):
    (tmp_path / "flags.yaml").write_text("""
        model: from_file
        port: 1
        max-model-len: 64
        max_num_seqs: 4
        served-model-name: [a, b]
        api-key: 0123
        revision: null
        enable-lora: true
        no-enable-prefix-caching: true
        lora-modules: [x=/x, {name: y, path: /y}]
        allowed-origins: ["http://page.test"]
        kv-offloading-size: 1.5
        kv-offloading-backend: lmcache
        kv-transfer-config: {kv_connector: LMCacheMPConnector, kv_connector_extra_config: {lmcache.mp.port: 7}}
    """)
    _, plan = invoke(f"--config {tmp_path}/flags.yaml")
    args = plan.engine
    assert (args.model, args.max_model_len, args.served_model_name, args.revision) == (
        "from_file",
        64,
        ["a", "b"],
        None,
    )
    assert (args.enable_lora, args.enable_prefix_caching, plan.api_keys) == (True, False, ["0123"])
    assert [(one.lora_name, one.lora_path) for one in args.lora_requests] == [("x", "/x"), ("y", "/y")]
    assert plan.cors["allow_origins"] == ["http://page.test"]
    assert (args.kv_offloading_size, args.kv_offloading_backend) == (1.5, "lmcache")
    assert json.loads(args.kv_transfer_config)["kv_connector_extra_config"] == {"lmcache.mp.port": 7}
    line = f"mine --max_model_len 32 --config {tmp_path}/flags.yaml --served-model-name c --enable-prefix-caching"
    changed = {"model": "mine", "max_model_len": 32, "served_model_name": ["c"], "enable_prefix_caching": True}
    assert invoke(line)[1].engine == replace(args, **changed)


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("max-model-length: 1", "", "'max-model-length' is not a flag. Did you mean max-model-len?"),
        ("config: other.yaml", "", "'config' is not a flag"),
        ("chat-template: {a: b}", "", "chat-template must be one value"),
        ("api-key: []", "", "api-key must be one value, or a list of some"),
        ("api-key: #secret", "", "api-key has no value"),
        ("ssl-certfile:", "", "ssl-certfile has no value"),
        ("api-key: ' '", "", "--api-key has no key"),
        ("", "--api-key --enable-lora", "--api-key needs a value"),
        ("kv-store: mem://\nkv-store: mem://secret", "", "line 2: kv-store is set twice"),
        ("kv-store: mem://\nkv_store: mem://", "", "kv_store is set twice"),
        ("exact: true\nno-exact: true", "", "no-exact is set twice"),
        ("kv-transfer-config: {kv_role: a, kv_role: b}", "", "kv_role is set twice"),
        ("", "--config other.yaml", "--config is given twice"),
        ("", "--allowed-hosts http://a", "allowed_hosts must be"),
        ("", "--request-memory-bytes 512", "request_memory_bytes must be"),
        ("seed: many", "", "--seed"),
        ("- port", "", "must map flags to values"),
        ("api-key: [secret", "", "is not valid YAML at line 1"),
        (None, "", "can't read --config"),
        ("", "--allowed-origins *", "--allowed-origins must be a JSON list"),
        ("", "--ssl-ciphers HIGH", "needs --ssl-certfile"),
        ("", "--ssl-keyfile key.pem", "need --ssl-certfile"),
        ("", "--ssl-certfile absent.pem", "Can't use --ssl-certfile absent.pem"),
        ("", "--ssl-certfile absent.pem --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
    ],
)
def test_a_bad_file_or_flag_is_named_before_the_model_loads(invoke, tmp_path, text, flags, cause):
    if text is not None:
        (tmp_path / "flags.yaml").write_text(text)
    (result,) = invoke(f"mine --config {tmp_path}/flags.yaml {flags}")
    assert result.exit_code
    assert cause in re.sub(r"\x1b\[[\d;]*m", "", result.output)
    assert "secret" not in result.output


def test_a_config_file_may_have_a_bom_and_crlf_but_must_decode(invoke, tmp_path):
    text, path = "served-model-name: café\r\nmax-model-len: 64\r\n", tmp_path / "flags.yaml"
    path.write_bytes(text.encode("utf-8-sig"))
    assert invoke(f"mine --config {path}")[1].engine == AsyncEngineArgs(
        "mine", served_model_name=["café"], max_model_len=64
    )
    path.write_bytes(text.encode("cp1252"))
    (result,) = invoke(f"mine --config {path}")
    assert f"{path} is not text in UTF-8: invalid continuation byte at position 22" in result.output


def test_the_variable_holds_one_key_and_never_none(invoke, monkeypatch, tmp_path):
    (tmp_path / "flags.yaml").write_text("api-key: from-the-file")
    for empty in ("", " \n"):
        monkeypatch.setenv("VLLM_API_KEY", empty)
        for flags in ("", f"--config {tmp_path}/flags.yaml"):
            assert "VLLM_API_KEY has no key" in invoke(f"mine {flags}")[0].output
    assert invoke("mine --api-key given")[1].api_keys == ["given"]
    monkeypatch.setenv("VLLM_API_KEY", "open a door")
    assert invoke(f"mine --config {tmp_path}/flags.yaml")[1].api_keys == ["open a door"]


@pytest.mark.parametrize(
    ("flags", "address", "hosts"),
    [
        ("", "127.0.0.1", ["127.0.0.1"]),
        ("--allowed-hosts a b", "127.0.0.1", ["127.0.0.1", "a", "b"]),
        ("--api-key key", "127.0.0.1", ["127.0.0.1", "*"]),
        ("", "0.0.0.0", ["127.0.0.1", "*"]),
    ],
)
def test_only_a_keyless_server_on_loopback_checks_hosts_unless_told(invoke, flags, address, hosts):
    assert invoke(f"mine {flags}")[1].allowed_hosts(address) == hosts


@pytest.mark.skipif(not shutil.which("openssl") and not os.environ.get("CI"), reason="openssl is not installed")
def test_tls_with_client_certificates_and_cors(model, tmp_path):
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    tls = ["--ssl-certfile", cert, "--ssl-keyfile", key, "--ssl-ca-certs", cert, "--ssl-cert-reqs", 2]
    tls += ["--ssl-ciphers", "ECDHE-RSA-CHACHA20-POLY1305"]
    with EngineServer(model, *tls, "--api-key", "key", "--allowed-origins", '["http://page.test"]') as server:
        url, context = f"https://127.0.0.1:{server.port}", ssl.create_default_context(cafile=cert)
        for address in (server.url, url):  # in the clear, and without a certificate
            with pytest.raises(httpx.TransportError):
                httpx.get(f"{address}/health", verify=context, timeout=60)
        context.load_cert_chain(cert, key)
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        with context.wrap_socket(
            socket.create_connection(("127.0.0.1", server.port)), server_hostname="127.0.0.1"
        ) as one:
            assert one.cipher()[0] == tls[-1]
        with httpx.Client(base_url=url, verify=context, timeout=60) as http:
            for origin, status in (("http://page.test", 200), ("http://other.test", 400)):
                asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
                assert http.options("/v1/completions", headers=asks | {"origin": origin}).status_code == status
            headers = {"origin": "http://page.test", "authorization": "Bearer key"}
            response = http.post("/v1/completions", json=ENDLESS | {"max_tokens": 2}, headers=headers)
    assert response.text.endswith("data: [DONE]\n\n")
    assert response.headers["access-control-allow-origin"] == "http://page.test"


@pytest.mark.parametrize("arguments", [["--help"], ["serve", "--help"]])
def test_help_needs_neither_torch_nor_the_server(arguments):
    result = run(*arguments, without=("torch", "fastapi", "uvicorn", "msgspec"))
    assert result.returncode == 0, result.stderr
    assert "Serve a model" in result.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-store", "nowhere://x"], "lm://"),
        (["--api-key", ""], "--api-key has no key"),
        (["--tool-call-parser", "mine", "--enable-auto-tool-choice"], "hermes"),
        (["--host", ""], "--host is empty"),
        (["--generation-config", "mine"], "auto, vllm, or a folder"),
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
        stuck_client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{")
        assert http.get("/health", headers={"host": "page.test"}).status_code == 403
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
        store.inject("delay", on="put", seconds=0.2)
        flags = ["--kv-store", store.url, "--shutdown_timeout", 200, "--api-key", "one", "two"]
        with serving(model, *flags) as (process, http):
            listening = [c.laddr.ip for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"]
            assert listening == ["127.0.0.1"]
            assert http.get("/v1/models").status_code == 401
            assert "access-control-allow-origin" not in http.get("/health", headers={"origin": "http://a.test"}).headers
            with openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="two") as client:
                body = ENDLESS | {"max_tokens": 1000}
                stream = client.completions.create(model=str(model), prompt=prompt, stream=True, extra_body=body)
                process.send_signal(signal.SIGTERM)
                assert list(stream)[-1].choices[0].finish_reason == "length"
            assert_clean_exit(process)
        assert len(store.chunks) == 6 + 2 + 2  # chunks, and the tails of the prompt and of the answer
