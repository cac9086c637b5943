"""The rows of table.py, and how the one for a given setting is found.

A row lists its settings in this notation:

    --name  VLLM_NAME   a switch, or a variable whatever its value
    --name=             a setting with any one value
    --name=...          a flag with any number of values
    --name=a|b          only these values, in either case. This wins over a row for any value
    --name=8+           only the integers from 8
    --name.key=         one key of the flag's JSON. A key with no row of its own has the flag's
    VLLM_NAME_*         the variables that start so
"""

from collections.abc import Iterable
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import NamedTuple

from asyncllm.cli.spelling import Arity


class Verdict(Enum):
    HONOURED = auto()  # we have a flag or variable of the same name
    RENAMED = auto()  # honoured through another flag of ours
    ALREADY_SO = auto()  # honoured, since it asks for what happens anyway
    NO_EFFECT = auto()  # accepted with a warning, since ignoring it changes no answer and opens nothing up
    REFUSED = auto()


class Row(NamedTuple):
    verdict: Verdict
    note: str  # the reason. For RENAMED it is our flag, with its value after = if that differs from the one given
    settings: str


class Entry(NamedTuple):
    """One setting of a row."""

    name: str
    arity: Arity
    values: tuple[str, ...]  # empty for any value
    row: Row

    def takes(self, value: str) -> bool:
        least = [int(one[:-1]) for one in self.values if one.endswith("+")]
        return value.lower() in self.values or (value.isdecimal() and any(float(value) >= low for low in least))


class Table:
    def __init__(self, *rows: Row) -> None:
        self.rows = rows
        self.entries = [entry for row in rows for entry in entries_of(row)]

    def named(self, name: str) -> list[Entry]:
        exact = [entry for entry in self.entries if entry.name == name]
        return exact or [entry for entry in self.entries if "*" in entry.name and fnmatchcase(name, entry.name)]

    def find(self, name: str, value: str) -> Entry | None:
        entries = self.named(name)
        matches = [one for one in entries if one.takes(value)] or [one for one in entries if not one.values]
        return matches[0] if matches else None

    def has_keys(self, flag: str) -> bool:
        return any(entry.name.startswith(f"{flag}.") for entry in self.entries)

    def flags(self) -> dict[str, Arity]:
        return {one.name: one.arity for one in self.entries if one.name.startswith("--") and "." not in one.name}


def entries_of(row: Row) -> Iterable[Entry]:
    for word in row.settings.split():
        name, equals, values = word.partition("=")
        arity = Arity.MANY if values == "..." else Arity.ONE if equals else Arity.SWITCH
        yield Entry(name, arity, tuple(values.split("|")) if values.strip(".") else (), row)


def honoured(settings: str) -> Row:
    return Row(Verdict.HONOURED, "", settings)


def renamed(setting: str, to: str) -> Row:
    return Row(Verdict.RENAMED, to, setting)


def already_so(settings: str) -> Row:
    return Row(Verdict.ALREADY_SO, "", settings)


def no_effect(reason: str, settings: str) -> Row:
    return Row(Verdict.NO_EFFECT, reason, settings)


def refused(reason: str, settings: str) -> Row:
    return Row(Verdict.REFUSED, reason, settings)
