"""Keeps the table true between runs of `make mutate`."""

import ast
import re

import pytest

from tests.isolation import ROOT
from tests.mutate.guards import GUARDS


def defined_in(path):
    """The file's own names, and those that its classes inherit from the ops' contract."""
    text = path.read_text()
    if re.search(r"\wContract\b", text):
        text += "".join(contract.read_text() for contract in ROOT.glob("tests/*/contract*.py"))
    return set(re.findall(r"^ *(?:class |def |async def )?([Tt]est\w+)", text, re.MULTILINE))


@pytest.mark.parametrize("guard", GUARDS, ids=lambda guard: guard.name)
def test_a_row_matches_the_source_and_names_a_test(guard):
    mutant = guard.removed_from((ROOT / guard.file).read_text())
    if guard.file.endswith(".py"):
        ast.parse(mutant)
    file, *names = guard.test.partition("[")[0].split("::")
    assert names
    assert set(names) <= defined_in(ROOT / file)


def test_no_two_rows_share_a_name():
    assert len({guard.name for guard in GUARDS}) == len(GUARDS)
