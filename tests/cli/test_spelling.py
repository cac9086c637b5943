"""vLLM's spellings of flags, and `--help`."""

import json
import re

import pytest
import typer
from typer.testing import CliRunner

from asyncllm.cli.main import app
from asyncllm.cli.sizes import read_size
from asyncllm.config.version import installed_version
from tests.promises.surface import commands


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model mine", "mine"),
        ("--seed 1 --model=mine --served-model-name a b", "mine --seed 1 --served-model-name a --served-model-name b"),
        ("--enable-offline-docs mine", "mine"),
        ("--swap-space 4 --api-key=a --api-key b mine", "mine --api-key a b"),
        ("mine -q int8 --seed -3 --seed -5", "mine --quantization int8 --seed=-5"),
        (
            "mine --max-model-len 4k --kv-cache-memory-bytes 1G",
            f"mine --max-model-len 4000 --kv-cache-memory-bytes {2**30}",
        ),
        ("mine --max-model-len auto", "mine --max-model-len -1"),
        (
            "mine --max-num-batched-token=2K --kv-cache-memory 8",
            "mine --max-num-batched-tokens 2048 --kv-cache-memory-bytes 8",
        ),
        ("mine --enable-chunked-prefill=False", "mine --no-enable-chunked-prefill"),
        (
            "mine --enable-chunked-prefill false --enforce_eager True",
            "mine --no-enable-chunked-prefill --enforce-eager",
        ),
        ("mine --enable-prefix-caching --disable-prefix-caching", "mine --no-enable-prefix-caching"),
        ("mine --no-disable-log-requests", "mine --enable-log-requests"),
    ],
)
def test_two_spellings_give_one_plan(invoke, theirs, ours):
    assert invoke(theirs)[1] == invoke(ours)[1] != invoke("other")[1]


def test_sizes():
    assert [read_size(text) for text in ("1k", "1K", "25.6k", "2m", "1T", "-1")] == [1000, 1024, 25600, 2e6, 2**40, -1]
    for text in ("1kb", "k", "1.5", "-1k", ""):
        with pytest.raises(ValueError, match="invalid literal"):
            read_size(text)


def test_json_may_be_given_key_by_key(invoke):
    flag = "--default_chat_template_kwargs"
    line = f'mine {flag} {{"a_a":"4k","n":4k}} {flag}.b.c_c=1.5 {flag}.b.d a=b {flag}.e+ x,y {flag}.e+=z {flag}.f 1K'
    given = json.loads(invoke(line)[1].server.default_chat_template_kwargs)
    assert given == {"a_a": "4k", "n": 4000, "b": {"c_c": 1.5, "d": "a=b"}, "e": ["x", "y", "z"], "f": 1024}


def test_a_file_takes_the_same_spellings(invoke, tmp_path):
    (tmp_path / "flags.yaml").write_text("""
        model: mine
        max_model_len: auto
        kv-cache-memory-bytes: 1G
        tp: 1
        hf-token: true
        disable-log-requests: false
        compilation-config: {mode: 3}
        cudagraph-capture-sizes: [1, 2]
        override-generation-config: {temperature: 0}
        default-chat-template-kwargs.enable_thinking: false
    """)
    line = "mine --max-model-len -1 --kv-cache-memory-bytes 1G --enable-log-requests --api-key a b"
    line += " --override-generation-config.temperature 0 --default-chat-template-kwargs.enable_thinking false"
    assert invoke(f"--config {tmp_path}/flags.yaml --api-key a --api-key b")[1] == invoke(line)[1]


def test_the_model_after_a_list_flag_wins_over_the_files_and_is_no_key(invoke, tmp_path):
    (tmp_path / "flags.yaml").write_text("model: other")
    plan = invoke(f"--config {tmp_path}/flags.yaml --api-key a mine")[1]
    assert (plan.engine.model, plan.api_keys) == ("mine", ["a"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--api-kye", "secret"], "--api-kye is not a flag. Did you mean --api-key?"),
        (["--hf-tokens=secret"], "Did you mean --hf-token?"),
        (["--max-num", "1"], "--max-num is not a flag"),
        (["--api-key secret"], "--api-key and its value are one argument"),
        (["--api-key", "a", "-xyzsecret"], "-xyz... is not a flag"),
        (["--api-key", "-O3"], "--api-key needs a value"),
        (["--swap-space", "--middleware", "secret"], "--middleware is refused"),
        (["--hf-token", "a", "secret"], "a value has no flag before it"),
        (["--model", "other"], "more than one model"),
        (["--enforce-eager=secret"], "--enforce-eager must be true or false"),
        (["--api-key.secret", "a"], "--api-key takes no JSON"),
        (["--no-enable-lora.a"], "--enable-lora takes no JSON"),
        (["--max-model-len", "4kb"], "'4kb' is not an integer"),
        (
            ["--kv-transfer-config.a", "secret", "--kv-transfer-config.a.b", "1"],
            "--kv-transfer-config.a.b does not fit",
        ),
        (["--default-chat-template-kwargs.tools", "1"], "variables of the template only"),
    ],
)
def test_a_mistake_is_named_without_its_value(restored_log_level, words, cause):
    result = CliRunner().invoke(app, ["serve", "mine", *words], obj=lambda _: None, catch_exceptions=False)
    assert result.exit_code
    assert cause in result.output
    assert "secret" not in result.output


@pytest.mark.parametrize(("path", "command"), list(commands()), ids=[path for path, _ in commands()])
def test_help_cuts_no_name_at_80_columns(monkeypatch, path, command):
    monkeypatch.setenv("COLUMNS", "80")
    output = CliRunner().invoke(app, [*path.split()[1:], "--help"], catch_exceptions=False).output
    options = [one for one in command.params if isinstance(one, typer.core.TyperOption) and not one.hidden]
    assert {name for one in options for name in (*one.opts, *one.secondary_opts)} <= {*re.findall(r"[\w-]+", output)}
    assert max(map(len, output.splitlines())) <= 80


def test_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"{installed_version()}\n"
