"""`asyncllm cache warm`: computes and stores the KV of documents before anyone asks about them."""

import logging
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from asyncllm.cli.config_file import apply_config
from asyncllm.cli.report import one_line_errors
from asyncllm.cli.setting_flags import from_flags, with_flags
from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.config.logs import start_logging
from asyncllm.types.errors import StartupError, VLLMValidationError
from asyncllm.types.sampling_params import MAX_COUNT

if TYPE_CHECKING:
    from asyncllm.llm import AsyncLLM
    from asyncllm.types.inputs import TokensPrompt

CHUNKS_PER_STEP = 8  # how many chunks are stored between two updates of the progress bar
# Ways in which a request might go on after the document. The tokenizer may merge the document's last characters with
# what follows, so only the tokens that are the same for all of these are stored.
_CONTINUATIONS = ("\n\nWhat", "\nWho", " Why", "?")


class Placement(StrEnum):
    USER = "user"
    SYSTEM = "system"
    COMPLETION = "completion"


class DocumentFraming(NamedTuple):
    """How later requests will present a document."""

    place: Placement
    system: str | None
    cache_salt: str | None

    async def stable_prefix(self, llm: "AsyncLLM", document: str) -> list[int]:
        """The tokens that such a request starts with, whatever its question."""
        columns = zip(*[await self._tokens(llm, document, text) for text in _CONTINUATIONS], strict=False)
        return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]

    async def _tokens(self, llm: "AsyncLLM", document: str, continuation: str) -> list[int]:
        if self.place is Placement.COMPLETION:
            return llm.get_tokenizer().encode(document + continuation)
        turns = {"system": self.system, "user": continuation} | {self.place.value: document + continuation}
        messages = [{"role": role, "content": content} for role, content in turns.items() if content is not None]
        # This limit switches off the engine's check of the length, which `_store` makes with a clearer message.
        return await llm.render_chat(messages, truncation=True, max_length=MAX_COUNT)


@with_flags(AsyncEngineArgs, except_panels=["Server"])
def warm(
    context: typer.Context,
    files: Annotated[list[Path], typer.Argument(help="Documents, in UTF-8.")],
    model: Annotated[str, typer.Option(help="A Hugging Face name, a folder, or a GGUF file.")],
    config: Annotated[
        str | None, typer.Option(help="The server's YAML file of flags.", callback=apply_config, is_eager=True)
    ] = None,
    place: Annotated[
        Placement,
        typer.Option("--as", help="Requests have the document at the start of this message, or of a completion."),
    ] = Placement.USER,
    system: Annotated[str | None, typer.Option(help="The system message that comes before the user's.")] = None,
    cache_salt: Annotated[str | None, typer.Option(help="The salt that requests will bring.")] = None,
    **_settings: Any,
) -> None:
    """Store the KV of documents ahead of time. Give the engine's flags the values that `serve` has."""
    import uvloop

    start_logging(logging.WARNING)
    with one_line_errors():
        if system is not None and place is not Placement.USER:
            raise StartupError("--system goes only with --as user")
        for path in files:  # an unreadable file should fail before the model loads
            _read(path)
        args = from_flags(AsyncEngineArgs, context.params)
        args.check()
        stores = [url for url in args.kv_stores if not url.lower().startswith("mem:")]
        # `check` has already applied kv_transfer_config. With None in place of {}, the engine's own check would warn
        # that the LMCACHE_* variables have no effect.
        args = replace(args, kv_store=stores, kv_role="kv_both", kv_transfer_config={})
        if not stores:
            raise StartupError("nothing would outlast this command: give a --kv-store other than mem://")
        if not uvloop.run(_warm_all(args, files, DocumentFraming(place, system, cache_salt))):
            raise typer.Exit(1)


def _read(path: Path) -> str:
    """Reads a document with its line ends unchanged, since only a request with the same characters finds its KV."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8 text: see byte {error.start}") from None
    if "\0" in text:
        raise StartupError(f"{path} is not UTF-8 text: it has a NUL byte")
    return text


async def _warm_all(args: AsyncEngineArgs, files: list[Path], framing: DocumentFraming) -> bool:
    from rich.console import Console
    from rich.progress import Progress

    from asyncllm.llm import AsyncLLM

    console, failures = Console(stderr=True), 0
    async with AsyncLLM.from_engine_args(args) as llm:
        for number, path in enumerate(files, 1):
            document = _read(path)
            try:
                tokens = await framing.stable_prefix(llm, document)
                with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
                    bar = progress.add_task(f"File {number} of {len(files)}", total=len(tokens))
                    outcome = await _store(llm, tokens, framing, args, partial(progress.advance, bar))
            except (_NotStoredError, VLLMValidationError) as error:
                failures += 1
                typer.echo(f"error: {path}: {error}", err=True)
            else:
                note = "; requests must keep its CR line ends" if "\r" in document else ""
                typer.echo(f"[{number}/{len(files)}] {path}: {outcome}{note}")
    return not failures


class _NotStoredError(Exception):
    """One document could not be stored. The others are still tried."""


async def _store(
    llm: "AsyncLLM", tokens: list[int], framing: DocumentFraming, args: AsyncEngineArgs, advance: Callable[[int], None]
) -> str:
    if len(tokens) >= llm.max_model_len:
        raise _NotStoredError(f"it has {len(tokens)} tokens, and the model's context holds {llm.max_model_len}")
    if len(tokens) < args.block_size:
        return f"nothing to store, as its {len(tokens)} tokens don't fill a block of {args.block_size}"
    # A hybrid model would store snapshots for the end of every step, which no request would ever use.
    is_hybrid = llm._engine.config.recurrent is not None
    step, stored = len(tokens) if is_hybrid else CHUNKS_PER_STEP * args.kv_chunk_size, 0
    for start in range(0, len(tokens), step):
        prompt: TokensPrompt = {"prompt_token_ids": tokens[: start + step]}
        if framing.cache_salt is not None:
            prompt["cache_salt"] = framing.cache_salt
        _, stored, is_complete = await llm._prefetch(prompt)
        if not is_complete:
            raise _NotStoredError(
                f"only {stored} of {len(tokens)} tokens are stored. Is the store up, and has it room?"
            )
        advance(min(step, len(tokens) - start))
    return f"{stored} of {len(tokens)} tokens are stored"
