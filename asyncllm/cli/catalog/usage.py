"""Objects added up by model and tenant, and shown as a table or as JSON."""

import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from asyncllm.connectors.catalog import Entry
from asyncllm.connectors.objects import Label
from asyncllm.connectors.sizes import format_size

UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_HEADER = ("MODEL", "TENANT", "OBJECTS", "SIZE", "TOKENS", "OLDEST", "NEWEST")
_TEXT_COLUMNS = 2


@dataclass
class Tally:
    objects: int = 0
    size: int = 0
    tokens: int | None = None  # of the objects that have a label
    first_write: float | None = None
    last_write: float | None = None

    def add(self, entry: Entry, new_tokens: int = 0) -> None:
        self.objects += 1
        self.size += entry.size
        if entry.label:
            self.tokens = (self.tokens or 0) + new_tokens
        if (written := entry.written) is not None:
            self.first_write = written if self.first_write is None else min(self.first_write, written)
            self.last_write = written if self.last_write is None else max(self.last_write, written)

    def __str__(self) -> str:
        return f"{self.objects:,} object{'' if self.objects == 1 else 's'} ({format_size(self.size)})"

    def as_json(self) -> dict[str, Any]:
        ages = {"oldest_seconds": _age(self.first_write), "newest_seconds": _age(self.last_write)}
        return {"objects": self.objects, "bytes": self.size, "tokens": self.tokens} | ages

    def cells(self) -> list[str]:
        tokens = "?" if self.tokens is None else f"{self.tokens:,}"
        ages = [_format_age(_age(written)) for written in (self.first_write, self.last_write)]
        return [f"{self.objects:,}", format_size(self.size), tokens, *ages]


class Usage:
    def __init__(self) -> None:
        self.total = Tally()
        self._rows: defaultdict[Label | None, Tally] = defaultdict(Tally)
        self._seen_blocks: defaultdict[Label | None, set[int]] = defaultdict(set)

    def add(self, entry: Entry) -> None:
        new_tokens = self._count_new_tokens(entry)
        self.total.add(entry, new_tokens)
        self._rows[entry.label].add(entry, new_tokens)

    def as_json(self) -> dict[str, Any]:
        rows = [
            {"model": label and label.model, "tenant": label and label.tenant} | tally.as_json()
            for label, tally in self._sorted_rows()
        ]
        return {"rows": rows, "total": self.total.as_json()}

    def as_table(self) -> str:
        """One line to a row however narrow the terminal is, so that no name is cut and `grep` works."""
        rows = [[*_names(label), *tally.cells()] for label, tally in self._sorted_rows()]
        lines = [_HEADER, *rows, *([["(total)", "", *self.total.cells()]] if len(rows) > 1 else [])]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligns = [str.ljust if index < _TEXT_COLUMNS else str.rjust for index in range(len(widths))]
        return "\n".join(
            "  ".join(align(cell, width) for align, cell, width in zip(aligns, line, widths, strict=True))
            for line in lines
        )

    def _count_new_tokens(self, entry: Entry) -> int:
        """A block is often in a tail, and again in the chunk that the sequence went on to fill."""
        if not (record := entry.record) or not record.kind.has_own_tokens:
            return 0
        if not (marks := set(record.block_marks)):
            return record.tokens
        seen = self._seen_blocks[entry.label]
        new = marks - seen
        seen |= new
        return record.tokens * len(new) // len(marks)

    def _sorted_rows(self) -> list[tuple[Label | None, Tally]]:
        """By model, with its largest tenant first. Unlabelled objects come last."""
        return sorted(self._rows.items(), key=lambda row: (row[0] is None, row[0] and row[0].model, -row[1].size))


def _names(label: Label | None) -> tuple[str, str]:
    if label is None:
        return "(unlabelled)", "?"
    # A name comes from the store. It is quoted and escaped if it could steer the terminal, or pass for our own words.
    is_plain = label.model.isprintable() and not label.model.startswith("(")
    model, encoding = label.model if is_plain else repr(label.model), sys.stdout.encoding
    return model.encode(encoding, "backslashreplace").decode(encoding), label.tenant or "(no salt)"


def _age(written: float | None) -> int | None:
    return None if written is None else max(int(time.time() - written), 0)


def _format_age(seconds: int | None) -> str:
    if seconds is None:
        return "?"
    return next((f"{seconds // length}{unit}" for unit, length in UNIT_SECONDS.items() if seconds >= length), "0s")
