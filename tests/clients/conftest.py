import os
import subprocess
from pathlib import Path

import pytest

from tests.servers import not_installed

BIN = Path(__file__).parents[2] / ".venv-clients" / "bin"
OFFLINE = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK")


@pytest.fixture
def offline(tmp_path):
    """The environment for a client, in which it uses no network but our server."""
    if not (BIN.parent / "installed").exists():
        not_installed("the clients' venv", "install-clients.sh")
    environment = os.environ | dict.fromkeys(OFFLINE, "1") | {"HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "127.0.0.1"}
    environment["OMP_NUM_THREADS"] = "1"  # torch's threads spin, and crawl when they must share cores
    environment["GUIDELLM__MAX_WORKER_PROCESSES"] = "1"  # each imports torch and transformers
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # they are installed uncompiled, as most of it is never imported
    return environment


@pytest.fixture
def tool(tmp_path, offline):
    """Runs one of the installed tools in `tmp_path`, and checks that it succeeds."""

    def run(name, *arguments):
        command = [BIN / name, *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True)
        report = "\n".join(line[:500] for line in result.stdout.splitlines())  # a quoted body may fill a megabyte
        assert result.returncode == 0, report[-8000:] + result.stderr[-4000:]
        return result.stdout

    return run
