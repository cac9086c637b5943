"""The flags of `asyncllm serve`."""

import logging
import os
import re
from typing import Annotated, Any

import typer

from asyncllm.cli.config_file import apply_config
from asyncllm.cli.engine_flags import flag, with_engine_flags
from asyncllm.cli.report import one_line_errors, start_logging
from asyncllm.config.engine_args import MAX_NUM_QUEUED_REQS, REQUEST_MEMORY_BYTES
from asyncllm.replicas.fleet import TARGET_ONGOING_REQUESTS
from asyncllm.types.errors import StartupError


@with_engine_flags
def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or a folder.")],
    config: Annotated[str | None, flag("Server", "A YAML file of flags.", callback=apply_config, is_eager=True)] = None,
    host: Annotated[str, flag("Server", "0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, flag("Server", "0 picks a free one.", min=0, max=65535)] = 8000,
    served_model_name: Annotated[list[str] | None, flag("Server", "The model's names in the API.")] = None,
    generation_config: Annotated[str, flag("Server", "Sampling defaults: auto (the model's) or vllm.")] = "auto",
    shutdown_timeout: Annotated[int, flag("Server", "Seconds that open requests get after SIGTERM.", min=0)] = 5,
    max_num_queued_reqs: Annotated[int, flag("Server", "Most open answers; then 503.", min=1)] = MAX_NUM_QUEUED_REQS,
    request_memory_bytes: Annotated[
        int, flag("Server", "Most memory that open requests may hold; then 503.")
    ] = REQUEST_MEMORY_BYTES,
    tool_call_parser: Annotated[str | None, flag("Server", "How the model writes tool calls; else detected.")] = None,
    reasoning_parser: Annotated[str | None, flag("Server", "How the model marks its thinking; else detected.")] = None,
    enable_auto_tool_choice: Annotated[bool, typer.Option(hidden=True)] = True,  # on whenever the format is known
    enable_log_requests: Annotated[bool, flag("Server", "Log a line for each request, without its text.")] = False,
    disable_log_stats: Annotated[bool, flag("Server", "Don't log statistics every 10 seconds.")] = False,
    enable_request_id_headers: Annotated[bool, typer.Option(hidden=True)] = True,  # they are always sent
    enable_prompt_tokens_details: Annotated[bool, typer.Option(hidden=True)] = True,  # they are always reported
    api_key: Annotated[list[str] | None, flag("Access", "Bearer tokens to require.", envvar="VLLM_API_KEY")] = None,
    ssl_certfile: Annotated[str | None, flag("Access", "Serve HTTPS with this PEM certificate.")] = None,
    ssl_keyfile: Annotated[str | None, flag("Access", "Its private key, unless the same file has it.")] = None,
    ssl_ca_certs: Annotated[str | None, flag("Access", "The authorities that sign clients' certificates.")] = None,
    ssl_cert_reqs: Annotated[int, flag("Access", "A client's certificate: 1 optional, 2 required.", min=0, max=2)] = 0,
    allowed_hosts: Annotated[list[str] | None, flag("Access", "Host names to answer to, besides localhost.")] = None,
    allowed_origins: Annotated[str, flag("Access", "CORS: the web pages that may call, as a JSON list.")] = "[]",
    allowed_methods: Annotated[str, flag("Access", "CORS: their methods, as a JSON list.")] = '["*"]',
    allowed_headers: Annotated[str, flag("Access", "CORS: their headers, as a JSON list.")] = '["*"]',
    allow_credentials: Annotated[bool, flag("Access", "CORS: let them send cookies.")] = False,
    replicas: Annotated[int | None, flag("Replicas", "Run this many engines on Ray Serve.", min=1)] = None,
    max_replicas: Annotated[int | None, flag("Replicas", "Add engines under load, up to this many.", min=1)] = None,
    target_ongoing_requests: Annotated[
        int, flag("Replicas", "The open requests an engine that scaling aims for.", min=1)
    ] = TARGET_ONGOING_REQUESTS,
    cpus_per_replica: Annotated[int | None, flag("Replicas", "Each one's threads; else an even share.", min=1)] = None,
    ray_address: Annotated[str | None, flag("Replicas", "A Ray cluster's HOST:PORT; else this machine.")] = None,
    allow_lora_updates: Annotated[
        bool, flag("Adapters", "Let clients load and unload adapters.", envvar="VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    ] = False,
    **_engine_flags: Any,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    from asyncllm.cli.launch import launch

    start_logging(logging.INFO)
    with one_line_errors():
        launch(context.params | {"api_key": _api_keys(context)})


def _api_keys(context: typer.Context) -> list[str]:
    """Typer would split the variable at its spaces into several short keys, and take an empty one for none."""
    keys, name = context.params["api_key"] or (), "--api-key"
    source = context.get_parameter_source("api_key")
    if "VLLM_API_KEY" in os.environ and not (source and source.name == "COMMANDLINE"):
        keys, name = [os.environ["VLLM_API_KEY"]], "VLLM_API_KEY"
    # `--api-key $UNSET --enable-lora` would make the next flag the key.
    if any(not key.strip() or re.fullmatch(r"--.*|-[a-z]{1,3}", key) for key in keys):
        raise StartupError(f"{name} has no key: give one, or leave {name} out to serve without")
    return list(keys)
