"""`asyncllm run-batch`: answers a file of requests, and goes on where an earlier run stopped."""

import asyncio
import logging
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from asyncllm.cli.config_file import apply_config
from asyncllm.cli.report import exit_with_errors, one_line_errors, printable
from asyncllm.cli.setting_flags import JSON, from_flags, with_flags
from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.config.logs import start_logging
from asyncllm.types.errors import EngineDeadError, StartupError

if TYPE_CHECKING:
    from asyncllm.batch.backlog import Backlog
    from asyncllm.batch.output import Output
    from asyncllm.llm import AsyncLLM

LOG_SECONDS = 10  # between two updates of the progress bar, when it goes to a log
_APP_OPTIONS = ("tool_call_parser", "reasoning_parser", "default_chat_template_kwargs")
_RESUME = "Run the same command to go on"


@with_flags(AsyncEngineArgs)
def run_batch(
    context: typer.Context,
    input_file: Annotated[Path, typer.Option("--input-file", "-i", help="Requests in OpenAI's batch format.")],
    output_file: Annotated[Path, typer.Option("--output-file", "-o", help="Gets a record for each of them.")],
    model: Annotated[str, typer.Option(help="A Hugging Face name, a folder, or a GGUF file.")],
    config: Annotated[
        str | None, typer.Option(help="The server's YAML file of flags.", callback=apply_config, is_eager=True)
    ] = None,
    tool_call_parser: Annotated[str | None, typer.Option(help="As for `serve`.")] = None,
    reasoning_parser: Annotated[str | None, typer.Option(help="As for `serve`.")] = None,
    default_chat_template_kwargs: Annotated[str | None, typer.Option(help="As for `serve`.", metavar=JSON)] = None,
    **_settings: Any,
) -> None:
    """Answer a file of requests in OpenAI's batch format. After a stop or a kill, the same command goes on."""
    import uvloop

    from asyncllm.batch.backlog import Backlog
    from asyncllm.batch.lines import read_lines
    from asyncllm.batch.output import Output

    start_logging(logging.WARNING)
    args, app_options = (
        from_flags(AsyncEngineArgs, context.params),
        {name: context.params[name] for name in _APP_OPTIONS},
    )
    try:
        with one_line_errors(), closing(Backlog()) as backlog:
            if not backlog.fill(read_lines(input_file, model)):
                raise StartupError(f"{input_file} has no requests")
            with closing(Output(output_file)) as output:
                output.resume(backlog.remove)
                if bad := next(backlog.bad_lines(), None):  # before the model loads, so that a wrong file is seen soon
                    typer.echo(printable(f"warning: line {bad.number} is not run: {bad.problem}"), err=True)
                if backlog.count_good():
                    from asyncllm.llm import AsyncLLM

                    uvloop.run(_run(AsyncLLM.from_engine_args(args), args.max_num_seqs, app_options, backlog, output))
                for line in backlog.bad_lines():
                    output.write_bad_line(line)
    except (KeyboardInterrupt, asyncio.CancelledError):
        typer.echo(f"Stopped. {_RESUME}", err=True)
        raise typer.Exit(130) from None
    except EngineDeadError as error:
        exit_with_errors([f"{error}. {_RESUME}"])
    except sqlite3.OperationalError as error:
        exit_with_errors([f"can't keep a copy of the input in TMPDIR: {error}"])
    except OSError as error:
        exit_with_errors([f"{error.filename or output_file}: {error.strerror or error}"])
    typer.echo(f"{output_file} has {output.records} records, of which {output.errors} are errors", err=True)
    if output.errors == output.records:
        raise typer.Exit(1)


async def _run(
    llm: "AsyncLLM", max_num_seqs: int | None, app_options: dict[str, Any], backlog: "Backlog", output: "Output"
) -> None:
    from tqdm import tqdm

    from asyncllm.batch.runner import run_lines
    from asyncllm.worker.startup import MAX_SEQUENCES

    async with llm:
        if job := asyncio.current_task():  # as for Ctrl-C: the stores are flushed on the way out
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, job.cancel)
        done, seconds = output.records, 0.1 if sys.stderr.isatty() else LOG_SECONDS
        # Half of the open requests wait in the engine's queue, so that a place in a batch is taken as it comes free.
        most_open = 2 * (max_num_seqs or MAX_SEQUENCES)
        with tqdm(total=done + backlog.count_good(), initial=done, unit=" requests", mininterval=seconds) as bar:
            await run_lines(llm, app_options, backlog.good_lines(), most_open, output, bar.update)
