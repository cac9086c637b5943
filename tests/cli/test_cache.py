"""`asyncllm cache warm` and `asyncllm cache check`."""

import asyncio
import json
import re

import pytest
from typer.testing import CliRunner

from asyncllm import AsyncLLM, SamplingParams
from asyncllm.cli.check import PrefillSpeed, StoreSpeed, report_break_even
from asyncllm.cli.document import write_document
from asyncllm.cli.main import app
from asyncllm.mocks import MockLmcacheServer
from tests.promises.stored import write_hybrid
from tests.redis_server import RedisServer

DOCUMENT = write_document(2400, len).replace("\n", "\r\n")
ASKED = f"{DOCUMENT}\n\nWho built it?"


@pytest.fixture
def cache(monkeypatch, restored_log_level):
    monkeypatch.setattr("uvloop.run", asyncio.run)  # libuv keeps a pipe open for the life of the process
    return lambda *words: CliRunner().invoke(app, ["cache", *map(str, words)], catch_exceptions=False)


@pytest.fixture
def document(tmp_path):
    (path := tmp_path / "document.txt").write_bytes(DOCUMENT.encode("utf-8-sig"))
    return path


@pytest.mark.parametrize(
    ("flags", "turns", "salt"),
    [
        ([], {"user": ASKED}, None),
        (["--system", "Be brief.", "--cache-salt", "s"], {"system": "Be brief.", "user": ASKED}, "s"),
        (["--as", "system"], {"system": DOCUMENT, "user": "Who built it?"}, None),
        (["--as", "completion"], None, None),
    ],
)
@pytest.mark.usefixtures("certain_hits")
def test_a_later_request_loads_all_that_was_warmed(cache, document, tiny_model, mock_server, flags, turns, salt):
    result = cache("warm", "--model", tiny_model, "--kv_store", mock_server.url, document, *flags)
    assert result.exit_code == 0, result.output
    assert re.fullmatch(r"\[1/1\] .*document.txt: 24\d\d of \d+ tokens are stored; .* CR line ends\n", result.stdout)

    async def ask():
        async with AsyncLLM(tiny_model, kv_store=mock_server.url) as llm:
            params, messages = SamplingParams(max_tokens=1), [{"role": r, "content": turns[r]} for r in turns or ()]
            stream = llm.chat(messages, params, cache_salt=salt) if turns else llm.generate(ASKED, params)
            return [output.num_cached_tokens async for output in stream][-1]

    assert f": {asyncio.run(ask())} of " in result.stdout


def test_warm_takes_the_servers_file_of_flags(cache, document, tiny_model, mock_server, tmp_path):
    settings = {"model": tiny_model, "kv_store": mock_server.url, "quantization": "int8", "kv_chunk_size": 128}
    (tmp_path / "serve.yaml").write_text(json.dumps(settings | {"port": 8001, "api-key": "key"}))
    result = cache("warm", document, "--config", tmp_path / "serve.yaml", "--as", "completion")
    assert result.exit_code == 0, result.output
    warmed = set(mock_server.chunks)
    mock_server.evict()

    async def prefetch():
        async with AsyncLLM(**settings) as llm:
            await llm.prefetch(DOCUMENT)

    asyncio.run(prefetch())
    assert set(mock_server.chunks) == warmed != set()


def test_one_bad_document_fails_the_command_and_spares_the_rest(cache, document, tiny_model, tmp_path):
    (long := tmp_path / "long.txt").write_text("a" * 5000)
    (short := tmp_path / "short.txt").write_text("a")
    result = cache("warm", long, short, document, "--model", tiny_model, "--kv-store", (tmp_path / "kv").as_uri())
    assert result.exit_code == 1
    assert re.search(r"error: .*long.txt: it has \d+ tokens, and the model's context holds 4096", result.stderr)
    assert "short.txt: nothing to store" in result.stdout
    assert len(list(tmp_path.glob("kv/*.chunk"))) == 10


@pytest.mark.parametrize("length", [100, None])
def test_warming_a_store_that_is_down_fails(cache, document, tiny_model, mock_server, length):
    document.write_text(DOCUMENT[:length])
    mock_server.inject("refuse", on="connect")
    result = cache("warm", document, "--model", tiny_model, "--kv-store", mock_server.url)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "only 0 of" in result.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "can't read"), ("é".encode("cp1252"), "not UTF-8"), ("a".encode("utf-16-le"), "NUL"), (b"a", "outlast")],
)
def test_warm_refuses_before_the_model_loads(cache, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    result = cache("warm", tmp_path / "file", "--model", tmp_path / "no-model", "--kv-store", "mem://")
    assert result.exit_code == 1
    assert cause in result.stderr


@pytest.mark.parametrize("scheme", ["lm", "lmcache"])
def test_any_number_of_checks_leave_one_chunk(cache, scheme):
    with MockLmcacheServer(scheme=scheme) as server:
        for _ in range(2):
            result = cache("check", server.url)
            assert re.search(r"Reach +yes.*\nProtocol +LMCache.*Read +[\d,.]+ MB/s", result.stdout, re.DOTALL)
        assert len(server.chunks) == 1
        assert not any(server.held.values())


def test_a_check_leaves_no_file_and_finds_the_break_even(cache, tmp_path, tiny_model):
    result = cache("check", (tmp_path / "new").as_uri(), "--model", tiny_model)
    assert "1,024 bytes of KV each" in result.stdout
    assert "Verdict" in result.stdout
    assert not list(tmp_path.iterdir())


def test_a_check_counts_8_bit_kv_and_a_draft_models(cache, tiny_model):
    draft = json.dumps({"model": tiny_model})
    result = cache("check", "mem://", "--model", tiny_model, "--kv-cache-dtype", "int8", "--speculative-config", draft)
    assert "1,152 bytes of KV each" in result.stdout  # two models of two layers, whose rows take 144 bytes


def test_a_check_of_redis_expires_and_shows_no_password(cache):
    with RedisServer("--requirepass", "hunter2") as server:
        good, bad = (
            cache("check", f"redis://:{word}@127.0.0.1:{server.port}?ttl=999") for word in ("hunter2", "hunter3")
        )
        (name,) = server.ask("KEYS", "*", password="hunter2")
        assert 0 < server.ask("TTL", name, password="hunter2") <= 60
    assert (good.exit_code, bad.exit_code) == (0, 1)
    assert "hunter" not in good.output + bad.output


@pytest.mark.parametrize(
    ("fault", "on", "cause"),
    [("refuse", "connect", "LMCache server at"), ("corrupt", "get", "other bytes"), ("evict", "get", "lost")],
)
def test_a_check_names_the_fault(cache, mock_server, fault, on, cause):
    mock_server.inject(fault, on=on)
    result = cache("check", mock_server.url)
    assert result.exit_code == 1
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("speed", "verdict"),
    [
        (StoreSpeed(0.001, 200e6), "loading is 10.0x as fast as computing, from 16 tokens on"),
        (StoreSpeed(0.3, 40e6), "loading is 2.0x as fast as computing, from 608 tokens on"),
        (StoreSpeed(0.001, 5e6), "computing is 4.0x as fast as loading"),
    ],
)
def test_the_break_even(speed, verdict, capsys):
    report_break_even(speed, PrefillSpeed(token_bytes=20_000, tokens_per_second=1000))
    printed = capsys.readouterr().out
    assert "20.0 MB/s" in printed
    assert verdict in printed


def test_the_break_even_counts_the_snapshot_that_a_hit_on_a_hybrid_model_loads(capsys):
    report_break_even(StoreSpeed(0.001, 200e6), PrefillSpeed(20_000, 1000, snapshot_bytes=50_000_000))
    assert "from 288 tokens on" in capsys.readouterr().out


def test_check_names_a_hybrid_models_snapshot(cache, tmp_path):
    result = cache("check", "mem://", "--model", write_hybrid(tmp_path, "qwen3_5"), "--dtype", "bfloat16")
    assert "with 64 bytes of KV each" in result.stdout
    assert "9,216 bytes of recurrent state" in result.stdout


def test_warm_stores_no_snapshot_for_its_own_steps(cache, mock_server, tmp_path):
    (document := tmp_path / "document.txt").write_text("abcdefghij" * 20)
    flags = ["--model", write_hybrid(tmp_path / "model", "qwen3_5", max_position_embeddings=256), "--dtype", "bfloat16"]
    result = cache("warm", document, "--as", "completion", "--kv-store", mock_server.url, "--kv-chunk-size", 16, *flags)
    assert "176 of 200 tokens are stored" in result.stdout
    assert len(mock_server.chunks) == 12 + 9  # the KV, and the pieces of one snapshot


def test_warm_does_not_call_the_lmcache_variables_that_it_uses_ignored(
    cache, document, tiny_model, mock_server, monkeypatch, caplog
):
    monkeypatch.setenv("LMCACHE_REMOTE_URL", mock_server.url)
    config = '{"kv_connector": "LMCacheConnectorV1"}'
    assert cache("warm", document, "--model", tiny_model, "--kv-transfer-config", config).exit_code == 0
    assert mock_server.chunks
    assert "no effect" not in caplog.text
