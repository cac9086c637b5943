"""A pytest plugin that writes down how each test ended, and whose asyncllm it ran."""

import json
import sys
from pathlib import Path

import pytest

REPORT = "witness.json"
_results = []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    # A mutant that can't even run proves nothing about its guard.
    broken = call.excinfo is not None and call.excinfo.errisinstance((ImportError, NameError, SyntaxError))
    if call.when == "call" or not report.passed:
        outcome = "broken" if broken or (report.failed and call.when == "setup") else report.outcome
        cause = call.excinfo.exconly().splitlines()[0] if call.excinfo else ""
        _results.append({"test": item.nodeid, "when": call.when, "outcome": outcome, "cause": cause})
    return report


def pytest_sessionfinish(session):
    files = [module.__file__ for name, module in sys.modules.items() if name.partition(".")[0] in ("asyncllm", "tests")]
    files += [line.split(maxsplit=5)[5] for line in _mapped_files() if "libasyncllm" in line]
    loaded = sorted({str(Path(file).resolve()) for file in files})
    (session.config.rootpath / REPORT).write_text(json.dumps({"results": _results, "loaded": loaded}))


def _mapped_files():
    return Path("/proc/self/maps").read_text().splitlines()
