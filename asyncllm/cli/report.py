"""How the commands speak to a terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from asyncllm.types.errors import StartupError, VLLMValidationError


def start_logging(level: int) -> None:
    """Our own messages from `level` on, and other libraries' warnings."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("asyncllm").setLevel(level)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """What the user can put right ends the command with one line, not a traceback."""
    try:
        yield
    except (StartupError, VLLMValidationError) as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        raise typer.Exit(1) from None
