"""What the commands show on a terminal: errors as one line, and a server's text made safe to print."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from asyncllm.types.errors import StartupError, VLLMValidationError

ERROR_CHARACTERS = 400

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
_HARMLESS = _CONTROLS | dict.fromkeys(range(0xD800, 0xE000), "\ufffd") | {ord("\r"): ""}


def printable(text: str) -> str:
    """Escapes control characters, so that a server's text can't send commands to the terminal.

    Each character is treated alone, so an escape sequence that is split between two events is caught too.
    """
    return text.translate(_HARMLESS)


class ServerError(Exception):
    """A request to a server failed. The message is made into one printable line."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(printable(" ".join(message.split())[:ERROR_CHARACTERS]))
        self.status = status


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Ends the command with one line, and no traceback, for an error that the user can put right."""
    try:
        yield
    except (StartupError, VLLMValidationError, ServerError) as error:
        exit_with_errors([str(error)])


def exit_with_errors(errors: Iterable[str]) -> NoReturn:
    for error in errors:
        print("error:", *map(printable, error.splitlines()), file=sys.stderr)
    raise typer.Exit(1) from None
