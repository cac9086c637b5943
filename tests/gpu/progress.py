"""A pytest plugin that prints each test with its time as it ends, so that even a run that is cut off has a result."""

import time
from collections import Counter

import pytest


class Progress:
    def __init__(self, terminal):
        self._terminal, self._began = terminal, time.monotonic()
        self._seconds, self._outcomes = Counter(), {}

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self):
        """Leaves out pytest's own dots."""
        category, _, word = yield
        return category, "", word

    def pytest_runtest_logreport(self, report):
        name = report.nodeid
        self._seconds[name] += report.duration
        if not report.passed:
            self._outcomes.setdefault(name, (report.outcome.upper(), _cause(report)))
        if report.when not in ("setup", "call"):  # its teardown, or the death of its process
            outcome, cause = self._outcomes.pop(name, ("ok", ""))
            times = f"{time.monotonic() - self._began:4.0f} s  {outcome:7} {self._seconds.pop(name):5.1f} s"
            self._terminal.write_line(f"{times}  {name.removeprefix('tests/gpu/')}  {cause}".rstrip())
            self._terminal.flush()


def _cause(report):
    if report.skipped:
        return report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    return (crash.message if crash else str(report.longrepr)).partition("\n")[0][:200]
