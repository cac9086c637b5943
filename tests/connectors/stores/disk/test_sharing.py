"""A folder that two accounts use."""

import json
import os
import re
import stat
import subprocess
import sys

import pytest

from asyncllm.connectors.store import StoreError
from tests.connectors.labelled import ALICE, client, owned, put_all

FIRST, SECOND, GROUP = 60001, 60002, 60010
# It runs from within the folder's parent, since the accounts may not enter the folders above that.
ACCOUNTS = f"""
import asyncio, json, os, sys
from contextlib import aclosing
from pathlib import Path
from asyncllm.connectors.store import StoreError
from asyncllm.connectors.stores.disk.store import DiskStore
from tests.connectors.labelled import ALICE, owned, put_all
from tests.connectors.support import SPEC, fetch

async def act(verb, *numbers):
    keys = [owned(number, ALICE) for number in numbers]
    async with aclosing(DiskStore(Path("kv"), 3000, SPEC, ttl=1000)) as store:
        calls = dict(connect=store.connect, put=lambda: put_all(store, keys), touch=lambda: store.touch(keys))
        try:
            return await fetch(store, *keys) is not None if verb == "get" else await calls[verb]()
        except StoreError as error:
            return f"error: {{error}}"

os.chdir(sys.argv[1])
for account, *action in json.loads(sys.argv[2]):
    if not os.fork():
        os.setgroups([{GROUP}]), os.setgid(account), os.setuid(account)
        print(json.dumps(asyncio.run(act(*action))), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.fixture
def act(tmp_path, pytestconfig):
    """Runs each (account, verb, numbers...) in a process of that account, on a folder of the first with this mode."""
    if os.geteuid():
        pytest.skip("only root can act as two other accounts")

    def act(mode, *actions):
        tmp_path.chmod(0o755)
        (folder := tmp_path / "kv").mkdir(exist_ok=True)
        os.chown(folder, FIRST, GROUP)
        folder.chmod(mode)
        command = [sys.executable, "-c", ACCOUNTS, tmp_path, json.dumps(actions)]
        return list(map(json.loads, subprocess.check_output(command, cwd=pytestconfig.rootpath).splitlines()))

    return act


@pytest.mark.parametrize("mode", [0o770, 0o2770, 0o777], ids=oct)
def test_both_accounts_hit_write_refresh_and_evict(act, mode):
    first = [(FIRST, "put", 0, 1, 2), (SECOND, "connect"), (SECOND, "get", 1), (SECOND, "touch", 0)]
    _, words, *results = act(mode, *first, (SECOND, "put", 3), (FIRST, "touch", 0, 1, 2, 3), (FIRST, "put", 4, 5, 6))
    assert "shared with" in words
    assert results == [True, [True], None, [True, True, False, True], None]


@pytest.mark.parametrize(
    ("mode", "words"),
    [
        (0o700, "error: .*can't read it, as it belongs to user 60001 and group 60010 with mode 700; to share it"),
        (0o755, "error: .*can't read asyncllm.usage, which belongs to user 60001"),
        (0o1777, "error: .*sticky bit"),
        (0o2750, "a folder, .*read-only"),
    ],
)
def test_the_second_account_is_told_what_it_cannot_do(act, mode, words):
    _, said, hit = act(mode, (FIRST, "put", 0), (SECOND, "connect"), (SECOND, "get", 0))
    assert re.match(words, said)
    assert hit is (mode == 0o2750)


def test_a_folder_may_be_shared_after_it_was_filled(act):
    act(0o700, (FIRST, "put", 0))
    results = act(0o2770, (FIRST, "put", 1), (SECOND, "touch", 0, 1), (SECOND, "put", 0), (FIRST, "get", 0))
    assert results == [None, [False, True], None, True]


async def test_files_are_private_unless_the_folder_was_opened_on_purpose(tmp_path):
    modes = {0o755: 0o600, 0o750: 0o600, 0o1777: 0o600, 0o775: 0o660, 0o2755: 0o640, 0o777: 0o666}
    for mode, expected in modes.items():
        (folder := tmp_path / oct(mode)).mkdir()
        folder.chmod(mode)
        async with client(f"{folder.as_uri()}?ttl=9") as store:
            await put_all(store, [owned(1, ALICE)] * 2)
        assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {expected}, oct(mode)


async def test_a_file_is_no_folder(tmp_path):
    (file := tmp_path / "file").touch()
    for path, cause in [(file, "it is a file"), (file / "kv", "Not a directory")]:
        async with client(path.as_uri()) as store:
            with pytest.raises(StoreError, match=cause):
                await store.connect()
