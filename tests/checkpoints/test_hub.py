"""The real client of the hub, against a small hub on loopback."""

import asyncio
import hashlib
import json
import shutil
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api, hf_hub_download

from asyncllm import AsyncLLM, PoolingParams, StartupError, VLLMValidationError
from asyncllm.checkpoints.folder import find_folder
from asyncllm.models.config import ModelConfig
from asyncllm.text.tokenizer import Tokenizer
from tests.tiny_models import write_tiny_llama

NAME, COMMIT = "tests/tiny", "a" * 40
SIDE_FILES = {
    "generation_config.json": '{"eos_token_id": [2, 9]}',
    "chat_template.jinja": "plain",
    "chat_template.json": '{"chat_template": "for images"}',
    "additional_chat_templates/tool_use.jinja": "with tools",
    "1_Pooling/config.json": '{"pooling_mode": "mean"}',
    "onnx/config.json": "{}",
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        hub.tokens.add(self.headers["authorization"])
        hub.may_answer.wait()
        name = path.partition("/resolve/")[2].partition("/")[2]
        if hub.refusal and hub.refusal[0] in path:
            self.send_response(hub.refusal[1])
            self.send_header("X-Error-Code", hub.refusal[2])
            self.send_header("Content-Length", 0)
            return self.end_headers()
        if "/tree/" in path:
            body = json.dumps(
                [{"type": "file", "path": one, "size": len(data), "oid": etag(data)} for one, data in hub.files.items()]
            ).encode()
        elif path.startswith(f"/api/models/{NAME}"):
            siblings = [{"rfilename": one} for one in hub.files]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = hub.files.get(name)
        self.send_response(404 if body is None else 200)
        headers = {"X-Repo-Commit": COMMIT, "ETag": etag(body or b""), "Content-Length": len(body or b"")}
        for header, value in (headers | ({"X-Error-Code": "EntryNotFound"} if body is None else {})).items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {file.name: file.read_bytes() for file in write_tiny_llama(tmp_path / "model").iterdir()}
        server.files |= {name: text.encode() for name, text in SIDE_FILES.items()}
        server.requests, server.refusal, server.may_answer = [], None, threading.Event()
        server.tokens = set()
        server.may_answer.set()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.may_answer.set()
        server.shutdown()
        thread.join()
        huggingface_hub.close_session()


def fill_as_automodel_does():
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download(NAME, name)


@pytest.mark.parametrize("fill", [lambda: None, fill_as_automodel_does], ids=["empty", "filled by AutoModel"])
def test_every_side_file_is_fetched_and_then_the_hub_is_not_asked_again(hub, fill):
    fill()
    folder = find_folder(NAME)
    config, tokenizer = ModelConfig.read(folder), Tokenizer.load(folder)
    assert (config.eos_token_ids, config.pooling.type) == ({2, 9}, "MEAN")
    chat, tool = [{"role": "user", "content": "Hi"}], {"type": "function", "function": {"name": "f"}}
    assert tokenizer.apply_chat_template(chat, tools=[tool], tokenize=False) == "with tools"
    assert (folder / "model.safetensors").exists()
    assert (folder / "chat_template.json").exists()
    assert not (folder / "onnx").exists()
    hub.requests.clear()
    assert (find_folder(NAME), hub.requests) == (folder, [])
    assert not huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_a_file_that_has_gone_from_the_cache_is_fetched_again(hub):
    shutil.rmtree(find_folder(NAME) / "additional_chat_templates")
    assert (find_folder(NAME) / "additional_chat_templates/tool_use.jinja").exists()


@pytest.mark.parametrize("fault", ["offline", "silent"])
def test_without_the_hub_a_cache_serves_only_what_it_is_known_to_serve_rightly(hub, monkeypatch, fault):
    @contextmanager
    def without_the_hub():
        with monkeypatch.context() as faulty:
            faulty.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
            hub.may_answer.clear()
            yield
        hub.may_answer.set()

    async def embed():
        async with AsyncLLM(NAME) as llm:
            assert [output async for output in llm.encode("a", PoolingParams(pooling_type="MEAN"))]
            with pytest.raises(VLLMValidationError, match="pooling is not known"):
                await anext(llm.encode("a", PoolingParams()))

    fill_as_automodel_does()
    with without_the_hub(), pytest.raises(StartupError, match=r"has no generation_config\.json"):
        find_folder(NAME, timeout=0.05)
    hf_hub_download(NAME, "generation_config.json")
    with without_the_hub():
        asyncio.run(embed())
    assert ModelConfig.read(find_folder(NAME)).pooling.type == "MEAN"


@pytest.mark.parametrize("absent", ["tokenizer.json", "tokenizer_config.json", "config.json"])
def test_a_repository_that_lacks_a_file_starts_again_offline(hub, monkeypatch, absent):
    del hub.files[absent]
    folder = find_folder(NAME, weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_folder(NAME, weights=False) == folder


@pytest.mark.parametrize("both", [False, True])
def test_shards_are_fetched_unless_there_is_one_file(hub, both):
    hub.files["model.safetensors.index.json"] = b'{"weight_map": {"a": "part[1].safetensors"}}'
    hub.files["part[1].safetensors"] = b"a shard"
    if not both:
        del hub.files["model.safetensors"]
    fetched = [file.name for file in find_folder(NAME).glob("*.safetensors")]
    assert fetched == ["model.safetensors" if both else "part[1].safetensors"]


def test_an_adapters_repository_is_refused_as_a_model(hub):
    hub.files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"halves"}
    with pytest.raises(StartupError, match="holds a LoRA adapter"):
        ModelConfig.read(find_folder(NAME))


def refusal(hub, **settings):
    with pytest.raises(StartupError) as raised:
        AsyncLLM(NAME, **settings)
    assert "\n" not in str(raised.value)
    assert not [path for path in hub.requests if path.endswith(".safetensors")]
    return str(raised.value)


@pytest.mark.parametrize(
    ("answer", "cause", "remedy"),
    [
        (("/resolve/", 401, "GatedRepo"), "gated", "HF_TOKEN"),
        (("/resolve/", 403, "GatedRepo"), "gated", f"/{NAME}, then"),
        (("/", 404, "RevisionNotFound"), "no such revision", "--revision"),
        (("/", 401, "RepoNotFound"), "no such repository, or it is private", "HF_TOKEN"),
        (("/", 403, ""), "refused the access token", "HF_TOKEN"),
        (("/", 503, ""), "HTTP 503", "try again"),
    ],
)
def test_a_refusal_by_the_hub_gives_the_cause_and_the_remedy(hub, answer, cause, remedy):
    hub.refusal = answer
    message = refusal(hub, revision="v2")
    assert cause in message
    assert remedy in message


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}),
        ("quantize_config.json", {"bits": 5}),
        ("quant_config.json", {"version": "GEMV"}),
    ],
)
def test_a_quantizers_own_file_is_read_before_the_weights_download(hub, file, settings):
    hub.files[file] = json.dumps(settings).encode()
    assert refusal(hub).startswith(f"{file}: ")


def test_no_network_gives_the_cause_and_the_remedy(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", url := f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert f"{url} can't be reached" in refusal(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in refusal(hub)


@pytest.mark.parametrize(
    ("config", "settings", "cause"),
    [
        ({"architectures": ["MambaForCausalLM"]}, {}, "'MambaForCausalLM' is not supported; these are: Llama"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "'bitsandbytes' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, {"quantization": "gptq"}, "'gptq', but the checkpoint is"),
        ({}, {"max_model_len": 5000}, "only 4096 positions"),
        (None, {}, "has no config.json"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_download(hub, config, settings, cause):
    stored = json.loads(hub.files.pop("config.json"))
    if config is not None:
        hub.files["config.json"] = json.dumps(stored | config).encode()
    assert cause in refusal(hub, **settings)
