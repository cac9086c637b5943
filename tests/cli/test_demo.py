import re

import pytest
import typer

from asyncllm.cli.demo import DemoRun, report
from asyncllm.mocks import MockLmcacheServer
from tests.cli.conftest import run
from tests.redis_server import RedisServer
from tests.tiny_models import write_tiny_llama

SERVER_ONLY = ("fastapi", "starlette", "uvicorn", "msgspec", "transformers")


def is_cold_and_then_a_whole_hit(result):
    (cold, _), (loaded, length) = re.findall(r"(\d+) of (\d+) prompt tokens from the store", result.stdout)
    return cold == "0" and int(loaded) >= max(int(length) - 16, 2048)


def test_the_real_model_answers_twice_without_the_servers_libraries():
    result = run("demo", without=SERVER_ONLY)
    assert result.returncode == 0, result.stderr
    assert is_cold_and_then_a_whole_hit(result)
    assert result.stdout.count("Northern Harbour Board") >= 2
    assert "Same bits (token ids and logprobs): yes" in result.stdout


@pytest.mark.usefixtures("certain_hits")
def test_a_store_that_has_seen_the_demo_still_starts_cold(tmp_path):
    with MockLmcacheServer() as store:
        for _ in range(2):
            result = run("demo", "--model", write_tiny_llama(tmp_path), "--kv_store", store.url)
            assert (result.returncode, is_cold_and_then_a_whole_hit(result)) == (0, True), result.stderr


@pytest.mark.parametrize(
    ("exact", "change", "fails"),
    [
        (True, {}, False),
        (True, {"answer": [(7, -0.50000006)]}, True),
        (True, {"answer": [(8, -0.5)]}, True),
        (False, {"answer": [(7, -0.6)]}, False),
        (False, {"loaded_tokens": 0}, True),
    ],
)
def test_it_fails_when_the_store_did_not_do_its_job(exact, change, fails, capsys):
    cold = DemoRun(first_token_seconds=2.0, prompt_tokens=300, loaded_tokens=0, answer=[(7, -0.5)], exact=exact)
    restarted = cold._replace(**{"first_token_seconds": 0.1, "loaded_tokens": 256} | change)
    if fails:
        with pytest.raises(typer.Exit) as raised:
            report(cold, restarted)
        assert raised.value.exit_code == 1
    else:
        report(cold, restarted)
    printed = capsys.readouterr().out
    assert "20.0x" in printed
    assert ("logprobs): yes" in printed) == ("answer" not in change)


def test_a_password_is_not_shown(tmp_path):
    with RedisServer("--requirepass", "hunter2") as server:
        url = f"redis://:hunter23@127.0.0.1:{server.port}"
        result = run("demo", "--model", write_tiny_llama(tmp_path), "--kv-store", url)
    assert f"keeps its KV in {server.url}" in result.stdout
    assert "hunter" not in result.stdout + result.stderr


def test_a_store_that_ends_with_its_engine_is_refused_before_the_model_loads(tmp_path):
    result = run("demo", "--model", tmp_path, "--kv-store", "mem://?max_size=1GB")
    assert (result.returncode, result.stdout) == (1, "")
    assert "mem:// ends with its engine" in result.stderr
