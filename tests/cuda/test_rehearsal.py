"""`make test-gpu` can start on a bare GPU machine, and its rehearsal works."""

import os
import subprocess
import sys

from tests.isolation import ROOT

# No test of a GPU may need these.
ABSENT = ["cbor2", "cryptography", "fastapi", "httptools", "openai", "pytest_asyncio", "ray", "redis", "starlette"]


def test_every_part_is_collected_without_the_servers_packages_and_one_test_is_rehearsed(tmp_path):
    (tmp_path / "absent.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "pytest", "tests/gpu", "--rehearse", "-k", "each_of_many_rows"]
    command += ["-p", "no:asyncio", "-p", "absent"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "test_grammars.py::test_each_of_many_rows_gets_its_own_mask" in result.stdout
