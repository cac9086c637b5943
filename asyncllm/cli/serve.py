"""`asyncllm serve`."""

import gc
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Annotated, Any

import typer

from asyncllm.args import AsyncEngineArgs as Args
from asyncllm.cli.report import one_line_errors, start_logging
from asyncllm.connectors.registry import SCHEMES
from asyncllm.errors import StartupError

logger = logging.getLogger(__name__)


def _flag(panel: str, text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **settings)


def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or a folder.")],
    host: Annotated[str, _flag("Server", "0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, _flag("Server", "0 picks a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[list[str] | None, _flag("Server", "Bearer tokens for /v1.", envvar="VLLM_API_KEY")] = None,
    served_model_name: Annotated[list[str] | None, _flag("Server", "The model's names in the API.")] = None,
    generation_config: Annotated[str, _flag("Server", "Sampling defaults: auto (the model's) or vllm.")] = "auto",
    shutdown_timeout: Annotated[int, _flag("Server", "Seconds that open requests get after SIGTERM.", min=0)] = 5,
    tool_call_parser: Annotated[str | None, _flag("Server", "How the model writes tool calls; else detected.")] = None,
    reasoning_parser: Annotated[str | None, _flag("Server", "How the model marks its thinking; else detected.")] = None,
    enable_auto_tool_choice: Annotated[bool, typer.Option(hidden=True)] = True,  # on whenever the format is known
    disable_log_stats: Annotated[bool, typer.Option(hidden=True)] = False,
    enable_prompt_tokens_details: Annotated[bool, typer.Option(hidden=True)] = True,  # they are always reported
    tokenizer: Annotated[str | None, _flag("Model", "Take the tokenizer from this name or folder.")] = None,
    revision: Annotated[str | None, _flag("Model", "A branch, tag or commit on the hub.")] = None,
    chat_template: Annotated[str | None, _flag("Model", "A Jinja template, or a file with one.")] = None,
    trust_remote_code: Annotated[bool, _flag("Model", "Accepted; a model's own code is never run.")] = False,
    load_format: Annotated[str, _flag("Model", "auto, safetensors, or dummy (random weights).")] = Args.load_format,
    dtype: Annotated[str, _flag("Model", "auto, bfloat16, float16 or float32.")] = Args.dtype,
    quantization: Annotated[str | None, _flag("Model", "int8: quantize at load, on the CPU.")] = None,
    max_model_len: Annotated[int | None, _flag("Model", "Most tokens in a prompt and its answer.")] = None,
    seed: Annotated[int, _flag("Model", "Seeds the requests that bring no seed.")] = Args.seed,
    max_logprobs: Annotated[int, _flag("Model", "Most logprobs a token; -1 for no limit.")] = Args.max_logprobs,
    device: Annotated[str, _flag("Device", "auto, cpu, cuda or cuda:N.")] = Args.device,
    backend: Annotated[str, _flag("Device", "auto, or reference for plain torch.")] = Args.backend,
    exact: Annotated[bool | None, _flag("Device", "The same bits however a request is batched or cached.")] = None,
    enforce_eager: Annotated[bool, _flag("Device", "Don't use CUDA graphs.")] = Args.enforce_eager,
    tensor_parallel_size: Annotated[int, _flag("Device", "Only 1 is supported.")] = Args.tensor_parallel_size,
    profile: Annotated[bool, _flag("Device", "Log where a step's time goes.")] = Args.profile,
    kv_store: Annotated[
        list[str] | None,
        _flag("KV cache", f"Keep KV at a URL: {SCHEMES}. Repeat it for tiers, nearest first."),
    ] = None,
    kv_role: Annotated[str, _flag("KV cache", "kv_both, kv_producer (stores) or kv_consumer (loads).")] = Args.kv_role,
    kv_write_budget_bytes: Annotated[int | None, _flag("KV cache", "Most bytes to write to each lm:// store.")] = None,
    kv_chunk_size: Annotated[int, _flag("KV cache", "Tokens in a stored chunk.")] = Args.kv_chunk_size,
    kv_transfer_config: Annotated[str | None, _flag("KV cache", "vLLM's JSON, for an LMCache connector.")] = None,
    kv_share_with_vllm: Annotated[bool, _flag("KV cache", "Use LMCache's keys and values: no checksum.")] = False,
    kv_hash_algorithm: Annotated[str, _flag("KV cache", "LMCache's hash, for shared keys.")] = Args.kv_hash_algorithm,
    block_size: Annotated[int, _flag("KV cache", "Tokens in a block.")] = Args.block_size,
    gpu_memory_utilization: Annotated[float, _flag("KV cache", "The share to use.")] = Args.gpu_memory_utilization,
    kv_cache_memory_bytes: Annotated[int | None, _flag("KV cache", "The cache's size in bytes.")] = None,
    num_gpu_blocks_override: Annotated[int | None, _flag("KV cache", "The cache's size in blocks.")] = None,
    enable_prefix_caching: Annotated[bool, _flag("KV cache", "Reuse the KV of earlier prompts.")] = True,
    max_num_seqs: Annotated[int | None, _flag("Scheduler", "Most sequences in a step.")] = None,
    max_num_batched_tokens: Annotated[int | None, _flag("Scheduler", "Most tokens in a step.")] = None,
    enable_chunked_prefill: Annotated[bool, _flag("Scheduler", "Spread a long prompt over steps.")] = True,
    scheduling_policy: Annotated[str, _flag("Scheduler", "fcfs or priority.")] = Args.scheduling_policy,
    speculation: Annotated[bool, _flag("Scheduler", "Guess tokens from the text so far.")] = Args.speculation,
    enable_lora: Annotated[bool, _flag("Adapters", "Serve LoRA adapters.")] = Args.enable_lora,
    lora_modules: Annotated[list[str] | None, _flag("Adapters", "Adapters to serve, each as NAME=PATH.")] = None,
    max_loras: Annotated[int, _flag("Adapters", "Most adapters in a step.")] = Args.max_loras,
    max_lora_rank: Annotated[int, _flag("Adapters", "The highest rank, up to 256.")] = Args.max_lora_rank,
    max_cpu_loras: Annotated[int | None, _flag("Adapters", "Most adapters kept in host memory.")] = None,
    allow_lora_updates: Annotated[
        bool, _flag("Adapters", "Let clients load and unload adapters.", envvar="VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    ] = False,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    import uvloop

    settings = {field.name: context.params[field.name] for field in fields(Args)}
    settings["served_model_name"] = served_model_name or None
    settings["kv_store"] = kv_store or None
    settings["lora_modules"] = lora_modules or None
    start_logging(logging.INFO)
    with one_line_errors():
        if not all(api_key or ()):
            raise StartupError("--api-key is empty: give a key, or leave the flag out")
        app_options = {"api_keys": api_key or [], "allow_lora_updates": allow_lora_updates}
        app_options |= {"tool_call_parser": tool_call_parser, "reasoning_parser": reasoning_parser}
        with _bind(host, port) as listener:
            uvloop.run(_serve(Args(**settings), listener, app_options, shutdown_timeout))


async def _serve(args: Args, listener: socket.socket, app_options: dict[str, Any], shutdown_timeout: int) -> None:
    # Importing makes a few hundred thousand objects that live for ever. Collecting among them slows the start,
    # and later would stall every stream.
    gc.disable()
    from asyncllm.async_llm import AsyncLLM
    from asyncllm.server import create_app
    from asyncllm.server.run import run_server

    gc.freeze()
    gc.enable()
    async with AsyncLLM.from_engine_args(args) as llm:
        app = create_app(llm, **app_options)
        host, port = listener.getsockname()[:2]
        with _address_errors(host, port):
            listener.listen()
        logger.info("Serving %s at http://%s:%d", llm.served_model_names[0], f"[{host}]" if ":" in host else host, port)
        await run_server(app, llm, listener, shutdown_timeout)


@contextmanager
def _bind(host: str, port: int) -> Iterator[socket.socket]:
    """Bound before the model loads, so that a taken port fails at once. Until `listen`, clients are refused."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        if not host:  # the system would take it for every interface
            raise StartupError("--host is empty: give an address, or leave the flag out")
        with _address_errors(host, port):
            listener.bind((host, port))
        yield listener


@contextmanager
def _address_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"Can't listen on {host}:{port}: {error.strerror}. Pick another --host or --port") from error
