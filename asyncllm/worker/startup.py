"""The decisions made while a model starts: its dtype, the size of a step, and what to say when memory runs out."""

import errno
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from rich.console import Console
from rich.progress import Progress

from asyncllm.checkpoints.safetensors import RandomWeights
from asyncllm.checkpoints.source import WeightSource
from asyncllm.config.kv_dtype import eight_bit_type
from asyncllm.models.config import ModelConfig
from asyncllm.models.stored import StoredModel
from asyncllm.ops.batch import StepLimits
from asyncllm.ops.errors import UnsupportedError
from asyncllm.ops.select import select_dtype
from asyncllm.types.errors import StartupError, TokenizerError
from asyncllm.worker.memory import HOST_REMEDY

logger = logging.getLogger(__name__)

PROGRESS_SECONDS = 5.0  # between the log's lines about loading
MAX_SEQUENCES = 256
# Prompt logprobs need logits for every row, so such a prompt advances by this many rows a step, at least.
MIN_LOGIT_ROWS = 128


def choose_dtype(name: str, config: ModelConfig, device: torch.device) -> torch.dtype:
    """The CPU keeps activations in float32 whatever the weights' type, so only a GPU can overflow."""
    dtype = select_dtype(name, config.dtype if device.type == "cpu" else config.gpu_dtype or config.dtype, device)
    if dtype != torch.float16 or device.type == "cpu" or not config.family.overflows_float16:
        return dtype
    if name != "auto":
        raise StartupError(f"{config.family.model_type} models overflow in float16 on a GPU: pass --dtype bfloat16")
    return torch.bfloat16


def choose_kv_dtype(name: str, model_dtype: torch.dtype) -> torch.dtype:
    if codes := eight_bit_type(name):
        dtype: torch.dtype = getattr(torch, codes)
        return dtype
    if name not in ("auto", own := str(model_dtype).removeprefix("torch.")):
        raise StartupError(
            f"kv_cache_dtype is {name}, but the model runs in {own}: pass --dtype {name}, or leave it out"
        )
    return model_dtype


def choose_context(max_model_len: int | None, config: ModelConfig) -> int:
    context = config.max_positions if max_model_len == -1 else max_model_len or config.default_context
    if context > config.max_positions:
        raise StartupError(f"max_model_len is {context}, but the model has only {config.max_positions} positions")
    return context


def step_limits(
    context: int, block_size: int, default_rows: int, *, rows: int | None, sequences: int | None, chunked: bool
) -> StepLimits:
    """`rows` and `sequences` are what the user has asked for, if anything."""
    if not chunked and rows and rows < context:
        raise StartupError(f"without chunked prefill, max_num_batched_tokens ({rows}) must be at least {context}")
    rows = rows or max(default_rows, sequences or 0, 0 if chunked else context)
    sequences = min(sequences or MAX_SEQUENCES, rows)
    return StepLimits(rows, sequences, min(max(sequences, MIN_LOGIT_ROWS), rows), context, block_size)


def open_weights(load_format: str, stored: StoredModel, seed: int, device: torch.device) -> WeightSource:
    return RandomWeights(seed, device) if load_format == "dummy" else stored.open_weights()


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances it. A terminal gets a bar, and anything else a line of the log now and then."""
    logger.info("Loading the weights")
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Loading weights", total=total)
        logged_at = time.monotonic()

        def advance(elements: int) -> None:
            nonlocal logged_at
            progress.advance(task, elements)
            if progress.disable and time.monotonic() >= logged_at + PROGRESS_SECONDS:
                logged_at = time.monotonic()
                logger.info("Loading the weights: %d%%", progress.tasks[0].percentage)

        yield advance


@contextmanager
def explained_failures(has_adapters: bool) -> Iterator[None]:
    """Turns a back end's refusal, or a lack of memory, into a `StartupError` that names the remedy."""
    try:
        yield
    except UnsupportedError as error:
        raise StartupError(str(error)) from error
    except torch.OutOfMemoryError as error:
        remedy = "free it, or lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs"
        remedy += ", --max-loras or --max-lora-rank" * has_adapters
        raise StartupError(f"too little device memory: {remedy} ({str(error).partition('. GPU')[0]})") from error
    except (MemoryError, OSError, RuntimeError, StartupError) as error:
        if not _is_out_of_host_memory(error):
            raise
        cause = str(error) if "thread" in str(error) else "an allocation failed"
        raise StartupError(f"too little memory ({cause}): {HOST_REMEDY}") from error


def _is_out_of_host_memory(error: Exception) -> bool:
    """Torch and safetensors give the system's error only as text. A thread that gets no stack just fails to start."""
    symptoms = rf"{os.strerror(errno.ENOMEM)}|can't start \w+ thread"
    return isinstance(error, MemoryError) or re.search(symptoms, str(error)) is not None


@contextmanager
def about_draft_model(name: str) -> Iterator[None]:
    """Says that a refusal is about the draft model, not the one that is served."""
    try:
        yield
    except (StartupError, UnsupportedError) as error:
        cause = error.fault if isinstance(error, TokenizerError) else error
        raise StartupError(f"can't use the draft model {name}: {cause}") from error
