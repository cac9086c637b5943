"""Lists the commands. Each imports torch and the server only when it runs, so that `--help` is instant."""

import typer

from asyncllm.cli.bench.command import bench
from asyncllm.cli.catalog.commands import ls, rm
from asyncllm.cli.chat import chat
from asyncllm.cli.check import check
from asyncllm.cli.demo import demo
from asyncllm.cli.doctor import doctor
from asyncllm.cli.serve import serve
from asyncllm.cli.spelling import VllmSpelling
from asyncllm.cli.warm import warm

app = typer.Typer(
    help="An LLM inference engine that never computes the same prompt twice.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(cls=VllmSpelling)(serve)
app.command()(chat)
app.command(cls=VllmSpelling)(bench)
app.command(cls=VllmSpelling)(demo)
app.command(cls=VllmSpelling)(doctor)

cache = typer.Typer(help="Fill a KV store, test it, see what it holds, or erase from it.", no_args_is_help=True)
cache.command(cls=VllmSpelling)(warm)
cache.command(cls=VllmSpelling)(check)
cache.command(cls=VllmSpelling)(ls)
cache.command(cls=VllmSpelling)(rm)
app.add_typer(cache, name="cache")
