"""Lists the commands. Each imports torch and the server only when it runs, so that `--help` is instant."""

from typing import Annotated

import typer

from asyncllm.cli.bench.command import bench
from asyncllm.cli.c_flags import c_flags
from asyncllm.cli.catalog.commands import ls, rm
from asyncllm.cli.chat import chat
from asyncllm.cli.check import check
from asyncllm.cli.command import Command
from asyncllm.cli.demo import demo
from asyncllm.cli.doctor import doctor
from asyncllm.cli.run_batch import run_batch
from asyncllm.cli.serve import serve
from asyncllm.cli.serve_command import ServeCommand
from asyncllm.cli.vllm.listing import vllm_flags
from asyncllm.cli.warm import warm
from asyncllm.config.version import installed_version

app = typer.Typer(
    help="An LLM inference engine that never computes the same prompt twice.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(installed_version())
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", "-v", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


app.command(cls=ServeCommand)(serve)
app.command(cls=Command)(chat)
app.command(cls=Command)(run_batch)
app.command(cls=Command)(bench)
app.command(cls=Command)(demo)
app.command(cls=Command)(doctor)
app.command(cls=Command)(vllm_flags)
app.command(cls=Command)(c_flags)

cache = typer.Typer(help="Fill a KV store, test it, see what it holds, or erase from it.", no_args_is_help=True)
cache.command(cls=Command)(warm)
cache.command(cls=Command)(check)
cache.command(cls=Command)(ls)
cache.command(cls=Command)(rm)
app.add_typer(cache, name="cache")
