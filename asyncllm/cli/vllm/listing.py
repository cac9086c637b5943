"""`asyncllm vllm-flags` prints the table."""

import shutil
import textwrap
from fnmatch import fnmatchcase
from typing import Annotated

import typer

from asyncllm.cli.report import exit_with_errors
from asyncllm.cli.spelling import Arity
from asyncllm.cli.vllm.rows import Entry, Verdict, entries_of
from asyncllm.cli.vllm.table import TABLE

_HEADINGS = {
    Verdict.HONOURED: "Honoured",
    Verdict.RENAMED: "Honoured as {}",
    Verdict.ALREADY_SO: "Honoured, since it is always so here",
    Verdict.NO_EFFECT: "No effect: {}",
    Verdict.REFUSED: "Refused: {}",
}


def vllm_flags(
    part: Annotated[str, typer.Argument(help="Only names with this in them, such as kv-cache or VLLM_USE_V1.")] = "",
) -> None:
    """Show what `serve` does with each of vLLM's flags and variables."""
    width, sections = shutil.get_terminal_size().columns, []
    for row in TABLE.rows:
        if shown := [_shown(entry) for entry in entries_of(row) if _has(entry, part)]:
            heading = textwrap.fill(_HEADINGS[row.verdict].format(row.note), width, break_on_hyphens=False)
            sections.append("\n  ".join([heading, *shown]))
    if not sections:
        exit_with_errors([f"none of vLLM's flags and variables has {part!r} in its name"])
    print(*sections, sep="\n\n")


def _has(entry: Entry, part: str) -> bool:
    if "*" in entry.name and fnmatchcase(part, entry.name):
        return entry in TABLE.named(part)
    return part.lower().replace("_", "-") in entry.name.lower().replace("_", "-")


def _shown(entry: Entry) -> str:
    if entry.values:
        return f"{entry.name} {' | '.join(entry.values)}"
    has_exceptions = any(other.values for other in TABLE.named(entry.name))
    return f"{entry.name} (other values)" if has_exceptions and entry.arity is not Arity.SWITCH else entry.name
