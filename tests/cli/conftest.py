import logging
import subprocess
import sys

import pytest


@pytest.fixture
def restored_log_level(caplog):
    """A command that runs in this process sets our logger's level. `caplog` puts it back after the test."""
    caplog.set_level(logging.NOTSET, "asyncllm")


def command(*arguments, without=()):
    """`python -m asyncllm`, where the modules `without` can't be imported."""
    hide = f"import runpy, sys; sys.modules |= dict.fromkeys({without!r})"
    start = ["-c", f"{hide}; runpy.run_module('asyncllm', run_name='__main__')"] if without else ["-m", "asyncllm"]
    return [sys.executable, *start, *map(str, arguments)]


def run(*arguments, without=()):
    return subprocess.run(command(*arguments, without=without), capture_output=True, text=True, timeout=240)
