"""`asyncllm serve` and its own flags. The others are generated from `AsyncEngineArgs` and `ServerSettings`."""

import logging
import os
from typing import Annotated, Any

import typer

from asyncllm.cli.report import exit_with_errors, one_line_errors, printable
from asyncllm.cli.serve_command import REVIEW
from asyncllm.cli.serve_plan import plan_from_flags
from asyncllm.cli.setting_flags import JSON, flag, from_flags, with_flags
from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.config.log_settings import LogSettings
from asyncllm.config.logs import start_server_logging
from asyncllm.config.proxy_settings import ProxySettings
from asyncllm.config.server_settings import ServerSettings
from asyncllm.config.trace_settings import TraceSettings
from asyncllm.replicas.fleet import TARGET_ONGOING_REQUESTS
from asyncllm.types.errors import StartupError

logger = logging.getLogger(__name__)


@with_flags(ServerSettings, ProxySettings, LogSettings, TraceSettings, AsyncEngineArgs)
def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hugging Face name, a folder, a GGUF file, or org/repo:Q4_K_M.")],
    config: Annotated[str | None, flag("Server", "A YAML file of flags.")] = None,
    host: Annotated[str, flag("Server", "0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, flag("Server", "0 picks a free one.", min=0, max=65535)] = 8000,
    shutdown_timeout: Annotated[int, flag("Server", "Seconds that open requests get after SIGTERM.", min=0)] = 5,
    fail_on_environ_validation: Annotated[bool, flag("Server", "Refuse a VLLM_* variable that vLLM lacks.")] = False,
    # These three of vLLM's flags are accepted but not listed, since what they switch on is always on here.
    enable_auto_tool_choice: Annotated[bool, typer.Option(hidden=True)] = True,
    enable_request_id_headers: Annotated[bool, typer.Option(hidden=True)] = True,
    enable_prompt_tokens_details: Annotated[bool, typer.Option(hidden=True)] = True,
    api_key: Annotated[list[str] | None, flag("Access", "Bearer tokens to require.", envvar="VLLM_API_KEY")] = None,
    ssl_certfile: Annotated[str | None, flag("Access", "Serve HTTPS with this PEM certificate.")] = None,
    ssl_keyfile: Annotated[str | None, flag("Access", "Its private key, unless the same file has it.")] = None,
    ssl_ca_certs: Annotated[str | None, flag("Access", "The authorities that sign clients' certificates.")] = None,
    ssl_cert_reqs: Annotated[int, flag("Access", "A client's certificate: 1 optional, 2 required.", min=0, max=2)] = 0,
    ssl_ciphers: Annotated[str | None, flag("Access", "OpenSSL's list of the ciphers to allow in TLS 1.2.")] = None,
    allowed_origins: Annotated[
        str, flag("Access", "CORS: a list of the web pages that may call.", metavar=JSON)
    ] = "[]",
    allowed_methods: Annotated[str, flag("Access", "CORS: a list of their methods.", metavar=JSON)] = '["*"]',
    allowed_headers: Annotated[str, flag("Access", "CORS: a list of their headers.", metavar=JSON)] = '["*"]',
    allow_credentials: Annotated[bool, flag("Access", "CORS: let them send cookies.")] = False,
    replicas: Annotated[int | None, flag("Replicas", "Run this many engines on Ray Serve.", min=1)] = None,
    max_replicas: Annotated[int | None, flag("Replicas", "Add engines under load, up to this many.", min=1)] = None,
    target_ongoing_requests: Annotated[
        int, flag("Replicas", "The open requests an engine that scaling aims for.", min=1)
    ] = TARGET_ONGOING_REQUESTS,
    cpus_per_replica: Annotated[
        int | None, flag("Replicas", "Each one's threads, over all its ranks; else an even share.", min=1)
    ] = None,
    ray_address: Annotated[str | None, flag("Replicas", "A Ray cluster's HOST:PORT, for replicas or ranks.")] = None,
    **_settings: Any,
) -> None:
    """Serve a model over OpenAI's HTTP API. It also takes vLLM's flags: see `asyncllm vllm-flags`."""
    from asyncllm.cli.launch import launch

    review = context.meta[REVIEW]
    if review.refusals:
        exit_with_errors([*review.refusals, *_other_errors(context)])
    with one_line_errors():
        start_server_logging(from_flags(LogSettings, context.params))
        if review.ignored:
            names = printable(", ".join(review.ignored))
            logger.warning("These have no effect here, and `asyncllm vllm-flags` says why: %s", names)
        start = context.obj or launch  # a test passes in a function that loads no model
        start(plan_from_flags(context.params, _api_keys(context)))


def _other_errors(context: typer.Context) -> list[str]:
    """What would stop the start once the refused flags are gone, so that the user need not try twice."""
    errors = []
    engine = from_flags(AsyncEngineArgs, context.params)
    for check in (lambda: _api_keys(context), lambda: plan_from_flags(context.params, []), engine.check):
        try:
            check()
        except StartupError as error:
            errors.append(str(error))
    return errors


def _api_keys(context: typer.Context) -> list[str]:
    """The keys from `--api-key`, or else the one in VLLM_API_KEY, or else those in the `--config` file.

    The variable is read here because typer would split it at its spaces into several short keys, and would take an
    empty one to mean that no key is required.
    """
    keys, name = context.params["api_key"] or (), "--api-key"
    source = context.get_parameter_source("api_key")
    if "VLLM_API_KEY" in os.environ and not (source and source.name == "COMMANDLINE"):
        keys, name = [os.environ["VLLM_API_KEY"]], "VLLM_API_KEY"
    if any(not key.strip() for key in keys):
        raise StartupError(f"{name} has no key: give one, or leave {name} out to serve without")
    return list(keys)
