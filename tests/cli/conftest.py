import logging
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from asyncllm.cli.main import app


@pytest.fixture
def restored_log_level(caplog):
    """A command that runs in this process sets our logger's level. `caplog` puts it back after the test."""
    caplog.set_level(logging.NOTSET, "asyncllm")


@pytest.fixture
def invoke(restored_log_level):
    """Runs `serve` up to where it would start. Gives the result and then, if the flags were sound, the plan."""

    def invoke(line, name="serve"):
        plans = []
        result = CliRunner().invoke(app, [name, *line.split()], obj=plans.append, catch_exceptions=False)
        return result, *plans

    return invoke


def command(*arguments, without=()):
    """`python -m asyncllm`, where the modules `without` can't be imported."""
    hide = f"import runpy, sys; sys.modules |= dict.fromkeys({without!r})"
    start = ["-c", f"{hide}; runpy.run_module('asyncllm', run_name='__main__')"] if without else ["-m", "asyncllm"]
    return [sys.executable, *start, *map(str, arguments)]


def run(*arguments, without=()):
    return subprocess.run(command(*arguments, without=without), capture_output=True, text=True, timeout=240)
