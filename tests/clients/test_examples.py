"""The programs in examples/ that need no server, run as their docstrings say."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
BLOCK = 16

pytestmark = pytest.mark.usefixtures("real_model")


def run(name, *arguments):
    """What it prints, and for each request how many prompt tokens were computed."""
    printed = subprocess.check_output([sys.executable, EXAMPLES / name, *arguments], text=True)
    return printed, [int(total) - int(cached) for cached, total in re.findall(r"(\d+) of (\d+) tokens were", printed)]


def test_a_document_is_computed_once_over_two_runs(tmp_path):
    (tmp_path / "notes.txt").write_text("The lighthouse is red. " * 150)
    arguments = [tmp_path / "notes.txt", "What is red?", "What color is it?", "--kv-store", (tmp_path / "kv").as_uri()]
    (printed, first), (_, second) = (run("ask_a_document.py", *arguments) for _ in range(2))
    assert "lighthouse" in printed
    assert first[0] > 600 > 2 * BLOCK >= first[1]
    assert max(second) <= BLOCK


def test_the_second_engine_loads_what_the_first_computed():
    printed, (first, second) = run("two_engines.py")
    assert first > 600 > BLOCK >= second
    assert len(set(re.findall(r": ('.+') in", printed))) == 1
