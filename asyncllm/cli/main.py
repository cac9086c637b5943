"""The commands. Each imports torch and the server only when it runs, so that `--help` is instant."""

import typer

from asyncllm.cli.demo import demo
from asyncllm.cli.doctor import doctor
from asyncllm.cli.serve import serve
from asyncllm.cli.spelling import VllmSpelling

app = typer.Typer(
    help="An LLM inference engine that never computes the same prompt twice.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(cls=VllmSpelling)(serve)
app.command(cls=VllmSpelling)(demo)
app.command(cls=VllmSpelling)(doctor)
