"""The two commands, and their flags."""

import json
import re
import sys
import time
from collections.abc import Iterable
from typing import Annotated

import typer

from asyncllm.cli.catalog.source import Url, scan, tenants_for
from asyncllm.cli.catalog.survey import Survey
from asyncllm.cli.catalog.usage import UNIT_SECONDS, Tally
from asyncllm.cli.report import one_line_errors, printable
from asyncllm.connectors.catalog import Entry, Selection
from asyncllm.connectors.registry import display_name
from asyncllm.types.errors import StartupError

Salts = Annotated[list[str] | None, typer.Option("--cache-salt", help="Only this salt's, under any model or adapter.")]
Models = Annotated[list[str] | None, typer.Option("--model", help="Only this model's, by the name that ls shows.")]
Age = Annotated[str | None, typer.Option(metavar="AGE", help="Only what was written longer ago than 30m, 12h, 7d...")]

_AGE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)([smhd])", re.ASCII)
_WRITE_BACK = (
    "A running engine writes back what it still has in its own cache. To erase that too, send it "
    "POST /reset_prefix_cache."
)


def ls(
    url: Url,
    salts: Salts = None,
    models: Models = None,
    older_than: Age = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Show what a store holds, by model and tenant."""
    with one_line_errors():
        survey = Survey(selection := _selection(salts, models, older_than))

        def take(entry: Entry) -> None:
            if not entry.is_partial:
                survey.add(entry._replace(may_have_lost_label=False))

        scan(url, lambda catalog: catalog.entries(), take)
    if as_json:
        print(json.dumps({"store": display_name(url)} | survey.matched.as_json(), indent=2))
    elif survey.matched.total.objects:
        print(survey.matched.as_table())
    else:
        print(f"Nothing in {_name(url)} matches." if selection != Selection() else f"{_name(url)} holds no KV of ours.")
    _note(survey.warnings())


def rm(
    url: Url,
    salts: Salts = None,
    models: Models = None,
    older_than: Age = None,
    everything: Annotated[bool, typer.Option("--all", help="Every object, with or without a label.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask first.")] = False,
) -> None:
    """Delete objects from a store: those that meet all of the conditions."""
    with one_line_errors():
        selection = _selection(salts, models, older_than)
        if everything and selection != Selection():
            raise StartupError("--all can't be combined with --cache-salt, --model or --older-than")
        if not everything and selection == Selection():
            raise StartupError("say what to delete, with --cache-salt, --model or --older-than, or with --all")
        survey = Survey(selection)
        scan(url, lambda catalog: catalog.entries(), survey.add)
        found = survey.matched.total
        print(survey.matched.as_table() if found.objects else f"Nothing in {_name(url)} matches.", flush=True)
        if (included := survey.matched_without_label).objects:
            _note([f"Included: {included} with no label, since this server may have evicted their labels."])
        _note(survey.warnings())
        if not yes and not sys.stdin.isatty():
            raise StartupError("nothing was deleted, as there is no terminal to ask on; add --yes")
        if yes or (found.objects and typer.confirm(f"Delete {found} from {_name(url)}?", abort=True)):
            _delete(url, selection)
        _note([_WRITE_BACK])


def _delete(url: str, selection: Selection) -> None:
    """It scans again, so that what was written while we asked goes too."""
    deleted = Tally()
    try:
        scan(url, lambda catalog: catalog.delete(selection.matches), deleted.add)
    except StartupError as error:
        raise StartupError(f"{error}; not all was deleted, so run this again") from None
    print(f"Deleted {deleted}.", flush=True)


def _selection(salts: list[str] | None, models: list[str] | None, older_than: str | None) -> Selection:
    written_before = None
    if older_than is not None:
        if not (match := _AGE.fullmatch(older_than)):
            raise StartupError("--older-than takes a number and a unit (s, m, h or d), such as 30m, 12h or 7d")
        written_before = time.time() - float(match[1]) * UNIT_SECONDS[match[2]]
    return Selection(tenants_for(salts) if salts else None, models or None, written_before)


def _name(url: str) -> str:
    return printable(display_name(url))


def _note(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, file=sys.stderr)
