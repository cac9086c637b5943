"""Opens the store that a command names, and turns its salts into tenants."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from typing import Annotated
from urllib.parse import urlsplit

import typer

from asyncllm.cli.report import printable
from asyncllm.connectors.catalog import Catalog, Entry
from asyncllm.connectors.registry import open_catalog
from asyncllm.connectors.secret import Secret, tenants_of
from asyncllm.connectors.store import StoreError
from asyncllm.types.errors import StartupError

Url = Annotated[str, typer.Argument(help="A store: file://, redis:// or rediss://.")]

_WHAT_TO_DO = {
    "lm": "an lm:// server can neither list nor delete what it holds. To erase all of it, restart the server, and "
    "delete its folder if it keeps one",
    "lmcache": "an LMCache server keeps no labels, so what it holds can't be listed or deleted by salt, model or age. "
    "To erase all of it, restart the server, and empty any storage that is behind it",
    "mem": "mem:// is inside its engine's process, where this command can't reach it. To erase it, send that engine "
    "POST /reset_prefix_cache, or stop it",
}


def scan(url: str, entries: Callable[[Catalog], AsyncIterator[Entry]], take: Callable[[Entry], None]) -> None:
    """Passes each of the entries to `take`, so that a large store need not fit in memory."""
    try:
        catalog = open_catalog(url)
    except ValueError as error:
        raise StartupError(str(error)) from None
    if catalog is None:
        scheme = urlsplit(url).scheme
        plug_in = f"{scheme}:// is from another package, and can't be listed or erased here. Use that store's own tools"
        raise StartupError(_WHAT_TO_DO.get(scheme, plug_in))

    async def run() -> None:
        async with aclosing(catalog):
            async for entry in entries(catalog):
                take(entry)

    try:
        asyncio.run(run())
    except StoreError as error:
        raise StartupError(printable(str(error))) from None


def tenants_for(salts: Sequence[str]) -> set[str]:
    """An error never quotes a salt."""
    try:
        secret = Secret.from_environment()
    except ValueError as error:
        raise StartupError(str(error)) from None
    if not all(salts):  # as after `--cache-salt "$MISSPELT"`
        raise StartupError("--cache-salt is empty")
    try:
        return {tenant for salt in salts for tenant in tenants_of(salt, secret)}
    except UnicodeEncodeError:
        raise StartupError("--cache-salt is not UTF-8") from None
