"""`asyncllm demo`: one question about a long document, asked cold and again after a restart."""

import logging
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from asyncllm.cli.document import QUESTION, write_document
from asyncllm.cli.report import one_line_errors
from asyncllm.config.logs import start_logging
from asyncllm.connectors.registry import SCHEMES, display_name
from asyncllm.types.errors import StartupError
from asyncllm.types.sampling_params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from asyncllm.llm import AsyncLLM

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT_TOKENS = 2048


class DemoRun(NamedTuple):
    first_token_seconds: float
    prompt_tokens: int
    loaded_tokens: int
    answer: list[tuple[int, float]]  # each token, with its logprob
    exact: bool  # whether the back end promises the same bits


def demo(
    model: Annotated[str, typer.Option(help="A Hugging Face name, or a folder.")] = DEMO_MODEL,
    kv_store: Annotated[str | None, typer.Option(help=f"A URL: {SCHEMES}.", show_default="a temporary folder")] = None,
) -> None:
    """Ask about a long document, restart the engine, and ask again with the KV from the store."""
    import uvloop

    start_logging(logging.WARNING)
    with one_line_errors(), ExitStack() as cleanup:
        if kv_store is None:
            kv_store = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="asyncllm-demo-"))).as_uri()
        if kv_store.lower().startswith("mem:"):
            raise StartupError("mem:// ends with its engine, so it can't show a restart: give another --kv-store")
        cold, restarted = uvloop.run(_ask_twice(model, kv_store))
    report(cold, restarted)


def report(cold: DemoRun, restarted: DemoRun) -> None:
    """Print the comparison, and fail the command if the store did not do its job."""
    typer.secho("Time to first token", bold=True)
    for name, run in (("cold", cold), ("after a restart", restarted)):
        source = f"{run.loaded_tokens} of {run.prompt_tokens} prompt tokens from the store"
        typer.echo(f"  {name:<16}{run.first_token_seconds * 1000:>7.0f} ms   {source}")
    typer.echo(f"Speed-up: {cold.first_token_seconds / restarted.first_token_seconds:.1f}x")
    same = cold.answer == restarted.answer
    excuse = "" if cold.exact else ", which this back end does not promise"
    typer.echo(f"Same bits (token ids and logprobs): {'yes' if same else 'no' + excuse}")
    if not restarted.loaded_tokens:
        typer.echo("error: nothing came from the store. Is it running, and does it have room?", err=True)
        raise typer.Exit(1)
    if cold.exact and not same:
        typer.echo("error: the answers differ on a back end that promises the same bits", err=True)
        raise typer.Exit(1)


async def _ask_twice(model: str, kv_store: str) -> tuple[DemoRun, DemoRun]:
    from asyncllm.llm import AsyncLLM

    salt = uuid.uuid4().hex  # a new salt keeps the first run cold, even if the store has seen the demo before
    typer.secho(f"1. A new engine computes the document, and keeps its KV in {display_name(kv_store)}", bold=True)
    async with AsyncLLM(model, kv_store=kv_store) as llm:
        tokenizer = llm.get_tokenizer()
        length = min(DOCUMENT_TOKENS, llm.max_model_len * 3 // 4)
        document = write_document(length, lambda text: len(tokenizer.encode(_chat(llm, text, ""))))
        cold = await _ask(llm, document, salt)
    typer.secho("2. That engine is gone. Another one starts, and has only the store", bold=True)
    async with AsyncLLM(model, kv_store=kv_store) as llm:
        return cold, await _ask(llm, document, salt)


def _chat(llm: "AsyncLLM", document: str, question: str) -> str:
    messages = [{"role": "user", "content": f"{document}\n\n{question}"}]
    return str(llm.get_tokenizer().apply_chat_template(messages, tokenize=False, add_generation_prompt=True))


async def _ask(llm: "AsyncLLM", document: str, salt: str) -> DemoRun:
    params = SamplingParams(temperature=0, max_tokens=64, logprobs=0, output_kind=RequestOutputKind.DELTA)
    typer.echo(f"{QUESTION}\nAnswer: ", nl=False)
    first_token_seconds = 0.0
    answer: list[tuple[int, float]] = []
    start = time.perf_counter()
    prompt = await llm.render_chat([{"role": "user", "content": f"{document}\n\n{QUESTION}"}])
    async for output in llm.generate({"prompt_token_ids": prompt, "cache_salt": salt}, params):
        first_token_seconds = first_token_seconds or time.perf_counter() - start
        part = output.outputs[0]
        answer += [(token, at[token].logprob) for token, at in zip(part.token_ids, part.logprobs or (), strict=True)]
        typer.echo(part.text, nl=False)
    typer.echo("\n")
    return DemoRun(first_token_seconds, len(prompt), output.num_cached_tokens or 0, answer, llm.exact)
