import json
import os
import subprocess
import sys


def test_a_tier_is_cleared_only_if_every_replica_says_so(environment):
    line = [sys.executable, "-m", "tests.replicas.reset_script"]
    done = subprocess.run(line, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    unconfirmed = [False, [], ["local", "store"]]
    assert json.loads(done.stdout.splitlines()[-1]) == {
        "clear": [True, ["local", "store"], []],
        "keep": [False, ["local"], ["store"]],
        "refuse": "cache_salt",
        "hang": unconfirmed,
        "drain": unconfirmed,
    }
