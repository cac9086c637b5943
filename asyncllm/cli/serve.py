"""The flags of `asyncllm serve`."""

import logging
from typing import Annotated, Any

import typer

from asyncllm.args import MAX_NUM_QUEUED_REQS
from asyncllm.args import AsyncEngineArgs as Args
from asyncllm.cli.config_file import apply_config
from asyncllm.cli.report import one_line_errors, start_logging
from asyncllm.connectors.registry import SCHEMES
from asyncllm.replicas.fleet import TARGET_ONGOING_REQUESTS


def _flag(panel: str, text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **settings)


def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or a folder.")],
    config: Annotated[
        str | None, _flag("Server", "A YAML file of flags.", callback=apply_config, is_eager=True)
    ] = None,
    host: Annotated[str, _flag("Server", "0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, _flag("Server", "0 picks a free one.", min=0, max=65535)] = 8000,
    served_model_name: Annotated[list[str] | None, _flag("Server", "The model's names in the API.")] = None,
    generation_config: Annotated[str, _flag("Server", "Sampling defaults: auto (the model's) or vllm.")] = "auto",
    shutdown_timeout: Annotated[int, _flag("Server", "Seconds that open requests get after SIGTERM.", min=0)] = 5,
    max_num_queued_reqs: Annotated[int, _flag("Server", "Most open answers; then 503.", min=1)] = MAX_NUM_QUEUED_REQS,
    tool_call_parser: Annotated[str | None, _flag("Server", "How the model writes tool calls; else detected.")] = None,
    reasoning_parser: Annotated[str | None, _flag("Server", "How the model marks its thinking; else detected.")] = None,
    enable_auto_tool_choice: Annotated[bool, typer.Option(hidden=True)] = True,  # on whenever the format is known
    enable_log_requests: Annotated[bool, _flag("Server", "Log a line for each request, without its text.")] = False,
    disable_log_stats: Annotated[bool, _flag("Server", "Don't log statistics every 10 seconds.")] = False,
    enable_request_id_headers: Annotated[bool, typer.Option(hidden=True)] = True,  # they are always sent
    enable_prompt_tokens_details: Annotated[bool, typer.Option(hidden=True)] = True,  # they are always reported
    api_key: Annotated[list[str] | None, _flag("Access", "Bearer tokens to require.", envvar="VLLM_API_KEY")] = None,
    ssl_certfile: Annotated[str | None, _flag("Access", "Serve HTTPS with this PEM certificate.")] = None,
    ssl_keyfile: Annotated[str | None, _flag("Access", "Its private key, unless the same file has it.")] = None,
    ssl_ca_certs: Annotated[str | None, _flag("Access", "The authorities that sign clients' certificates.")] = None,
    ssl_cert_reqs: Annotated[int, _flag("Access", "A client's certificate: 1 optional, 2 required.", min=0, max=2)] = 0,
    allowed_origins: Annotated[str, _flag("Access", "CORS: the web pages that may call, as a JSON list.")] = "[]",
    allowed_methods: Annotated[str, _flag("Access", "CORS: their methods, as a JSON list.")] = '["*"]',
    allowed_headers: Annotated[str, _flag("Access", "CORS: their headers, as a JSON list.")] = '["*"]',
    allow_credentials: Annotated[bool, _flag("Access", "CORS: let them send cookies.")] = False,
    replicas: Annotated[int | None, _flag("Replicas", "Run this many engines on Ray Serve.", min=1)] = None,
    max_replicas: Annotated[int | None, _flag("Replicas", "Add engines under load, up to this many.", min=1)] = None,
    target_ongoing_requests: Annotated[
        int, _flag("Replicas", "The open requests an engine that scaling aims for.", min=1)
    ] = TARGET_ONGOING_REQUESTS,
    cpus_per_replica: Annotated[int | None, _flag("Replicas", "Each one's threads; else an even share.", min=1)] = None,
    ray_address: Annotated[str | None, _flag("Replicas", "A Ray cluster's HOST:PORT; else this machine.")] = None,
    tokenizer: Annotated[str | None, _flag("Model", "Take the tokenizer from this name or folder.")] = None,
    revision: Annotated[str | None, _flag("Model", "A branch, tag or commit on the hub.")] = None,
    chat_template: Annotated[str | None, _flag("Model", "A Jinja template, or a file with one.")] = None,
    trust_remote_code: Annotated[bool, _flag("Model", "Accepted; a model's own code is never run.")] = False,
    load_format: Annotated[str, _flag("Model", "auto, safetensors, or dummy (random weights).")] = Args.load_format,
    dtype: Annotated[str, _flag("Model", "auto, bfloat16, float16 or float32.")] = Args.dtype,
    quantization: Annotated[str | None, _flag("Model", "int8: quantize at load, on the CPU.")] = None,
    max_model_len: Annotated[int | None, _flag("Model", "Most tokens in a prompt and its answer.")] = None,
    seed: Annotated[int | None, _flag("Model", "Seeds the requests that bring no seed.")] = Args.seed,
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
    from asyncllm.cli.launch import launch

    start_logging(logging.INFO)
    with one_line_errors():
        launch(context.params)
