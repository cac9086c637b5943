"""From settings and a model's folder to a runner."""

import errno
import logging
import os
import re
from contextlib import ExitStack
from pathlib import Path

import torch
import xxhash
from rich.console import Console
from rich.progress import Progress

from asyncllm.checkpoints.safetensors import Checkpoint, RandomWeights
from asyncllm.config.engine_args import AsyncEngineArgs
from asyncllm.kvcache.paged import PagedKV
from asyncllm.lora.stacks import AdapterStacks
from asyncllm.models.config import ModelConfig
from asyncllm.models.decoder import Decoder
from asyncllm.models.loader import Loader
from asyncllm.models.weights import matrix_elements
from asyncllm.ops.backend import Ops, UnsupportedError
from asyncllm.ops.batch import StepLimits
from asyncllm.ops.operands import KVLayout
from asyncllm.ops.select import select_device, select_dtype, select_ops
from asyncllm.types.errors import StartupError
from asyncllm.worker.memory import HOST_REMEDY, check_weights_fit, count_blocks, free_bytes
from asyncllm.worker.runner import Runner

logger = logging.getLogger(__name__)

MAX_SEQUENCES = 256
# A CPU is at full speed by 512 rows, and a longer step only stalls the running streams.
STEP_ROWS = {"cpu": 512, "cuda": 8192}
# Prompt logprobs need logits for every row, and go this many rows a step.
MIN_LOGIT_ROWS = 128


def start_runner(args: AsyncEngineArgs, folder: Path, config: ModelConfig) -> Runner:
    if config.generation_refusal and args.generation_config == "auto":
        raise StartupError(f"{config.generation_refusal}. Pass --generation-config vllm to ignore the model's defaults")
    try:
        device = select_device(args.device)
        dtype = _choose_dtype(args, config, device)
        ops = select_ops(
            args.backend, device, dtype, exact=args.exact, graphs=not args.enforce_eager, quantization=args.quantization
        )
        with ExitStack() as on_failure:
            on_failure.callback(ops.close)
            runner = build_runner(args, folder, config, ops)
            on_failure.pop_all()
            return runner
    except UnsupportedError as error:
        raise StartupError(str(error)) from error
    except torch.OutOfMemoryError as error:
        remedy = "free it, or lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs"
        remedy += ", --max-loras or --max-lora-rank" * args.enable_lora
        raise StartupError(f"too little device memory: {remedy} ({str(error).partition('. GPU')[0]})") from error
    except (MemoryError, OSError, RuntimeError, StartupError) as error:
        if not _is_out_of_host_memory(error):
            raise
        cause = str(error) if "thread" in str(error) else "an allocation failed"
        raise StartupError(f"too little memory ({cause}): {HOST_REMEDY}") from error


def build_runner(args: AsyncEngineArgs, folder: Path, config: ModelConfig, ops: Ops) -> Runner:
    limits = _step_limits(args, config, ops.device)
    layout = KVLayout(config.layers, config.kv_heads, config.head_size, limits.block_size, ops.dtype)
    free_before = free_bytes(ops.device)
    ops.prepare(layout, config.heads, varied=args.enable_lora or not config.is_plain_llama)
    if ops.quantization and args.kv_share_with_vllm:
        raise StartupError("can't share KV with vLLM under --quantization: its keys don't tell the two kinds apart")
    identity = config.describe_kv(limits.context) + f"{ops.dtype}{ops.quantization}".encode()
    digest = xxhash.xxh3_128(identity) if args.kv_store else None
    check_weights_fit(config, ops)
    model = _load_model(args, folder, config, ops, limits, digest)
    blocks = count_blocks(args, model, layout, limits, free_before)
    logger.info(
        "Loaded on %s (%s back end, %s%s); the KV pool holds %d tokens",
        *(ops.device, ops.name, args.quantization or str(ops.dtype).removeprefix("torch."), ", exact" * ops.exact),
        blocks * limits.block_size,
    )
    return Runner(model, PagedKV(ops, layout, blocks), limits, digest.digest() if digest else b"")


def _choose_dtype(args: AsyncEngineArgs, config: ModelConfig, device: torch.device) -> torch.dtype:
    """The CPU keeps activations in float32 whatever the weights' type, so only a GPU can overflow."""
    dtype = select_dtype(args.dtype, config.dtype, device)
    if dtype != torch.float16 or device.type == "cpu" or not config.family.overflows_float16:
        return dtype
    if args.dtype != "auto":
        raise StartupError(f"{config.family.model_type} models overflow in float16 on a GPU: pass --dtype bfloat16")
    return torch.bfloat16


def _is_out_of_host_memory(error: Exception) -> bool:
    """Torch and safetensors give the system's error only as text, and a thread without a stack gives none."""
    symptoms = rf"{os.strerror(errno.ENOMEM)}|can't start \w+ thread"
    return isinstance(error, MemoryError) or re.search(symptoms, str(error)) is not None


def _step_limits(args: AsyncEngineArgs, config: ModelConfig, device: torch.device) -> StepLimits:
    context = config.max_positions if args.max_model_len == -1 else args.max_model_len or config.default_context
    if context > config.max_positions:
        raise StartupError(f"max_model_len is {context}, but the model has only {config.max_positions} positions")
    rows = args.max_num_batched_tokens or max(STEP_ROWS[device.type], args.max_num_seqs or 0)
    if not args.enable_chunked_prefill and rows < context:
        if args.max_num_batched_tokens:
            raise StartupError(f"without chunked prefill, max_num_batched_tokens ({rows}) must be at least {context}")
        rows = context
    sequences = min(args.max_num_seqs or MAX_SEQUENCES, rows)
    return StepLimits(rows, sequences, min(max(sequences, MIN_LOGIT_ROWS), rows), context, args.block_size)


def _load_model(
    args: AsyncEngineArgs,
    folder: Path,
    config: ModelConfig,
    ops: Ops,
    limits: StepLimits,
    digest: xxhash.xxh3_128 | None,
) -> Decoder:
    if args.load_format not in ("auto", "safetensors", "dummy"):
        raise StartupError(f"load_format must be auto, safetensors or dummy, not {args.load_format!r}")
    source = RandomWeights(args.seed or 0, ops.device) if args.load_format == "dummy" else Checkpoint(folder)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Loading weights", total=matrix_elements(config))
        loader = Loader(source, ops, digest, lambda elements: progress.advance(task, elements))
        model = Decoder(config, loader, limits.context)
    if args.enable_lora:  # before the KV pool is sized, which counts what they take
        model.adapters = AdapterStacks(config, model.weights, loader, args.max_loras, args.max_lora_rank, limits.rows)
    return model
