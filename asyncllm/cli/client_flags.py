"""The flags that `chat` and `bench` share. They are not in client.py, so that `--help` need not import httpx."""

from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:8000/v1"

Url = Annotated[str, typer.Option(help="The server. With no path, /v1 is added.", envvar="OPENAI_BASE_URL")]
ApiKey = Annotated[str | None, typer.Option(help="Sent as a bearer token.", envvar="OPENAI_API_KEY")]
Model = Annotated[str | None, typer.Option("--model", "--model-name", help="By default, the server's first.")]
