"""`asyncllm cache ls` and `asyncllm cache rm`."""

import asyncio
import json
import os
import pty
import re
import subprocess
import time
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from asyncllm.cli.main import app
from asyncllm.connectors.objects import Label
from asyncllm.connectors.secret import VARIABLE, Secret, tenant_of
from tests.cli.conftest import command, run
from tests.connectors.labelled import client, labels, owned, put_all
from tests.connectors.support import key
from tests.redis_server import RedisServer
from tests.servers import CLOSED_ADDRESS

SALT = "alice's salt"
HERS, HIS = Label("llama", tenant_of(SALT, None)), Label("llama", tenant_of("bob", None))
HER_OLD, UNSALTED = HERS._replace(model="qwen"), Label("llama", "")


def cache(*words):
    result = CliRunner().invoke(app, ["cache", *map(str, words)], catch_exceptions=False)
    assert SALT not in result.output
    return result


def write(url, *keys, hours_ago=0):
    async def put():
        async with client(url) as store:
            await put_all(store, keys)

    with patch("time.time", return_value=time.time() - 3600 * hours_ago):
        asyncio.run(put())


def left(url):
    return set(asyncio.run(labels(url)))


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    write(url := tmp_path.as_uri(), owned(0, HERS, 2048, 16), owned(1, HERS, 1024, 8), owned(2, HIS), key(3))
    write(url, owned(4, UNSALTED, 500))
    write(url, owned(5, HER_OLD), hours_ago=50)
    return url


def test_ls_adds_up_each_model_and_tenant(url, tmp_path):
    rows = [re.split(r"  +", line) for line in cache("ls", url).stdout.splitlines()]
    assert [row[:5] for row in rows[:-1]] == [
        ["MODEL", "TENANT", "OBJECTS", "SIZE", "TOKENS"],
        ["llama", HERS.tenant, "2", "3 KiB", "24"],
        ["llama", HIS.tenant, "1", "1000 B", "4"],
        ["llama", "(no salt)", "1", "500 B", "4"],
        ["qwen", HERS.tenant, "1", "1000 B", "4"],
        ["(unlabelled)", "?", "1", "1000 B", "?"],
    ]
    assert (rows[4][5:], rows[-1][:5]) == (["2d", "2d"], ["(total)", "6", "6.4 KiB", "36", "2d"])
    assert not any(SALT.encode() in path.read_bytes() for path in tmp_path.iterdir())


def test_ls_finds_a_salt_s_rows_as_json(url):
    listed = json.loads(cache("ls", url, "--json", "--cache-salt", SALT).stdout)
    rows = [(row["model"], row["tenant"], row["objects"], row["bytes"], row["tokens"]) for row in listed["rows"]]
    assert rows == [(*HERS, 2, 3072, 24), (*HER_OLD, 1, 1000, 4)]
    assert listed["total"]["oldest_seconds"] // 3600 == 50


def test_a_hostile_name_stays_one_harmless_cell(tmp_path):
    name = "\x1b[2J\n[red]\u202e\ud800"
    write(tmp_path.as_uri(), owned(0, Label(name, "")))
    _, row = cache("ls", tmp_path.as_uri()).stdout.splitlines()
    assert row.startswith(repr(name))
    assert json.loads(cache("ls", tmp_path.as_uri(), "--json").stdout)["rows"][0]["model"] == name


@pytest.mark.parametrize(
    ("flags", "gone"),
    [
        (["--cache-salt", SALT], {HERS, HER_OLD}),
        (["--cache-salt", SALT, "--cache-salt", "bob", "--model", "llama"], {HERS, HIS}),
        (["--model", "llama"], {HERS, HIS, UNSALTED}),
        (["--older-than", "2d"], {HER_OLD}),
        (["--older-than", "51h"], set()),
        (["--older-than", "30m", "--model", "llama"], set()),
        (["--all"], {HERS, HIS, UNSALTED, HER_OLD, None}),
    ],
)
def test_rm_deletes_what_meets_every_condition(url, flags, gone):
    before = left(url)
    result = cache("rm", url, *flags, "--yes")
    assert (result.exit_code, before - left(url)) == (0, gone)
    assert "POST /reset_prefix_cache" in result.stderr
    assert ("Left out: 1 object (1000 B) with no label" in result.stderr) == (flags != ["--all"])


def test_rm_needs_the_secret_for_what_was_written_with_it(url, monkeypatch):
    write(url, owned(9, keyed := Label("llama", tenant_of(SALT, Secret("hunter2")))))
    assert f"{VARIABLE} is not set" in cache("rm", url, "--cache-salt", SALT, "--yes").stderr
    assert keyed in left(url)
    write(url, owned(0, HERS))
    monkeypatch.setenv(VARIABLE, "wrong")
    assert f"check that {VARIABLE}" in cache("ls", url, "--cache-salt", "carol").stderr
    monkeypatch.setenv(VARIABLE, "hunter2")
    assert "Deleted 2 objects" in cache("rm", url, "--cache-salt", SALT, "--yes").stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--all"], "no terminal"),
        (["--yes"], "say what to delete"),
        (["--yes", "--all", "--model", "llama"], "can't be combined"),
        (["--yes", "--cache-salt", ""], "is empty"),
        (["--yes", "--cache-salt", SALT + "\udcff"], "not UTF-8"),
        *((["--yes", f"--older-than={age}"], "a number and a unit") for age in ["", "7", "-1d", "1M", "infd"]),
    ],
)
def test_rm_refuses(url, flags, cause):
    before = left(url)
    result = cache("rm", url, *flags)
    assert (result.exit_code, left(url)) == (1, before)
    assert cause in result.stderr


@pytest.mark.parametrize(("answer", "status", "kept"), [(b"\n", 1, True), (b"y\n", 0, False)])
def test_rm_shows_what_it_would_delete_and_asks(url, answer, status, kept):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    words = command("cache", "rm", url, "--model", "qwen", without=["torch"])
    result = subprocess.run(words, stdin=terminal, capture_output=True, text=True, timeout=60)
    os.close(keyboard)
    os.close(terminal)
    assert re.search(r"\nqwen .*\nDelete 1 object \(1000 B\) from file://", result.stdout)
    assert (result.returncode, HER_OLD in left(url)) == (status, kept)


@pytest.mark.parametrize("words", [["ls"], ["rm", "--all", "--yes"]])
def test_a_store_that_cannot_be_listed_says_what_to_do(words, tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1")
    (info / "entry_points.txt").write_text("[asyncllm.stores]\nmine = builtins:str")
    monkeypatch.syspath_prepend(tmp_path)
    for url, advice in [
        (f"lm://{CLOSED_ADDRESS}", "restart the server"),
        (f"lmcache://{CLOSED_ADDRESS}", "restart the server"),
        ("mem://", "POST /reset_prefix_cache"),
        ("mine://", "own tools"),
        ("/a/folder", "bad kv_store URL"),
        ((tmp_path / "missing").as_uri(), "no such folder"),
        ((info / "METADATA").as_uri(), "it is a file"),
    ]:
        result = cache(*words, url)
        assert (result.exit_code, result.stdout) == (1, "")
        assert advice in result.stderr
    assert not (tmp_path / "missing").exists()


def test_redis_needs_no_torch_and_shows_no_password():
    with RedisServer("--requirepass", "hunter2") as server:
        write(url := f"redis://:hunter2@127.0.0.1:{server.port}", owned(0, HERS), owned(1, HIS))
        removed = run("cache", "rm", url, "--cache-salt", SALT, "--yes", without=["torch"])
        refused = cache("ls", url.replace("hunter2", "hunter3"))
        assert (removed.returncode, refused.exit_code, left(url)) == (0, 1, {HIS})
    assert "hunter" not in removed.stdout + removed.stderr + refused.output


@pytest.mark.parametrize(
    ("refused", "is_known"), [([], True), (["-client"], True), (["-client", "-memory"], False), (["-object"], False)]
)
def test_older_than_deletes_what_it_showed_or_says_that_the_age_is_unknown(refused, is_known):
    with RedisServer() as server:
        write(server.url, key(1))
        (name,) = server.ask("KEYS", "*")
        server.ask("RESTORE", name, 0, server.ask("DUMP", name), "REPLACE", "IDLETIME", 1000)
        server.ask("ACL", "SETUSER", "eraser", "on", ">word", "~*", "+@all", *refused)
        output = cache("rm", f"redis://eraser:word@127.0.0.1:{server.port}", "--older-than", "10m", "--yes").output
        assert ("(unlabelled)" in output, "Deleted 1 " in output, server.ask("DBSIZE") == 0) == (is_known,) * 3
        assert ("age can't be known" in output) != is_known
