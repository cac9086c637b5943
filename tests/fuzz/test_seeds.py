"""Keeps the fuzzers working between runs of `make fuzz`."""

import subprocess
import sys

import pytest

from tests.fuzz.target import TARGETS
from tests.isolation import ROOT

CHECK_SEEDS = """
import pkgutil, sys
target = pkgutil.resolve_name(sys.argv[1])
assert [target.check(seed) for seed in target.seeds()]
"""


@pytest.mark.parametrize("name", TARGETS)
def test_a_fuzzer_passes_its_own_seeds(name):
    """Each runs in a process of its own, as a target keeps its event loop and threads until the process ends."""
    command = [sys.executable, "-c", CHECK_SEEDS, f"tests.fuzz.{TARGETS[name]}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
