"""The flags that set `AsyncEngineArgs`. Commands that start an engine share them, so that all can make the same one."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Annotated, Any

import typer

from asyncllm.config.engine_args import AsyncEngineArgs as Args
from asyncllm.connectors.registry import SCHEMES


def flag(panel: str, text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **settings)


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a command's flags from its signature. This puts the engine's in the place of its `**` parameter."""
    signature = inspect.signature(command)
    *own, _ = signature.parameters.values()
    shared = inspect.signature(_engine_flags).parameters.values()
    vars(command)["__signature__"] = signature.replace(parameters=[*own, *shared])
    return command


def engine_args(flags: Mapping[str, Any]) -> Args:
    settings = {field.name: flags[field.name] for field in fields(Args) if field.name in flags}
    lists: dict[str, Any] = {
        name: list(value) or None for name, value in settings.items() if isinstance(value, tuple | list)
    }
    return Args(**settings | lists)


def _engine_flags(
    *,
    tokenizer: Annotated[str | None, flag("Model", "Take the tokenizer from this name or folder.")] = None,
    revision: Annotated[str | None, flag("Model", "A branch, tag or commit on the hub.")] = None,
    chat_template: Annotated[str | None, flag("Model", "A Jinja template, or a file with one.")] = None,
    trust_remote_code: Annotated[bool, flag("Model", "Accepted; a model's own code is never run.")] = False,
    load_format: Annotated[str, flag("Model", "auto, safetensors, or dummy (random weights).")] = Args.load_format,
    dtype: Annotated[str, flag("Model", "auto, bfloat16, float16 or float32.")] = Args.dtype,
    quantization: Annotated[str | None, flag("Model", "int8: quantize at load, on the CPU.")] = None,
    max_model_len: Annotated[int | None, flag("Model", "Most tokens in a prompt and its answer.")] = None,
    seed: Annotated[int | None, flag("Model", "Seeds the requests that bring no seed.")] = Args.seed,
    max_logprobs: Annotated[int, flag("Model", "Most logprobs a token; -1 for no limit.")] = Args.max_logprobs,
    device: Annotated[str, flag("Device", "auto, cpu, cuda or cuda:N.")] = Args.device,
    backend: Annotated[str, flag("Device", "auto, or reference for plain torch.")] = Args.backend,
    exact: Annotated[bool | None, flag("Device", "The same bits however a request is batched or cached.")] = None,
    enforce_eager: Annotated[bool, flag("Device", "Don't use CUDA graphs.")] = Args.enforce_eager,
    tensor_parallel_size: Annotated[int, flag("Device", "Only 1 is supported.")] = Args.tensor_parallel_size,
    profile: Annotated[bool, flag("Device", "Log where a step's time goes.")] = Args.profile,
    kv_store: Annotated[
        list[str] | None,
        flag("KV cache", f"Keep KV at a URL: {SCHEMES}. Repeat it for tiers, nearest first."),
    ] = None,
    kv_role: Annotated[str, flag("KV cache", "kv_both, kv_producer (stores) or kv_consumer (loads).")] = Args.kv_role,
    kv_write_budget_bytes: Annotated[int | None, flag("KV cache", "Most bytes to write to each lm:// store.")] = None,
    kv_chunk_size: Annotated[int, flag("KV cache", "Tokens in a stored chunk.")] = Args.kv_chunk_size,
    kv_transfer_config: Annotated[str | None, flag("KV cache", "vLLM's JSON, for an LMCache connector.")] = None,
    kv_share_with_vllm: Annotated[bool, flag("KV cache", "Use LMCache's keys and values: no checksum.")] = False,
    kv_hash_algorithm: Annotated[str, flag("KV cache", "LMCache's hash, for shared keys.")] = Args.kv_hash_algorithm,
    block_size: Annotated[int, flag("KV cache", "Tokens in a block.")] = Args.block_size,
    gpu_memory_utilization: Annotated[float, flag("KV cache", "The share to use.")] = Args.gpu_memory_utilization,
    kv_cache_memory_bytes: Annotated[int | None, flag("KV cache", "The cache's size in bytes.")] = None,
    num_gpu_blocks_override: Annotated[int | None, flag("KV cache", "The cache's size in blocks.")] = None,
    enable_prefix_caching: Annotated[bool, flag("KV cache", "Reuse the KV of earlier prompts.")] = True,
    max_num_seqs: Annotated[int | None, flag("Scheduler", "Most sequences in a step.")] = None,
    max_num_batched_tokens: Annotated[int | None, flag("Scheduler", "Most tokens in a step.")] = None,
    enable_chunked_prefill: Annotated[bool, flag("Scheduler", "Spread a long prompt over steps.")] = True,
    scheduling_policy: Annotated[str, flag("Scheduler", "fcfs or priority.")] = Args.scheduling_policy,
    speculation: Annotated[bool, flag("Scheduler", "Guess tokens from the text so far.")] = Args.speculation,
    enable_lora: Annotated[bool, flag("Adapters", "Serve LoRA adapters.")] = Args.enable_lora,
    lora_modules: Annotated[list[str] | None, flag("Adapters", "Adapters to serve, each as NAME=PATH.")] = None,
    max_loras: Annotated[int, flag("Adapters", "Most adapters in a step.")] = Args.max_loras,
    max_lora_rank: Annotated[int, flag("Adapters", "The highest rank, up to 256.")] = Args.max_lora_rank,
    max_cpu_loras: Annotated[int | None, flag("Adapters", "Most adapters kept in host memory.")] = None,
) -> None:
    """Only its signature is used."""
