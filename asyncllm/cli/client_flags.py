"""What `chat` and `bench` need before they import the client: their flags, and how they show a server's words."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:8000/v1"
ERROR_CHARACTERS = 400

Url = Annotated[str, typer.Option(help="The server. With no path, /v1 is added.", envvar="OPENAI_BASE_URL")]
ApiKey = Annotated[str | None, typer.Option(help="Sent as a bearer token.", envvar="OPENAI_API_KEY")]
Model = Annotated[str | None, typer.Option("--model", "--model-name", help="By default, the server's first.")]

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
_HARMLESS = _CONTROLS | dict.fromkeys(range(0xD800, 0xE000), "\ufffd") | {ord("\r"): ""}


def printable(text: str) -> str:
    """Text that can't drive a terminal. It goes by character, so it does not matter where a stream was cut."""
    return text.translate(_HARMLESS)


class ServerError(Exception):
    """A request failed. The message is one printable line."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(printable(" ".join(message.split())[:ERROR_CHARACTERS]))
        self.status = status


@contextmanager
def server_errors_end_the_command() -> Iterator[None]:
    try:
        yield
    except ServerError as error:
        print("error:", error, file=sys.stderr)
        raise typer.Exit(1) from None
