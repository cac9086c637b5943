"""`asyncllm chat`: talk to any OpenAI server."""

import asyncio
import io
import sys
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from asyncllm.cli.client_flags import DEFAULT_URL, ApiKey, Model, Url
from asyncllm.cli.report import ServerError, one_line_errors, printable

if TYPE_CHECKING:
    from asyncllm.cli.client import OpenAIClient

PROMPT = ">>> "


def chat(
    message: Annotated[str | None, typer.Argument(help="Ask this and exit. Piped input goes before it.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: Model = None,
    system: Annotated[str | None, typer.Option("--system", "--system-prompt", help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Most tokens in an answer.", min=1)] = None,
    temperature: Annotated[float | None, typer.Option(help="By default, the server's.", min=0)] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
) -> None:
    """Chat with any OpenAI server. Ctrl-C stops an answer, and Ctrl-D leaves."""
    from asyncllm.cli.client import OpenAIClient

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack a character of the answer
    if not sys.stdin.isatty():
        piped = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
        message = "\n\n".join(part for part in (piped, message) if part)
    with one_line_errors(), asyncio.Runner() as runner:
        if message is not None and not message.strip():
            raise ServerError("the message is empty")
        client = OpenAIClient(url, api_key)
        try:
            model = model or runner.run(client.first_model())
            settings = {"model": model, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
            given = {name: value for name, value in settings.items() if value is not None}
            conversation = TerminalChat(client, given, system)
            if message is None:
                _note(f"{printable(model)} at {client.address}. Ctrl-C stops an answer, and Ctrl-D leaves.")
                _converse(runner, conversation)
            else:
                runner.run(conversation.ask(message))
        finally:
            runner.run(client.aclose())


class TerminalChat:
    def __init__(self, client: "OpenAIClient", settings: dict[str, Any], system: str | None) -> None:
        self._client, self._settings = client, settings
        self._messages = [] if system is None else [{"role": "system", "content": system}]

    async def ask(self, message: str) -> None:
        """Prints the answer as it streams. If it is cut short, the part that arrived stays in the history."""
        messages = [*self._messages, {"role": "user", "content": message}]
        answer, finish_reason, printer = "", None, AnswerPrinter()
        stream = self._client.stream("chat/completions", self._settings | {"messages": messages})
        try:
            async with aclosing(stream):
                async for delta in stream:
                    answer += delta.text
                    finish_reason = delta.finish_reason or finish_reason
                    printer.show(delta.reasoning, reasoning=True)
                    printer.show(delta.text, reasoning=False)
        finally:
            printer.end_line()
            if answer:
                self._messages = [*messages, {"role": "assistant", "content": answer}]
        if finish_reason == "length":
            _note("[cut off at the token limit]")


class AnswerPrinter:
    """The answer goes to standard output. Reasoning goes, dimmed, to standard error."""

    def __init__(self) -> None:
        self._reasoning = False
        self._line_is_open = False

    def show(self, text: str, reasoning: bool) -> None:
        if not (text := printable(text)):
            return
        if reasoning != self._reasoning:
            self.end_line()
            _note("[reasoning]" if reasoning else "[answer]")
            self._reasoning = reasoning
        typer.echo(typer.style(text, dim=True) if reasoning else text, nl=False, err=reasoning)
        self._line_is_open = not text.endswith("\n")

    def end_line(self) -> None:
        if self._line_is_open:
            typer.echo(err=self._reasoning)
            self._line_is_open = False


def _converse(runner: asyncio.Runner, conversation: TerminalChat) -> None:
    with suppress(ImportError):
        __import__("readline")  # gives `input` editing and history
    while True:
        message = ""
        try:
            if (message := input(PROMPT)).strip():
                runner.run(conversation.ask(message))  # Ctrl-C cancels the request, then raises KeyboardInterrupt
        except EOFError:
            return typer.echo()
        except KeyboardInterrupt:
            _note("[stopped]" if message else "\n[Ctrl-D leaves]")
        except ServerError as error:
            typer.echo(f"error: {error}", err=True)


def _note(text: str) -> None:
    typer.secho(text, dim=True, err=True)
